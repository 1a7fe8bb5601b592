"""Applies a LoHa as a LoRA of its rank squared, where that takes less arithmetic than the matrix multiplied out.

B₁A₁ ⊙ B₂A₂ = UD, where D's rows are the elementwise products of a row of A₁ and one of A₂, and U's columns likewise.
Neither those nor the whole matrix are saved, since the backward pass can build them again for little.
"""

from typing import Any

import torch
from peft.tuners import loha
from torch import Tensor

from tinct_core.engine.speed.adapters.common import FusedLayer, pointwise, recomputed
from tinct_core.models.adapters import has_thin_factors


class LohaMixin(FusedLayer):
    hada_w1_a: Any
    hada_w1_b: Any
    hada_w2_a: Any
    hada_w2_b: Any

    def adapted(self, input: Tensor) -> Tensor:
        down_1, down_2 = self.hada_w1_b["default"], self.hada_w2_b["default"]
        up_1, up_2 = self.hada_w1_a["default"].T, self.hada_w2_a["default"].T
        (rank, inputs), outputs = down_1.shape, up_1.shape[1]
        # The down matrices' values are near 1, so without this their sum over the inputs could overflow fp16.
        balance = inputs**0.5
        factors = (down_1 / balance, down_2, up_1 * (self.scaling["default"] * balance), up_2)
        cast = [factor.to(input.dtype).contiguous() for factor in factors]
        update = self.update(input, cast, has_thin_factors(rank, inputs, outputs))
        output: Tensor = self.base_layer(input)
        return output.add_(update)

    def update(self, input: Tensor, factors: list[Tensor], is_thin: bool) -> Tensor:
        """Returns what the adapter adds. The factors are A₁ and A₂ [rank, inputs], and B₁ᵀ and B₂ᵀ [rank, outputs]."""
        raise NotImplementedError


class FusedLoha(LohaMixin, loha.Linear):  # type: ignore[misc]
    def update(self, input: Tensor, factors: list[Tensor], is_thin: bool) -> Tensor:
        update: Tensor = (_Thin if is_thin else _MultipliedOut).apply(input, *factors)
        return update


class FusedLohaConv(LohaMixin, loha.Conv2d):  # type: ignore[misc]
    def update(self, input: Tensor, factors: list[Tensor], is_thin: bool) -> Tensor:
        if not is_thin:
            return recomputed(lambda input, *four: self.project(input, torch.mul(*_halves(*four))), input, *factors)
        ranks = recomputed(lambda input, *downs: self.project(input, _pairs(*downs)), input, *factors[:2])
        return recomputed(lambda ranks, *ups: pointwise(ranks, _pairs(*ups).T), ranks, *factors[2:])


class _Thin(torch.autograd.Function):
    """Multiplies each token by D and then by U."""

    @staticmethod
    def forward(context: Any, input: Tensor, down_1: Tensor, down_2: Tensor, up_1: Tensor, up_2: Tensor) -> Tensor:
        ranks = input @ _pairs(down_1, down_2).T
        context.save_for_backward(input, ranks, down_1, down_2, up_1, up_2)
        return ranks @ _pairs(up_1, up_2)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (input, ranks, down_1, down_2, up_1, up_2), d_output = context.saved_tensors, gradients[0]
        d_ranks = d_output @ _pairs(up_1, up_2).T
        d_input = d_ranks @ _pairs(down_1, down_2) if context.needs_input_grad[0] else None
        return d_input, *_d_pairs(d_ranks.T @ input, down_1, down_2), *_d_pairs(ranks.T @ d_output, up_1, up_2)


class _MultipliedOut(torch.autograd.Function):
    """Multiplies each token by the whole matrix."""

    @staticmethod
    def forward(context: Any, input: Tensor, down_1: Tensor, down_2: Tensor, up_1: Tensor, up_2: Tensor) -> Tensor:
        context.save_for_backward(input, down_1, down_2, up_1, up_2)
        first, second = _halves(down_1, down_2, up_1, up_2)
        return input @ (first * second).T

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (input, down_1, down_2, up_1, up_2), d_output = context.saved_tensors, gradients[0]
        (first, second), d_whole = _halves(down_1, down_2, up_1, up_2), d_output.T @ input
        d_input = d_output @ (first * second) if context.needs_input_grad[0] else None
        d_first, d_second = d_whole * second, d_whole * first
        return d_input, up_1 @ d_first, up_2 @ d_second, down_1 @ d_first.T, down_2 @ d_second.T


def _halves(down_1: Tensor, down_2: Tensor, up_1: Tensor, up_2: Tensor) -> tuple[Tensor, Tensor]:
    """Returns B₁A₁ and B₂A₂."""
    return up_1.T @ down_1, up_2.T @ down_2


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    """Multiplies each row of one matrix [rank, N] by each of the other's, elementwise. Returns [rank², N]."""
    return (first[:, None] * second).flatten(0, 1)


def _d_pairs(gradient: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the inputs of `_pairs`, given that of its result."""
    by_pair = gradient.view(first.shape[0], *second.shape)
    return (by_pair * second).sum(1), (by_pair * first[:, None]).sum(0)
