"""Runs a model in fp32 while its matrices stay mapped from their files, so that a model of any size can be verified.

Training's `QuantizedLinear` is not used: it holds a quantized copy of each weight, and needs the whole weight at once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tinct_core.engine.model.packed import PackedTensor, materialize
from tinct_core.engine.model.quantization import NF4_BLOCK, Codec, codec_of
from tinct_core.engine.model.tensor_files import lazily_cast

WEIGHTS_AT_ONCE_ON_A_CPU = 2**18
"""So many stay in the CPU's cache from their conversion to their use. A whole layer would go to RAM and back."""


@dataclass
class SpareMemory:
    """The bytes of VRAM in which layers may keep their stored weights, for a model that runs more than once."""

    size: float = 0

    def keep(self, stored: Tensor, device: torch.device) -> Tensor:
        """Returns the weight on the device, in the same format, if there is room for it, and else as it is."""
        parts = stored.parts if isinstance(stored, PackedTensor) else (stored,)
        if parts[0].device.type == device.type or (size := sum(part.nbytes for part in parts)) > self.size:
            return stored
        self.size -= size
        moved = tuple(part.to(device) for part in parts)
        return PackedTensor(moved, stored.packing, stored.shape) if isinstance(stored, PackedTensor) else moved[0]


class StreamedLayer(nn.Module):
    """A layer whose weight is read, quantized as in training and converted to fp32 each time that it is used."""

    stored: Tensor
    """The weight as a file has it. It is no parameter, so nothing moves or casts it."""
    _codec: Codec
    _device: torch.device
    _spare: SpareMemory

    @property
    def weight(self) -> Tensor:
        if self._spare.size:
            self.stored = self._spare.keep(self.stored, self._device)
        return self._in_fp32(self.stored)

    def _in_fp32(self, stored: Tensor) -> Tensor:
        return self._codec.round_trip(_to_fp32(stored, self._device))


class _StreamedLinear(StreamedLayer, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        input = input.float()
        if self._device.type != "cpu" or self.stored.numel() <= WEIGHTS_AT_ONCE_ON_A_CPU:
            return linear(input, self.weight, self.bias)
        rows = max(1, WEIGHTS_AT_ONCE_ON_A_CPU // self.in_features // NF4_BLOCK) * NF4_BLOCK
        output = torch.cat([linear(input, self._in_fp32(chunk)) for chunk in self.stored.split(rows)], dim=-1)
        return output if self.bias is None else output.add_(self.bias)


class _StreamedConv2d(StreamedLayer, nn.Conv2d):  # type: ignore[override]
    pass


class _StreamedEmbedding(StreamedLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        """Reads only the rows that are asked for. A language model's table would take 2 GB."""
        rows, positions = input.unique(return_inverse=True)
        return torch.cat([self._in_fp32(self.stored[row : row + 1]) for row in rows.tolist()])[positions]


STREAMED: dict[type, type[StreamedLayer]] = {
    nn.Linear: _StreamedLinear,
    nn.Conv2d: _StreamedConv2d,
    nn.Embedding: _StreamedEmbedding,
}


def stream(
    model: nn.Module,
    device: torch.device,
    quantize: str = "none",
    dtype: torch.dtype | None = None,
    spare: SpareMemory | None = None,
) -> None:
    """Makes the model compute on `device` in fp32. Only its norms, biases and adapters are moved there.

    With `dtype`, it computes as if it had been loaded in that dtype.
    """
    spare = spare or SpareMemory()
    for name, layer in model.named_modules():
        if (streamed := STREAMED.get(type(layer))) and ".lora_" not in name:
            stored: Any = layer._parameters.pop("weight")
            codec, layer.__class__ = codec_of(name, layer, quantize), streamed
            vars(layer).update(stored=lazily_cast(stored.data, dtype), _codec=codec, _device=device, _spare=spare)
        for key, weight in layer._parameters.items():
            if weight is not None:  # A new parameter is made, since a streamed layer may share the old one.
                layer._parameters[key] = nn.Parameter(_to_fp32(lazily_cast(weight.data, dtype), device), False)
        for key, buffer in layer._buffers.items():
            if buffer is not None:
                is_stored = key not in layer._non_persistent_buffers_set
                layer._buffers[key] = materialize(lazily_cast(buffer, dtype if is_stored else None), device)


def streamed_layers(model: nn.Module) -> Iterator[StreamedLayer]:
    return (layer for layer in model.modules() if isinstance(layer, StreamedLayer))


def weight_setter(model: nn.Module, device: torch.device) -> Callable[[str, Tensor], None]:
    """Returns a function that gives a streamed model's weight, by its name as a parameter, another value."""
    layers = dict(model.named_modules())

    def set_weight(name: str, value: Tensor) -> None:
        path, _, key = name.rpartition(".")
        if isinstance(layer := layers[path], StreamedLayer) and key == "weight":
            layer.stored = value.view(layer.stored.shape)
        else:
            parameter = layer.get_parameter(key)
            parameter.data = _to_fp32(value, device).view_as(parameter)

    return set_weight


def _to_fp32(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves the tensor before it converts it. `to` would convert it on the host, and copy twice the bytes."""
    return materialize(tensor if isinstance(tensor, PackedTensor) else tensor.to(device), device, torch.float32)
