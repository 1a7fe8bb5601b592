"""Verifies an export: loaded as a user would load it, it must predict what the trained weights predict.

Both models run in fp32 on one fixed input, and their difference is measured against what training changed.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tinct_core.config.optimizers import learning_rates
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.probe import Outputs, Probe
from tinct_core.engine.export.streaming import SpareMemory, weight_setter
from tinct_core.engine.model.adapters.kinds import adapters_disabled
from tinct_core.engine.model.tensor_files import lazily_cast
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.runtime.allocator import free_memory
from tinct_core.engine.runtime.device import HOST, release_memory
from tinct_core.engine.runtime.out_of_memory import is_out_of_memory
from tinct_core.runs.run import Run, Verification

log = logging.getLogger(__name__)

TOLERANCE = 0.01
"""The largest error that passes, as a fraction of what training changed."""
ROUNDING = 16 * torch.finfo(torch.float32).eps
"""The error that always passes, as a fraction of the output. It allows for the same sums in another order."""
WORKING_BYTES = 3 * 2**30
"""The VRAM that the probe leaves for its activations, and for one layer in fp32 with the copies that a DoRA makes."""


class _Reference:
    """What the export must predict, computed by Tinct's own model from the checkpoint and never from the export."""

    def __init__(self, formats: Sequence[Format], checkpoint: Checkpoint, advance: Callable[[float], None]) -> None:
        first, device = formats[0], formats[0].device.torch_device  # All the formats hold the same model.
        module = first.take_module()
        weights = first.weights_to_export(module, checkpoint)
        start = list(first.rounded(module, _rounded_start(first.run, module)))
        self.required_keys = [format.required_keys(module) for format in formats]
        roundings = [format.rounding(module) for format in formats]
        self.probe = Probe(first, 1 + len({None, *roundings}) + len(formats), advance)
        first.ready(module.family, spare := SpareMemory())
        if device.type == "cuda" and not first.run.job.method.is_full:  # A full fine-tune's passes share no weights.
            spare.size = max(0, free_memory(device) - WORKING_BYTES)
        set_weight = weight_setter(module, device)

        def probe_with(new_weights: Iterable[tuple[str, Tensor]]) -> Outputs:
            for name, tensor in new_weights:
                set_weight(name, tensor)
            return self.probe(module.family)

        with adapters_disabled(module):
            self.untrained = probe_with(start)
        self.unrounded = probe_with(weights.items())
        outputs = {None: self.unrounded} | {
            rounding: probe_with(format.rounded(module, weights))
            for rounding, format in dict(zip(roundings, formats, strict=True)).items()
            if rounding is not None
        }
        self.expected = [outputs[rounding] for rounding in roundings]
        """The outputs with the weights rounded as each format rounds them."""


def _rounded_start(run: Run, module: TrainingModule) -> dict[str, Tensor]:
    """Returns the base's weights that were rounded to bf16 before the first step. That is not what was learned."""
    names = module.trainable_matrices() if run.job.method.is_full and run.job.train.weights == "bf16" else ()
    return {name: lazily_cast(module.get_parameter(name).data, torch.bfloat16) for name in names}


def verify(
    formats: Sequence[Format], checkpoint: Checkpoint, folder: Path, advance: Callable[[float], None] = lambda _: None
) -> Verification:
    """Verifies the files that the formats wrote into `folder`. After an OOM on the GPU, it uses the CPU.

    `advance` is told the fraction that is done.
    """
    try:
        return _verify(formats, checkpoint, folder, advance)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.info("The GPU has too little memory free, so the model is verified on the CPU.")
    release_memory()
    return _verify([replace(format, device=HOST) for format in formats], checkpoint, folder, advance)


@torch.no_grad()
def _verify(
    formats: Sequence[Format], checkpoint: Checkpoint, folder: Path, advance: Callable[[float], None]
) -> Verification:
    run = formats[0].run
    components = learning_rates(run.job, run.manifest.base.entry)
    without_gradient = sorted(components.keys() - checkpoint.counters.parts_with_gradient)
    problems = [f"{component} never had a gradient, so it learned nothing" for component in without_gradient]
    try:
        reference = _Reference(formats, checkpoint, advance)
        loaded: list[Outputs] = []
        for format, required_keys in zip(formats, reference.required_keys, strict=True):
            release_memory()
            problems += _file_problems(folder / format.name, required_keys)
            loaded.append(reference.probe(format.load(folder / format.name)))
    except Exception as error:
        if is_out_of_memory(error) and formats[0].device != HOST:
            raise
        log.exception("Verification could not finish.")
        return Verification(problems=[*problems, f"it could not be loaded and run ({type(error).__name__}: {error})"])

    errors = []
    for expected, actual in zip(reference.expected, loaded, strict=True):
        for name, value in expected.items():
            effect, miss = _distance(value, reference.untrained[name]), _distance(actual[name], value)
            errors.append(miss / effect if effect else 0.0)
            if not math.isfinite(effect + miss):
                return Verification(problems=[*problems, f"its {name} is NaN or infinite"])
            if miss > max(TOLERANCE * effect, ROUNDING * value.norm()):
                distances = f"{miss:.3g} from the trained model's, where training moved it {effect:.3g}"
                problems.append(f"its {name} is {distances}")

    trained = reference.expected[0]["prediction"]
    effect = _distance(trained, reference.untrained["prediction"])
    if effect <= ROUNDING * trained.norm():
        remedy = "train longer or at a higher learning rate, or set output.dtype to fp32"
        problems.append(f"it predicts just what the base does; {remedy}")
        return Verification(problems=problems, effect=0)
    return Verification(
        problems=problems,
        error=max(errors),
        effect=effect / trained.norm().item(),
        rounding=_distance(trained, reference.unrounded["prediction"]) / effect,
    )


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm())


def _is_finite(tensor: Tensor) -> bool:
    """Looks only at the extremes, to which NaN spreads. `isfinite` makes several tensors of the whole size."""
    return not (tensor.numel() and tensor.is_floating_point()) or all(map(math.isfinite, tensor.aminmax()))


def _file_problems(path: Path, required_keys: set[str] | None) -> list[str]:
    """Checks an exported file or folder for values that are not finite, and for missing or unknown keys."""
    keys, broken = set(), []
    for tensors in [path] if path.is_file() else sorted(path.rglob("*.safetensors")):
        with safe_open(tensors, "pt") as file:
            keys |= set(file.keys())
            broken += [key for key in file.keys() if not _is_finite(file.get_tensor(key))]  # noqa: SIM118
    problems = [f"{len(broken)} tensors hold NaN or infinity, such as {broken[0]}"] if broken else []
    if required_keys is not None:
        if missing := required_keys - keys:
            problems.append(f"{len(missing)} keys are missing, such as {min(missing)}")
        if unknown := keys - required_keys:
            cause = "are not among those that ComfyUI is known to read"
            problems.append(f"{len(unknown)} keys {cause}, such as {min(unknown)}")
    return problems
