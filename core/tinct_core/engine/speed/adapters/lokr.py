"""Applies a LoKr by its factors, where peft multiplies their Kronecker product out in each pass.

With a token's inputs as a matrix X [groups, inputs of a group], (W₁ ⊗ W₂)x is W₁XW₂ᵀ: the second factor maps each
group, and the first mixes the groups. The second is whole, or else the product of an up and a down matrix.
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
        # What lies between the factors can be as large as the output, and costs little to compute again.
        update = recomputed(self.update, input, *(factor.to(input.dtype) for factor in factors))
        output: Tensor = self.base_layer(input)
        return output.add_(update)

    def update(self, input: Tensor, mix: Tensor, down: Tensor, up: Tensor | None = None) -> Tensor:
        """Returns what the adapter adds to the output. Without `up`, `down` is the whole second factor."""
        raise NotImplementedError


class FusedLokr(LokrMixin, lokr.Linear):  # type: ignore[misc]
    def update(self, input: Tensor, mix: Tensor, down: Tensor, up: Tensor | None = None) -> Tensor:
        tokens, groups = len(input), input.reshape(-1, down.shape[1])
        if up is None:
            mixed = torch.bmm(mix.expand(tokens, -1, -1), groups.view(tokens, mix.shape[1], -1))
            return (mixed.flatten(0, 1) @ down.T).view(tokens, -1)
        # With the rank as the first axis, each step is one plain matrix product, and nothing is transposed in memory.
        mixed = (down @ groups.T).view(-1, mix.shape[1]) @ mix.T
        return (mixed.view(len(down), -1).T @ up.T).view(tokens, -1)


class FusedLokrConv(LokrMixin, lokr.Conv2d):  # type: ignore[misc]
    def update(self, input: Tensor, mix: Tensor, down: Tensor, up: Tensor | None = None) -> Tensor:
        batch, groups = len(input), mix.shape[1]
        mapped = self.project(input.reshape(batch * groups, -1, *input.shape[2:]), down.flatten(1))
        mixed = torch.bmm(mix.expand(batch, -1, -1), mapped.reshape(batch, groups, -1))
        if up is not None:
            mixed = torch.bmm(up.expand(batch * len(mix), -1, -1), mixed.view(batch * len(mix), len(down), -1))
        return mixed.view(batch, -1, *mapped.shape[2:])
