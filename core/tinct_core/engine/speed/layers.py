"""Replaces peft's adapter layers and torch's norms with ones that compute the same with less work and memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.planner.execution_plan import ExecutionPlan


def _norm_in_input_dtype(function: Any, input: Tensor, shape: Any, layer: Any) -> Tensor:
    """Runs a norm in the dtype of its input. The kernels sum in fp32 whatever that is.

    CUDA's autocast would save an fp32 copy of the input, and return fp32 that the next layer casts back.
    """
    weight, bias = (tensor if tensor is None else tensor.to(input.dtype) for tensor in (layer.weight, layer.bias))
    with torch.autocast(input.device.type, enabled=False):
        output: Tensor = function(input, shape, weight, bias, layer.eps)
    return output


class HalfPrecisionLayerNorm(nn.LayerNorm):
    """A LayerNorm that autocast does not run in fp32."""

    def forward(self, input: Tensor) -> Tensor:
        return _norm_in_input_dtype(functional.layer_norm, input, self.normalized_shape, self)


class HalfPrecisionGroupNorm(nn.GroupNorm):
    """A GroupNorm that autocast does not run in fp32."""

    def forward(self, input: Tensor) -> Tensor:
        return _norm_in_input_dtype(functional.group_norm, input, self.num_groups, self)


NORMS: dict[type, type] = {nn.LayerNorm: HalfPrecisionLayerNorm, nn.GroupNorm: HalfPrecisionGroupNorm}


def use_half_precision_norms(model: nn.Module) -> None:
    """Makes the model's LayerNorms and GroupNorms compute in the dtype of their input."""
    for layer in model.modules():
        layer.__class__ = NORMS.get(type(layer), type(layer))


def apply_fast_layers(module: TrainingModule, plan: ExecutionPlan) -> None:
    """Switches to the faster layers and memory format that the plan allows. It must come before a strategy wraps it."""
    if plan.fused_adapters:
        fuse_adapters(module, module.device.torch_device)
    if plan.precision != "fp32":
        use_half_precision_norms(module)
        if plan.strategy in ("single", "ddp"):  # The others send weights as flat bytes.
            module.memory_format = torch.channels_last
