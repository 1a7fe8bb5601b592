"""Applies a LoHa as a LoRA of its rank squared, where that takes less arithmetic than the matrix multiplied out.

B₁A₁ ⊙ B₂A₂ = UD, where D's rows are the elementwise products of a row of A₁ and one of A₂, and U's columns likewise.
Neither those nor the whole matrix are saved, since the backward pass can build them again for little.
"""

from typing import Any

from peft.tuners import loha
from torch import Tensor

from tinct_core.engine.speed.adapters.common import FusedLayer, pointwise, recomputed


class LohaMixin(FusedLayer):
    hada_w1_a: Any
    hada_w1_b: Any
    hada_w2_a: Any
    hada_w2_b: Any

    def adapted(self, input: Tensor) -> Tensor:
        up_1, down_1 = self.hada_w1_a["default"], self.hada_w1_b["default"]
        up_2, down_2 = self.hada_w2_a["default"], self.hada_w2_b["default"]
        (outputs, rank), inputs = up_1.shape, down_1.shape[1]
        # The down matrices' values are near 1, so without this their sum over the inputs could overflow fp16.
        balance = inputs**0.5
        up_1, down_1 = up_1 * (self.scaling["default"] * balance), down_1 / balance
        up_1, down_1, up_2, down_2 = (matrix.to(input.dtype) for matrix in (up_1, down_1, up_2, down_2))
        if rank**2 * (inputs + outputs) < inputs * outputs:
            update = recomputed(_up, recomputed(self._down, input, down_1, down_2), up_1, up_2)
        else:
            update = recomputed(self._whole, input, up_1, down_1, up_2, down_2)
        output: Tensor = self.base_layer(input)
        return output.add_(update)

    def _down(self, input: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return self.project(input, _row_pairs(first, second))

    def _whole(self, input: Tensor, up_1: Tensor, down_1: Tensor, up_2: Tensor, down_2: Tensor) -> Tensor:
        return self.project(input, (up_1 @ down_1) * (up_2 @ down_2))


def _up(ranks: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return pointwise(ranks, _row_pairs(first.T.contiguous(), second.T.contiguous()).T)


def _row_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Multiplies each row of one matrix [rank, N] by each of the other's, elementwise. Returns [rank², N]."""
    return (first[:, None] * second).flatten(0, 1)


class FusedLoha(LohaMixin, loha.Linear):  # type: ignore[misc]
    pass


class FusedLohaConv(LohaMixin, loha.Conv2d):  # type: ignore[misc]
    pass
