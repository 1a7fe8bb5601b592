"""Uses cuDNN's attention, which is twice as fast as flash attention on an H100, only where its gradients are right.

`choose_device` turns it off, for two faults of its backward pass. torch reuses the kernel of an earlier call with the
same inputs even if the output's gradient has other strides, as it has in FLUX.1's two kinds of block, and the gradients
are then wrong or NaN. And cuDNN gives NaN for very negative scores unless the keys fill its last tile (PyTorch issue
196678). Queries, keys and values are [batch, heads, tokens, width].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tinct_core.engine.speed.attention import STOCK

KEYS_IN_A_TILE = 128
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def gains_from_cudnn(device: torch.device) -> bool:
    """Tells whether this is a Hopper or a data-centre Blackwell GPU, whose instructions flash attention lacks."""
    return torch.cuda.get_device_properties(device).major in (9, 10)


def attend(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Tensor:
    """Stands in for `scaled_dot_product_attention`."""
    if query.ndim != 4 or key.shape[-2] % KEYS_IN_A_TILE:
        return STOCK(query, key, value, *others, **options)
    with sdpa_kernel(BACKENDS):
        output = STOCK(query, key, value, *others, **options)
    if not output.requires_grad:
        return output
    watched: Tensor = _WithDenseGradient.apply(output)
    return watched


class _WithDenseGradient(torch.autograd.Function):
    """Passes a tensor on, and gives its gradient the strides that follow from its shape alone."""

    @staticmethod
    def forward(context: Any, output: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        dense: Tensor = _dense_copy(gradients[0])
        return dense


def _empty_by_token(like: Tensor) -> Tensor:
    batch, heads, tokens, width = like.shape
    return like.new_empty(batch, tokens, heads, width).transpose(1, 2)


# The compiler would drop a plain copy.
@torch.library.custom_op("tinct::dense_copy", mutates_args=())
def _dense_copy(gradient: Tensor) -> Tensor:
    return _empty_by_token(gradient).copy_(gradient)


_dense_copy.register_fake(_empty_by_token)
