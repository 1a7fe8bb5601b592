"""Adds LoRA, DoRA, LoHa or LoKr adapters to a model. peft has their maths; the job's seed sets their first weights."""

import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from tinct_core.config.job import Job
from tinct_core.engine.runtime.rng import generator

MAGNITUDE = "lora_magnitude_vector"
"""peft's name for a DoRA's magnitudes."""

Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


class Shape(NamedTuple):
    """The rank and the alpha of one layer's adapter."""

    rank: int
    alpha: float


class Lora(NamedTuple):
    """One layer's LoRA from a file, in the shapes that the layer takes."""

    down: Tensor
    """[rank, inputs], or [rank, inputs, height, width] for a convolution."""
    up: Tensor
    """[outputs, rank], or [outputs, rank, 1, 1] for a convolution."""
    alpha: float


def _uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    bound = float(np.prod(shape[1:])) ** -0.5
    return rng.uniform(-bound, bound, shape)


def _normal(std: float, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(0, std, shape)


# Matrices are initialized as in sd-scripts and LyCORIS, so that their users' learning rates carry over.
# Those that are not listed start at zero.
INITIALIZERS: dict[str, Initializer] = {
    **dict.fromkeys(("lora_A", "lokr_w1", "lokr_w2_a"), _uniform),
    **dict.fromkeys(("hada_w1_b", "hada_w2_b"), partial(_normal, 1.0)),
    "hada_w1_a": partial(_normal, 0.1),
}


def adapter_layers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the name and the peft layer of each adapter in the module."""
    return ((name, layer) for name, layer in module.named_modules() if isinstance(layer, BaseTunerLayer))


@contextmanager
def adapters_disabled(module: nn.Module) -> Iterator[None]:
    """Makes the module compute as its base does within the block, without gradients.

    peft's `enable_adapters` also sets `requires_grad`, which would unfreeze the adapters that must stay frozen.
    Gradients are off because a checkpointed block would be run again after the adapters are back on.
    """
    layers = [layer for _, layer in adapter_layers(module) if not layer.disable_adapters]
    try:
        for layer in layers:
            layer._disable_adapters = True
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def matrices(layer: Any) -> dict[str, nn.Parameter]:
    """Returns an adapter's own weights by peft's name for each, such as `lora_A`."""
    return {name.partition(".")[0]: weight for name, weight in layer.named_parameters() if "base_layer" not in name}


def add_adapters(module: nn.Module, component: str, shapes: Mapping[str, Shape], job: Job) -> None:
    """Wraps the layers that `shapes` names in adapters of the job's kind, which are fp32 whatever the base is."""
    usual_rank = statistics.mode(shape.rank for shape in shapes.values())
    ranks = {f"^{name}": shape.rank for name, shape in shapes.items() if shape.rank != usual_rank}
    # A pattern is needed: in a list, `proj_out` would also match every layer whose name ends with it.
    targets = "|".join(map(re.escape, shapes))
    config_class: Any = {
        "lora": LoraConfig,
        "dora": partial(LoraConfig, use_dora=True),
        "loha": LoHaConfig,
        "lokr": partial(LoKrConfig, decompose_factor=job.method.factor or -1),
    }[job.method.kind]
    config = config_class(r=usual_rank, rank_pattern=ranks, target_modules=targets)
    # peft's first weights stay on the meta device, or it would multiply each DoRA out for its first magnitudes.
    inject_adapter_in_model(config, module, low_cpu_mem_usage=True)
    for name, layer in adapter_layers(module):
        weights, rng = matrices(layer), generator(job.seed, "adapter", component, name)
        for key, parameter in weights.items():
            # peft's own initialization draws from the global RNG, and is rounded to the base's dtype.
            initial = INITIALIZERS[key](rng, parameter.shape) if key in INITIALIZERS else np.zeros(parameter.shape)
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.from_numpy(initial).float()))
        # A LoKr layer too small to have a rank is read at a scale of 1 by every program.
        layer.scaling["default"] = 1.0 if "lokr_w2" in weights else shapes[name].alpha / shapes[name].rank
        layer.cast_input_dtype_enabled = False  # peft would cast the input to fp32, and autocast would cast it back.
