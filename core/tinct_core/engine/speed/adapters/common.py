"""What the fused adapter layers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tinct_core.engine.speed.precision import compute_dtype


class FusedLayer:
    """A mixin for one of peft's layers, which computes `adapted` while the adapter is on and not merged."""

    base_layer: Any
    scaling: dict[str, float]
    disable_adapters: bool
    merged: bool

    def forward(self, input: Tensor) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(input)  # type: ignore[misc,no-any-return]
        base, cast = self.base_layer, input.to(compute_dtype(input))
        if isinstance(base, nn.Conv2d):
            return self.adapted(cast)
        # With more axes a linear layer returns a view, and autograd copies a view's gradient if it is changed in place.
        return self.adapted(cast.reshape(-1, base.in_features)).view(*input.shape[:-1], base.out_features)

    def adapted(self, input: Tensor) -> Tensor:
        """Maps [tokens, inputs] to [tokens, outputs], or a convolution's [B, inputs, H, W] to [B, outputs, H', W']."""
        raise NotImplementedError

    def project(self, input: Tensor, weight: Tensor) -> Tensor:
        """Applies a weight [N, inputs times any kernel] as the base applies its own, with its stride and padding."""
        base = self.base_layer
        if input.ndim == 2:
            return input @ weight.T
        kernels = weight.reshape(len(weight), -1, *base.kernel_size)
        return functional.conv2d(input, kernels, None, base.stride, base.padding, base.dilation)


def pointwise(input: Tensor, weight: Tensor) -> Tensor:
    """Applies a weight [outputs, N] to each token of [tokens, N], or to each pixel of [B, N, H, W]."""
    return input @ weight.T if input.ndim == 2 else functional.conv2d(input, weight.reshape(len(weight), -1, 1, 1))


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a function and saves only its inputs. The backward pass runs it again, all but its last product.

    This takes the host about 0.5 ms, so it is for the few convolutions. Linear layers have their own backward passes.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output
