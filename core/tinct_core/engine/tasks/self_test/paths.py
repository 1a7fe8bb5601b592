"""Trains the small model plainly and with each fast path (compile, int8, ...), and compares what the runs learned."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from tinct_core.config.job_file import parse_job
from tinct_core.config.overrides import changed_job
from tinct_core.doctor.trials import TrialResult, result_file
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.int8_arithmetic import int8_product
from tinct_core.engine.model.quantization import QuantizedLinear
from tinct_core.engine.reporting.logs import logging_to
from tinct_core.engine.runtime.device import current_device_spec
from tinct_core.engine.runtime.outcome import FallbackLimits
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.tasks.self_test.small_base import PICTURES, SIDE, save_pictures, save_small_base
from tinct_core.engine.tasks.train import execute
from tinct_core.engine.training.fallback import FallbackPolicy
from tinct_core.engine.training.rank import train_rank
from tinct_core.planner.devices import Rates
from tinct_core.runs.run import Report, Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.errors import Failure
from tinct_core.system.settings import Settings

ROUNDING = 0.05
"""The relative error allowed in a fast path's update, where only the order of rounding differs from the plain run."""
QUANTIZED = {"w8a8": 0.1, "int8": 0.05, "fp8": 0.15, "nf4": 0.4}
"""The relative error allowed for each quantized format, whose own error comes on top."""
HOST_BOUND = Rates(host_seconds_a_layer=10)
"""With these rates, the planner takes CUDA graphs wherever it can."""
NOT_TAKEN = "The run did not take this path, and gave no reason."

Tables = dict[str, dict[str, Any]]


def plain_run(folder: Path) -> Run:
    return Run(folder / "plain")


def has_passed(trial: str, folder: Path) -> bool:
    file = result_file(folder, trial)
    return file.exists() and TrialResult.model_validate_json(file.read_bytes()).status == "passed"


def try_plain(folder: Path) -> TrialResult:
    """Trains the run that the others are compared with, as a job does, up to its verified file."""
    save_small_base(folder / "base")
    save_pictures(folder / "pictures")
    with opened(folder, "plain", {}) as run:
        execute(run, Settings(folder))
    if not _update(run).norm() > 0:
        raise Failure("Training changed no weight.")
    report = run.read(Report)
    return TrialResult(status="passed", detail=f"Trained and verified on the {report.device}, in {report.precision}.")


def try_path(path: str, folder: Path) -> TrialResult:
    """Trains through one fast path. It passes if the path was really taken, and learned what the plain run did."""
    device_spec = current_device_spec(1)
    limits = FallbackLimits(without=[name for name in ("compile", "cuda_graphs") if name != path])
    if path == "cuda_graphs":
        device_spec = device_spec.model_copy(update={"rates": HOST_BOUND})
    graphs_before = counters["stats"]["unique_graphs"]
    with opened(folder, path, _changes(path)) as run, _quantized_layers() as layers:
        if path == "nccl":
            execute(run, Settings(folder))
        elif path == "cuda_graphs" and not FallbackPolicy(run, device_spec, limits).plan.cuda_graphs:
            return TrialResult(status="skipped", detail="No plan takes them on this GPU.")
        else:
            with logging_to(run.log_file, console=False):
                train_rank(run, Settings(folder), Peers(), device_spec, limits)

    report, stored = run.read(Report), [layer.packed[0] for layer in layers]
    was_taken = {
        "compile": report.compile and counters["stats"]["unique_graphs"] > graphs_before,
        "cuda_graphs": report.cuda_graphs,
        "offload_base": stored and all(weight.device.type == "cpu" for weight in stored),
        "w8a8": any(layer.multiplies_in_int8 for layer in layers),
        "nccl": report.strategy == "ddp" and report.world_size == torch.cuda.device_count(),
    }.get(path, stored and all(weight.itemsize == 1 for weight in stored))
    if not was_taken:
        fallbacks = (line.split(" ", 2)[2] for line in run.log_file.read_text().splitlines() if "; going on" in line)
        raise Failure(next(fallbacks, NOT_TAKEN))

    if path == "w8a8" and device_spec.is_gpu and int8_product.on(stored[0].device) is int8_product.plain:
        raise Failure("Its fused kernels do not run on this GPU, and without them it is slower than int8.")

    expected = _update(plain_run(folder))
    return judged(float((_update(run) - expected).norm() / expected.norm()), QUANTIZED.get(path, ROUNDING))


def judged(error: float, tolerance: float) -> TrialResult:
    detail = f"Its update is {error:.1%} from the plain one, where {tolerance:.0%} is allowed."
    return TrialResult(status="passed" if error <= tolerance else "failed", detail=detail)


def _changes(path: str) -> Tables:
    """Returns the options that make the plain job take this fast path."""
    if path in QUANTIZED:
        return {"model": {"quantize": path}}
    hardware: Tables = {
        "compile": {"compile": True},
        "cuda_graphs": {"compile": "auto"},
        "offload_base": {"offload_base": True},
        "nccl": {"devices": torch.cuda.device_count(), "strategy": "ddp"},
    }
    return {"hardware": hardware[path]}


@contextmanager
def opened(folder: Path, name: str, changes: Tables) -> Iterator[Run]:
    """Opens a run of the plain job with these changes."""
    # Adam and clipping would both hide a gradient of the wrong size.
    sgd = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}
    off = dict.fromkeys(("compile", "gradient_checkpointing", "offload", "offload_base"), False)
    plain = {
        "model": {"base": str(folder / "base"), "quantize": "none"},
        "data": [{"path": str(folder / "pictures"), "prompt": "noise"}],
        "train": {"steps": 2, "batch_size": PICTURES, "resolution": SIDE, **sgd},
        "samples": {"prompts": []},
        "output": {"dtype": "fp32"},
        "hardware": {"micro_batch": 2, **off},
    }
    job = changed_job(parse_job(plain), changes)
    with open_run(job, folder / name, FileAccess(Settings(folder), submitted=False)) as (run, _):
        yield run


@contextmanager
def _quantized_layers() -> Iterator[list[QuantizedLinear]]:
    """Collects the layers that become quantized or offloaded within the block."""
    layers = []

    def note(parent: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
        if isinstance(module, QuantizedLinear):
            layers.append(module)

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        yield layers


def _update(run: Run) -> Tensor:
    """Returns what the run learned, as one vector. A LoRA's up matrices start at zero, so they are their own change."""
    weights = dict(Checkpoint(run.checkpoint_folders()[run.steps]).weights())
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])
