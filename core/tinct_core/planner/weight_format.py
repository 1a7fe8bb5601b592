"""Decides what `train.weights = "auto"` becomes on a given GPU."""

from collections.abc import Sequence

from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.search import best_planner
from tinct_core.planner.workload import Workload


def allows_bf16_weights(workload: Workload) -> bool:
    """Tells whether `auto` may become bf16: in a full fine-tune that asks for nothing that bf16 weights cannot do."""
    job = workload.job
    has_layout = any(strategy in ("single", "ddp") for strategy, _ in job.hardware.layouts)
    return workload.is_full_fine_tune and OPTIMIZERS[job.train.optimizer].per_tensor and has_layout


def needs_bf16_weights(workload: Workload, device_specs: Sequence[DeviceSpec]) -> bool:
    """Tells whether the job fits in bf16, where in fp32 its optimizer would be offloaded or it would not fit at all.

    The job's other `[hardware]` values are left aside, since they must not change what is learned.
    """
    if not allows_bf16_weights(workload):
        return False
    workload = workload.left_at_auto()
    in_fp32 = best_planner(workload.changed(hardware={"offload": False}), device_specs)
    usable = [spec for spec in device_specs if "bf16_weights" not in spec.failed_paths]
    in_bf16 = workload.changed(train={"weights": "bf16"})
    return not in_fp32.has_room and bool(usable) and best_planner(in_bf16, usable).has_room
