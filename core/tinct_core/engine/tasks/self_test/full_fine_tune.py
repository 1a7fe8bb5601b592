"""Fine-tunes the whole small model with bf16 weights, and with a fused step, each beside the same job without that."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from tinct_core.doctor.trials import TrialResult
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.reporting.logs import logging_to
from tinct_core.engine.runtime.device import current_device_spec
from tinct_core.engine.runtime.outcome import FallbackLimits
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.tasks.self_test.paths import NOT_TAKEN, ROUNDING, Tables, has_passed, judged, opened
from tinct_core.engine.training.rank import train_rank
from tinct_core.runs.run import Report, Run
from tinct_core.system.errors import Failure
from tinct_core.system.settings import Settings


def try_fused_backward(folder: Path) -> TrialResult:
    """Trains on two micro-batches and a gradient that is clipped, so that each step runs twice."""
    train = {"weights": "fp32", "max_grad_norm": 0.1}
    plain, fused = (_trained(folder, f"fused_backward-{on}", train, fused_backward=on) for on in (False, True))
    if not fused.read(Report).fused_backward:
        raise Failure(NOT_TAKEN)
    expected = _update(folder, plain)
    return judged(float((_update(folder, fused) - expected).norm() / expected.norm()), ROUNDING)


def try_bf16_weights(folder: Path) -> TrialResult:
    """Trains in steps that rounding to nearest would mostly lose. Only the update's length along the plain one counts.

    On a GPU whose compiler works, AdamW's compiled kernel takes the later steps.
    """
    compiles = torch.cuda.is_available() and has_passed("compile", folder)
    train = {"optimizer": "adamw", "learning_rate": 1e-5, "steps": 3}
    plain, rounded = (
        _trained(folder, f"bf16_weights-{name}", {**train, "weights": name}, compile=on)
        for name, on in (("fp32", False), ("bf16", compiles))
    )
    if torch.bfloat16 not in {weight.dtype for weight in _weights(rounded).values()}:
        raise Failure(NOT_TAKEN)
    expected = _update(folder, plain)
    return judged(abs(float(_update(folder, rounded) @ expected / (expected @ expected)) - 1), ROUNDING)


def _trained(folder: Path, name: str, train: Mapping[str, object], **hardware: bool) -> Run:
    changes: Tables = {"method": {"kind": "full"}, "train": dict(train), "hardware": {"offload_base": None, **hardware}}
    with opened(folder, name, changes) as run, logging_to(run.log_file, console=False):
        train_rank(run, Settings(folder), Peers(), current_device_spec(1), FallbackLimits())
    return run


def _weights(run: Run) -> dict[str, Tensor]:
    return dict(Checkpoint(run.checkpoint_folders()[run.steps]).weights())


def _update(folder: Path, run: Run) -> Tensor:
    """Returns what the run added to the base's weights, as one vector. A bf16 weight began as the base's, rounded."""
    base = load_file(folder / "base" / "transformer" / "diffusion_pytorch_model.safetensors")
    moved = [
        weight.double() - base[name.removeprefix("transformer.")].to(weight.dtype)
        for name, weight in sorted(_weights(run).items())
    ]
    return torch.cat([each.flatten() for each in moved])
