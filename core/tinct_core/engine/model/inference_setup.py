"""Puts a model's weights on a device for inference, and offloads those that do not fit in VRAM."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tinct_core.engine.model.packed import materialize, stored_values
from tinct_core.engine.model.quantization import QuantizedLinear, is_block_layer, kept_in_fp32, quantize_and_offload
from tinct_core.engine.runtime.allocator import free_memory
from tinct_core.planner.memory import QUANTIZED_BITS
from tinct_core.planner.stage_memory import ACTIVATION_BYTES


def prepare_for_inference(
    model: nn.Module, device: torch.device, dtype: torch.dtype, quantize: str = "none", *, on_host: bool
) -> None:
    """Makes the whole model compute on `device` in `dtype`.

    The blocks' linear layers, which are most of its weights, are not converted up front: each is cast as it is used.
    With `on_host` they are offloaded too.
    """
    quantize_and_offload(model, device, dtype, quantize, on_host=on_host, keeps_packed=True)
    fp32_ids = kept_in_fp32(model)
    for parameter in model.parameters():
        parameter.data = materialize(parameter.data, device, torch.float32 if id(parameter) in fp32_ids else dtype)
    for buffer in model.buffers():
        buffer.data = materialize(buffer.data, device)


def size_for_inference(model: nn.Module, dtype: torch.dtype, quantize: str = "none") -> float:
    """Returns the bytes that the model would take on the device if nothing were offloaded."""
    size = 0.0
    for name, weight in model.named_parameters():
        if weight.ndim != 2 or not is_block_layer(name):
            size += weight.numel() * dtype.itemsize
        elif quantize != "none":
            size += weight.numel() * QUANTIZED_BITS[quantize] / 8
        else:
            size += min(stored_values(weight).nbytes, weight.numel() * dtype.itemsize)
    return size


def fits(size: float, device: torch.device) -> bool:
    """Tells whether `size` bytes of weights leave the device enough memory for a forward pass."""
    return device.type == "cpu" or size + ACTIVATION_BYTES < free_memory(device)


@contextmanager
def resident(model: nn.Module, device: torch.device, headroom: float) -> Iterator[None]:
    """Keeps offloaded layers on the device within the block, as many as leave `headroom` bytes free."""
    layers = (layer for layer in model.modules() if isinstance(layer, QuantizedLinear))
    offloaded = {layer: layer.packed for layer in layers if layer.packed[0].device.type != device.type}
    try:
        if offloaded:
            torch.cuda.empty_cache()  # Training's activations are free, but the allocator still holds them.
            room = free_memory(device) - headroom
            for layer, packed in offloaded.items():
                if (room := room - sum(part.nbytes for part in packed)) < 0:
                    break
                layer.packed = tuple(part.detach().to(device) for part in packed)
        yield
    finally:
        for layer, packed in offloaded.items():
            layer.packed = packed
