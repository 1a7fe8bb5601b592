"""Applies a LoRA with one kernel for the up projection, its scale and the sum, where peft takes three."""

from typing import Any

from peft.tuners import lora
from torch import Tensor

from tinct_core.engine.speed.adapters.common import FusedLayer, pointwise


class LoraMixin(FusedLayer):
    """The low-rank update of a LoRA or a DoRA."""

    lora_A: Any  # noqa: N815
    lora_B: Any  # noqa: N815

    def adapted(self, input: Tensor) -> Tensor:
        return self.add_update(self.base_layer(input), input)

    def add_update(self, output: Tensor, input: Tensor) -> Tensor:
        """Adds the update to the base's output, in place."""
        ranks = self.lora_A["default"](input)  # The module applies any dropout.
        up, scale = self.lora_B["default"].weight.to(input.dtype), self.scaling["default"]
        if input.ndim == 2:
            return output.addmm_(ranks, up.T, alpha=scale)
        return output.add_(pointwise(ranks, up), alpha=scale)


class FusedLora(LoraMixin, lora.Linear):  # type: ignore[misc]
    pass
