"""Resolves the defaults that depend on the GPU: quantization, the format of the weights, and previews.

That happens once, before the first step, and the run keeps the result.
"""

import math
from collections.abc import Sequence

from tinct_core.config.job import Job
from tinct_core.config.overrides import changed_job
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.known_gpus import described_device
from tinct_core.planner.preview_budget import affordable_previews
from tinct_core.planner.quantization import choose_quantization
from tinct_core.planner.search import best_planner
from tinct_core.planner.weight_format import allows_bf16_weights, needs_bf16_weights
from tinct_core.planner.workload import Workload
from tinct_core.runs.job_defaults import resolve_defaults
from tinct_core.runs.manifest import Manifest

USUAL_GPU = "RTX 4090"


def resolve_auto_options(
    device_specs: Sequence[DeviceSpec], request: Job, manifest: Manifest
) -> tuple[Workload, list[str]]:
    """Resolves all that `request` leaves open, with what depends on the GPU. Also returns notes for users."""
    workload = Workload.of(resolve_defaults(request, manifest), manifest)
    notes = []
    is_open = device_specs and request.model.quantize == "auto"
    if is_open and (quantization := choose_quantization(workload, device_specs)):
        name, gain = quantization
        workload = workload.changed(model={"quantize": name})
        faster = f"which makes the job {gain:.1f} times as fast"
        why = "since it would not fit otherwise" if math.isinf(gain) else faster
        notes.append(f"The base is quantised to {name}, {why}. That changes the result a little.")
    if device_specs and request.train.weights == "auto" and needs_bf16_weights(workload, device_specs):
        workload = workload.changed(train={"weights": "bf16"})
        notes.append(
            "The weights train in bf16, with stochastic rounding, since in fp32 they would not fit the device. "
            "That changes the result a little."
        )
    # Machines that each run `tinct train` must come to the same previews, whatever their GPUs.
    on_one_machine = device_specs and request.hardware.machines == 1
    planner = best_planner(workload, device_specs if on_one_machine else [described_device(USUAL_GPU)])
    return workload.changed(samples=affordable_previews(planner, request.samples.model_fields_set)), notes


def left_open(job: Job, request: Job) -> Job:
    """Returns the job with the formats that `request` leaves to the GPU back at `auto`, for its first placement."""
    tables = {"model": {"quantize": "auto"}} if request.model.quantize == "auto" else {}
    if request.train.weights == "auto" and request.method.is_full:
        tables["train"] = {"weights": "auto"}
    return changed_job(job, tables) if tables else job


def possible_workloads(job: Job, workload: Workload) -> list[Workload]:
    """Returns what the job may yet become. With a format at `auto`, it may be placed where any format fits."""
    if job.train.weights == "auto" and allows_bf16_weights(workload):
        return [workload, workload.changed(train={"weights": "bf16"})]
    is_open = job.model.quantize == "auto" and not workload.is_full_fine_tune
    return [workload, *(workload.changed(model={"quantize": name}) for name in ("int8", "nf4") if is_open)]
