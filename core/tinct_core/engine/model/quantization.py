"""Replaces a base model's frozen linear layers with layers whose weights are quantized, offloaded to RAM, or both.

torchao's int8 and fp8 weight-only layers, which diffusers' quantizer uses too, save a bf16 copy of each weight for the
backward pass, and all its formats round differently from those that stored runs must resume with.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from tinct_core.engine.model.frozen_linear import FrozenLinear
from tinct_core.engine.model.int8_arithmetic import int8_product
from tinct_core.engine.model.offloading import Prefetcher
from tinct_core.engine.model.packed import PackedTensor, Parts, materialize, stored_values
from tinct_core.engine.model.scaled_rows import dequantize, pack_rows, tiled_product
from tinct_core.engine.runtime.heap import MappedFiles
from tinct_core.models.targets import IN_A_BLOCK

NF4_BLOCK = 64
"""How many weights share one scale in NF4."""

Unpack = Callable[[Parts, torch.Size, torch.dtype], Tensor]


class Codec(NamedTuple):
    """Quantizes a weight [outputs, inputs] to one format of `model.quantize`, and dequantizes it."""

    pack: Callable[[Tensor], Parts]
    unpack: Unpack

    def round_trip(self, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values that a layer computes with once this weight is quantized."""
        return self.unpack(self.pack(weight), weight.shape, dtype)


def _unpack_rows(packed: Parts, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return dequantize(*packed, dtype)


def _pack_nf4(weight: Tensor) -> Parts:
    from bitsandbytes.functional import quantize_4bit

    blocks = pad(weight.float().flatten(), (0, -weight.numel() % NF4_BLOCK)).view(-1, NF4_BLOCK)
    nibbles, state = quantize_4bit(blocks, blocksize=NF4_BLOCK, quant_type="nf4")
    return nibbles, state.absmax


def _unpack_nf4(packed: Parts, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    blocks = torch.Size((len(packed[1]), NF4_BLOCK))
    state = QuantState(packed[1], blocks, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
    weight: Tensor = dequantize_4bit(packed[0], state).flatten()[: shape.numel()].view(shape)
    return weight


CODECS = {
    "fp8": Codec(partial(pack_rows, torch.float8_e4m3fn, 448), _unpack_rows),
    "int8": Codec(partial(pack_rows, torch.int8, 127), _unpack_rows),
    "w8a8": Codec(partial(pack_rows, torch.int8, 127), _unpack_rows),
    "nf4": Codec(_pack_nf4, _unpack_nf4),
    "none": Codec(lambda weight: (weight,), lambda packed, shape, dtype: materialize(packed[0], dtype=dtype)),
}


class QuantizedLinear(FrozenLinear):
    """A frozen linear layer that fetches and dequantizes its weight each time that it is used.

    The packed weight is no parameter or buffer, so no wrapper moves, casts or shards it. It may also be an unquantized
    weight that is only offloaded, or only stored in another dtype.
    """

    def __init__(
        self, layer: nn.Linear, packed: Parts, unpack: Unpack, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(layer, dtype)
        self.packed, self._unpack, self._device = packed, unpack, device
        self.multiplies_in_int8 = False
        """Whether activations and gradients are quantized too. The weight must be in int8."""
        self.prefetched: Callable[[], Parts] | None = None
        """Gives the copy of an offloaded weight that was made ahead of its use."""

    def _fetch(self) -> Parts:
        if self.prefetched and self.packed[0].device.type != self._device.type:
            return self.prefetched()
        return tuple(part.detach().to(self._device) for part in self.packed)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._unpack(self._fetch(), torch.Size((self.out_features, self.in_features)), self._dtype)

    def product(self, rows: Tensor, bias: Tensor | None, *, backward: bool) -> Tensor:
        if self.multiplies_in_int8:
            return int8_product(rows, *self._fetch(), bias, backward)
        if self._unpack is _unpack_rows and self._device.type == "cpu":
            values, scales = self._fetch()
            return tiled_product(rows, values, scales, bias, backward)
        return rows @ self.weight if backward else linear(rows, self.weight, bias)


def is_block_layer(name: str) -> bool:
    """Tells whether a layer or weight is the base's own and within a block, and so may be quantized or offloaded."""
    return bool(IN_A_BLOCK.search(name)) and ".lora_" not in name


@torch.no_grad()
def quantize_and_offload(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str = "none",
    *,
    on_host: float,
    keeps_packed: bool = False,
) -> None:
    """Replaces the linear layers of the model's blocks with `QuantizedLinear`s that compute on `device` in `dtype`.

    The fraction `on_host` of their weights is offloaded, spread evenly so that copying overlaps the other layers' work.
    An offloaded weight that is not quantized stays mapped from its file, so the ranks of a machine share its RAM.
    A weight from a quantized file stays in that format if it is offloaded, and with `keeps_packed` on the device too.
    """
    codec, files, left_to_offload = CODECS[quantize], MappedFiles(), 0.0
    prefetcher = Prefetcher(device)
    for name in [name for name, layer in model.named_modules() if type(layer) is nn.Linear and is_block_layer(name)]:
        layer: Any = model.get_submodule(name)
        weight = layer.weight
        left_to_offload += on_host * weight.numel()
        offloaded = left_to_offload > 0
        left_to_offload -= offloaded * weight.numel()
        home = "cpu" if offloaded else device
        unpack = codec.unpack
        if quantize != "none":
            packed = tuple(part.to(home) for part in codec.pack(materialize(weight, device)))
        # Verification assigns new values to a weight that trains, so such a weight must remain the parameter.
        elif isinstance(weight, PackedTensor) and (offloaded or keeps_packed) and not weight.requires_grad:
            packed, unpack = tuple(part.to(home) for part in weight.parts), weight.packing.unpack
        else:
            smaller = dtype if dtype.itemsize < weight.dtype.itemsize else weight.dtype
            packed = (weight if offloaded else materialize(weight, device, smaller),)
        if stored_values(packed[0]) is not stored_values(weight):
            files.release_pages(stored_values(weight))
        model.set_submodule(name, replacement := QuantizedLinear(layer, packed, unpack, device, dtype))
        if offloaded and not weight.requires_grad:
            *_, innermost = IN_A_BLOCK.finditer(name)
            replacement.prefetched = prefetcher.add(name[: innermost.end()], packed)


def use_int8_arithmetic(model: nn.Module, outlier_layers: Collection[str]) -> None:
    """Makes a `w8a8` model's layers multiply in int8, but for those that have these names without their adapters."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            layer.multiplies_in_int8 = name.removesuffix(".base_layer") not in outlier_layers


def codec_of(name: str, layer: nn.Module, quantize: str) -> Codec:
    """Returns the codec that this layer gets when its model is quantized."""
    return CODECS[quantize if type(layer) is nn.Linear and is_block_layer(name) else "none"]


def kept_in_fp32(model: nn.Module) -> set[int]:
    """Returns the ids of the few weights that must stay in fp32, according to the model's `_keep_in_fp32_modules`."""
    names = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return {id(weight) for name, weight in model.named_parameters() if not names.isdisjoint(name.split("."))}
