"""Measures what rounding its activations and gradients to int8 would cost each layer of a model.

A token's scale follows its largest channel, so a few outlier channels leave the others only a few of int8's levels.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tinct_core.engine.model.frozen_linear import FrozenLinear
from tinct_core.engine.model.int8_arithmetic import quantize_tokens
from tinct_core.engine.model.quantization import QuantizedLinear

LARGEST_FORWARD_ERROR, LARGEST_BACKWARD_ERROR = 0.05, 0.1
"""The relative errors up to which a layer multiplies in int8. Without outliers they are about 0.01.

Weights in fp8 cost 0.03, and in NF4 0.09. A gradient may have more, since the draw of its noise varies it far more.
"""
LARGEST_CHANNELS = 0.01
"""The share of the channels that an error is not measured against."""
TOKENS = 256
"""About how many of a product's tokens are measured."""


class Errors(NamedTuple):
    """The relative errors of a layer's output, and of its input's gradient."""

    forward: float = 0
    backward: float = 0

    @property
    def allow_int8(self) -> bool:
        return self.forward <= LARGEST_FORWARD_ERROR and self.backward <= LARGEST_BACKWARD_ERROR


def rounding_error(rows: Tensor, weight: Tensor) -> float:
    """Returns the error of `rows @ weight` with the rows in int8, as the root mean square of each token's relative one.

    It is relative to what the ordinary channels contribute. An outlier's own contribution is nearly exact, and could
    be so large as to hide that all else was rounded to zero.
    """
    rows = rows[:: math.ceil(len(rows) / TOKENS) | 1]  # An odd stride does not keep to one column of the picture.
    values, scales = quantize_tokens(rows)
    rows = rows / scales  # Each token counts the same, and a small gradient's squares do not underflow.
    largest = rows.square().sum(0).topk(math.ceil(LARGEST_CHANNELS * rows.shape[1])).indices
    errors, sizes = ((each @ weight).norm(dim=1) for each in (values - rows, rows.index_fill(1, largest, 0)))
    squares = torch.where(errors == 0, 0, errors / sizes).square()  # A token that is all zeros does not count.
    return math.sqrt(squares.sum() / sizes.count_nonzero().clamp(min=1))


class _MeasuringLinear(FrozenLinear):
    """Computes as its layer does, and notes the largest errors that int8 would have caused."""

    def __init__(self, layer: QuantizedLinear, report: Callable[[], None]) -> None:
        super().__init__(layer, torch.float32)
        self.layer, self.errors, self._report = layer, Errors(), report

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.layer.weight

    def forward(self, input: Tensor) -> Tensor:
        # Each layer is given a backward pass, since an adapter may come before any of them.
        return super().forward(input if input.requires_grad else input.detach().requires_grad_())

    def product(self, rows: Tensor, bias: Tensor | None, *, backward: bool) -> Tensor:
        self._report()
        weight = self.weight
        if not backward:
            self.errors = self.errors._replace(forward=max(rounding_error(rows, weight.T), self.errors.forward))
            return linear(rows, weight, bias)
        scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12)  # They go into the gradient before it is rounded.
        error = rounding_error(rows * scales.T, weight / scales)
        self.errors = self.errors._replace(backward=max(error, self.errors.backward))
        return rows @ weight


def measure_errors(
    model: nn.Module, loss: Callable[[], Tensor], advance: Callable[[float], None] = lambda _: None
) -> dict[str, Errors]:
    """Runs the loss forward and backward, and returns the errors of each `QuantizedLinear`, by its name.

    The model must compute in fp32, and is of no use afterwards. `advance` is told the fraction that is done.
    """
    found = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}
    products = itertools.count(1)

    def report() -> None:
        advance(min(1, next(products) / (3 * len(found))))  # Checkpointing runs each forward product twice.

    layers = {name: _MeasuringLinear(layer, report) for name, layer in found.items()}
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    if layers:
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            torch.autograd.backward(loss())
    return {name: layer.errors for name, layer in layers.items()}
