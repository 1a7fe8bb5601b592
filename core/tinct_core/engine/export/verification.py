"""Proving that an export, through the stock loader, predicts what the trained weights predict."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tinct_core.engine.chance import generator, normal
from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.formats import Format
from tinct_core.engine.families.base import Family
from tinct_core.engine.hardware import HOST, release_memory
from tinct_core.engine.trainee import assemble
from tinct_core.recipe import learning_rates
from tinct_core.runs import Verification

log = logging.getLogger(__name__)

TOLERANCE = 0.01
"""The largest error that passes, as a share of what training changed."""
PROBE_SIDE = 32
PROBE_TIMESTEPS = (200.0, 700.0)

Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class _Reference:
    """The probe's outputs from Tinct's own model, which never saw the export."""

    untrained: Outputs
    unrounded: Outputs
    trained: Outputs
    keys: set[str] | None


def verify(
    formats: Sequence[Format], checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None = None
) -> Verification:
    """Both sides compute in `dtype`: by default fp32 if that fits the device, else as in training."""
    try:
        return _verify(formats, checkpoint, folder, dtype)
    except torch.OutOfMemoryError:
        log.info("The whole model does not fit the GPU, so it is verified on the CPU.")
    release_memory()
    return _verify([replace(each, device=HOST) for each in formats], checkpoint, folder, dtype)


def _verify(formats: Sequence[Format], checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None) -> Verification:
    exported = formats[0]  # They all hold the same weights, so one reference serves.
    run = exported.run
    silent = set(learning_rates(run.job, run.manifest.base)) - set(checkpoint.counters.parts_with_gradient)
    problems = [f"{part} never had a gradient, so it learned nothing" for part in sorted(silent)]
    try:
        dtype = dtype or _dtype_that_fits(exported)
        reference = _reference(exported, checkpoint, dtype)
        loaded = []
        for each in formats:
            release_memory()
            problems += _file_problems(folder / each.name, reference.keys)
            loaded.append(_probe(each.load_with_stock_loader(folder / each.name, dtype), each, dtype))
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) and exported.device != HOST:
            raise
        log.exception("Verification could not finish.")
        return Verification(problems=[*problems, f"it could not be loaded and run ({type(error).__name__}: {error})"])

    trained, errors = reference.trained, []
    for outputs, name in product(loaded, trained):
        effect, miss = _distance(trained[name], reference.untrained[name]), _distance(outputs[name], trained[name])
        errors.append(miss / effect if effect else 0.0)
        if not math.isfinite(effect + miss):
            return Verification(problems=[*problems, f"its {name} is NaN or infinite"])
        # The second term allows for rounding in an output that training did not touch.
        if miss > (TOLERANCE * effect or torch.finfo(dtype).eps * trained[name].norm().item()):
            problems.append(f"its {name} is {miss:.3g} from the trained model's, where training moved it {effect:.3g}")

    effect = _distance(trained["prediction"], reference.untrained["prediction"])
    if not effect:
        problems.append("it predicts just what the base does; train longer or faster, or set output.dtype to fp32")
        return Verification(problems=problems, effect=0)
    return Verification(
        problems=problems,
        error=max(errors),
        effect=effect / trained["prediction"].norm().item(),
        rounding=_distance(trained["prediction"], reference.unrounded["prediction"]) / effect,
    )


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm())


def _dtype_that_fits(exported: Format) -> torch.dtype:
    device, model = exported.device, exported.model
    if device.place.type == "cpu":
        return torch.float32
    numbers = sum(size for part in exported.predicting_parts(device.dtype) for size, _ in model.stored_tensors(part))
    free, _ = torch.cuda.mem_get_info(device.place)
    return torch.float32 if 4 * numbers + 2**31 < free else device.dtype


@torch.no_grad()
def _reference(exported: Format, checkpoint: Checkpoint, dtype: torch.dtype) -> _Reference:
    parts = exported.predicting_parts(exported.base_dtype(dtype))
    trainee = assemble(exported.run.job, exported.model, parts, exported.device)

    def probe_with(rounding: torch.dtype) -> Outputs:
        parameters = trainee.trainable()
        for name, tensor in checkpoint.weights():
            parameters[name].copy_(tensor.to(rounding))
        return _probe(trainee.family, exported, dtype)

    untrained = _probe(trainee.family, exported, dtype)
    return _Reference(untrained, probe_with(torch.float32), probe_with(exported.dtype), exported.required_keys(trainee))


@torch.no_grad()
def _probe(family: Family, exported: Format, dtype: torch.dtype) -> Outputs:
    """The text encoders' outputs are compared too, or the denoiser's larger change would hide theirs."""
    place, pictures = exported.device.place, exported.run.manifest.pictures
    for part in exported.predicting_parts(dtype):
        family.part(part).to(place, dtype).eval()
    channels = getattr(family.part(exported.model.base.entry.denoiser), "config").in_channels  # noqa: B009
    latents = normal(generator("probe"), (2, channels, PROBE_SIDE, PROBE_SIDE)).to(place, dtype)
    text = family.encode_text([pictures[0].caption, pictures[-1].caption])
    crops = [pictures[0].crop(), pictures[-1].crop()]
    prediction = family.predict(latents, torch.tensor(PROBE_TIMESTEPS, device=place), text, crops)
    return {name: tensor.double().cpu() for name, tensor in {"prediction": prediction, **text}.items()}


def _file_problems(path: Path, required_keys: set[str] | None) -> list[str]:
    keys, broken = set(), []
    for tensors in [path] if path.is_file() else sorted(path.rglob("*.safetensors")):
        with safe_open(tensors, "pt") as file:
            keys |= set(file.keys())
            broken += [key for key in file.keys() if not file.get_tensor(key).isfinite().all()]  # noqa: SIM118
    problems = [f"{len(broken)} tensors hold NaN or infinity, such as {broken[0]}"] if broken else []
    if required_keys is not None:
        for wrong, how in (
            (required_keys - keys, "are missing"),
            (keys - required_keys, "are unknown to ComfyUI"),
        ):
            problems += [f"{len(wrong)} keys {how}, such as {min(wrong)}"] if wrong else []
    return problems
