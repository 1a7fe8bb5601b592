"""Applies a LoKr by its factors, where peft multiplies their Kronecker product out in each pass.

With a token's inputs as a matrix X [groups, inputs of a group], (W₁ ⊗ W₂)x is W₁XW₂ᵀ: the second factor maps each
group, and the first mixes the groups. The second is whole, or else the product of an up and a down matrix.
What lies between the factors can be as large as the output, so the backward pass computes it again.
"""

from typing import Any

import torch
from peft.tuners import lokr
from torch import Tensor

from tinct_core.engine.speed.adapters.common import FusedLayer, recomputed


class LokrMixin(FusedLayer):
    lokr_w1: Any
    lokr_w2: Any
    lokr_w2_a: Any
    lokr_w2_b: Any

    def adapted(self, input: Tensor) -> Tensor:
        second = [self.lokr_w2] if "default" in self.lokr_w2 else [self.lokr_w2_b, self.lokr_w2_a]
        factors = [self.lokr_w1["default"] * self.scaling["default"], *(matrix["default"] for matrix in second)]
        update = self.update(input, *(factor.to(input.dtype) for factor in factors))
        output: Tensor = self.base_layer(input)
        return output.add_(update)

    def update(self, input: Tensor, *factors: Tensor) -> Tensor:
        """Returns what the adapter adds. The factors are W₁, and either W₂ or its down and up matrices."""
        raise NotImplementedError


class FusedLokr(LokrMixin, lokr.Linear):  # type: ignore[misc]
    def update(self, input: Tensor, *factors: Tensor) -> Tensor:
        update: Tensor = (_Whole if len(factors) == 2 else _LowRank).apply(input.contiguous(), *factors)
        return update


class FusedLokrConv(LokrMixin, lokr.Conv2d):  # type: ignore[misc]
    def update(self, input: Tensor, *factors: Tensor) -> Tensor:
        return recomputed(self._convolve, input, *factors)

    def _convolve(self, input: Tensor, mix: Tensor, down: Tensor, up: Tensor | None = None) -> Tensor:
        batch, groups = len(input), mix.shape[1]
        mapped = self.project(input.reshape(batch * groups, -1, *input.shape[2:]), down.flatten(1))
        mixed = _each(mix, mapped.reshape(batch, groups, -1))
        if up is not None:
            mixed = _each(up, mixed.view(batch * len(mix), len(down), -1))
        return mixed.view(batch, -1, *mapped.shape[2:])


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    """Multiplies [M, K] by each of [N, K, L]. `matmul` might transpose the whole stack in memory for that."""
    return torch.bmm(matrix.expand(stack.shape[0], -1, -1), stack)


class _Whole(torch.autograd.Function):
    """Computes W₁XW₂ᵀ for each token."""

    @staticmethod
    def forward(context: Any, input: Tensor, mix: Tensor, second: Tensor) -> Tensor:
        context.save_for_backward(input, mix, second)
        mixed = _each(mix, input.view(input.shape[0], mix.shape[1], -1))
        return (mixed.flatten(0, 1) @ second.T).view(input.shape[0], -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        input, mix, second = context.saved_tensors
        groups, d_output = input.view(input.shape[0], mix.shape[1], -1), gradients[0].reshape(-1, second.shape[0])
        d_second = d_output.T @ _each(mix, groups).flatten(0, 1)
        d_mixed = (d_output @ second).view(input.shape[0], mix.shape[0], -1)
        d_input = _each(mix.T, d_mixed).view_as(input) if context.needs_input_grad[0] else None
        return d_input, torch.bmm(d_mixed, groups.mT).sum(0), d_second


class _LowRank(torch.autograd.Function):
    """Computes W₁X(up down)ᵀ for each token.

    With the rank as the first axis, each step is one plain matrix product, and nothing is transposed in memory.
    """

    @staticmethod
    def forward(context: Any, input: Tensor, mix: Tensor, down: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(input, mix, down, up)
        _, mixed = _ranks(input, mix, down)
        return (mixed.T @ up.T).view(input.shape[0], -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        input, mix, down, up = context.saved_tensors
        (mapped, mixed), d_output = _ranks(input, mix, down), gradients[0].reshape(-1, up.shape[0]).T
        d_mixed = (up.T @ d_output).view(-1, mix.shape[0])
        d_mapped = (d_mixed @ mix).view(down.shape[0], -1)
        d_input = (d_mapped.T @ down).view_as(input) if context.needs_input_grad[0] else None
        return d_input, d_mixed.T @ mapped, d_mapped @ input.view(-1, down.shape[1]), d_output @ mixed.T


def _ranks(input: Tensor, mix: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the groups mapped, [rank * tokens, groups], and then mixed, [rank, tokens * groups of the output]."""
    mapped = (down @ input.view(-1, down.shape[1]).T).view(-1, mix.shape[1])
    return mapped, (mapped @ mix.T).view(down.shape[0], -1)
