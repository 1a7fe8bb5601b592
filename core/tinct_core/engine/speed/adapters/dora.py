"""Applies a DoRA without multiplying its update out, which peft does in each pass to take the norms of its rows.

For a base W and an update sBA, a row's |W + sBA|² is |W|² + B · (2s WAᵀ + s² B AAᵀ). The first term never changes, and
the others have only a column for each rank.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from tinct_core.engine.model.adapters.dora import row_norms
from tinct_core.engine.model.packed import materialize
from tinct_core.engine.model.quantization import QuantizedLinear
from tinct_core.engine.speed.adapters.lora import LoraMixin

LEAST_SQUARED_NORM = 1e-20
"""Keeps a row of zeros, which pruned models have, from giving 0 / 0."""


class DoraMixin(LoraMixin):
    """Scales each output of a LoRA layer by its magnitude over the norm of its row, which has no gradient."""

    lora_magnitude_vector: Any

    def cache_norms(self, device: torch.device | None) -> None:
        """Takes the base's squared norms [outputs]. They are no buffer, which DeepSpeed would round."""
        self._squared_norms = row_norms(materialize(self.base_layer.weight.detach(), device)).square()

    def adapted(self, input: Tensor) -> Tensor:
        bias, dtype = self.base_layer.bias, input.dtype
        output, base_down = self._base_products(input)
        shrink = 1 - self.lora_magnitude_vector["default"].weight.flatten() * self._inverse_norms(base_down)
        by_output = (-1, *[1] * (input.ndim - 2))
        origin = input.new_zeros(()) if bias is None else bias.to(dtype).view(by_output)
        # This scales all but the bias in one kernel. Half precision would round a factor near 1, but not what it lacks.
        return self.add_update(output, input).lerp(origin, shrink.to(dtype).view(by_output))

    def _base_products(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the base's output, and WAᵀ [outputs, rank] in fp32."""
        base, down = self.base_layer, self.lora_A["default"].weight.detach().flatten(1).to(input.dtype)
        if not isinstance(base, QuantizedLinear):
            base_down = base.weight.detach().flatten(1).to(input.dtype) @ down.T
            return base(input), base_down.float()
        # A's rows go through as more tokens, so that the weight is fetched and unpacked only once.
        output, extra = base(torch.cat([input, down])).split([len(input), len(down)])
        extra = extra.detach().float()
        return output.clone(), (extra if base.bias is None else extra - base.bias.detach().to(input.dtype)).T

    def _inverse_norms(self, base_down: Tensor) -> Tensor:
        down, up = (layers["default"].weight.detach().flatten(1).float() for layers in (self.lora_A, self.lora_B))
        scale = self.scaling["default"]
        with torch.autocast(up.device.type, enabled=False):
            terms = torch.addmm(base_down, up, down @ down.T, beta=2 * scale, alpha=scale**2)
        squares: Tensor = self._squared_norms + (terms * up).sum(1)
        return squares.clamp(min=LEAST_SQUARED_NORM).rsqrt()


class FusedDora(DoraMixin, lora.Linear):  # type: ignore[misc]
    pass


class FusedDoraConv(DoraMixin, lora.Conv2d):  # type: ignore[misc]
    pass
