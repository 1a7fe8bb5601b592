"""Keeps the weights of a quantized file (fp8, scaled fp8 or GGUF) mapped in that format until they are used.

The GGUF kernels are diffusers'. Its own `GGUFParameter` is not used, since that has the shape of the bytes and not of
the weight, dequantizes through fp16, and knows no scaled fp8.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tinct_core.engine.model.scaled_rows import dequantize

WEIGHTS_AT_ONCE = 2**24
"""The size of a chunk. Dequantizing needs up to 16 bytes a weight, and a token embedding may have 600 million."""

aten = torch.ops.aten
Parts = tuple[Tensor, ...]
"""A weight as it is stored: its values, and then their scales if it has any."""


@dataclass(frozen=True)
class Packing:
    """Says how stored groups of weights become values. A group is a GGUF block, or else a row.

    The parts are the values [groups, bytes or weights of a group], and for scaled fp8 their scales [groups, 1].
    """

    group_size: int
    gguf_type: GGMLQuantizationType | None = None
    casts: tuple[torch.dtype, ...] = ()
    """The dtypes that the fp32 values are then rounded to, in turn."""

    def unpack(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Dequantizes the weight, on the device that `parts` are on."""
        if parts[0].dtype == torch.float8_e4m3fn and set(self.casts) <= {dtype, torch.float32}:  # It is rounded once.
            factors = parts[1] if len(parts) > 1 else parts[0].new_ones(len(parts[0]), 1, dtype=torch.float32)
            return dequantize(parts[0], factors, dtype).view(shape)
        weight = torch.empty((len(parts[0]), self.group_size), dtype=dtype, device=parts[0].device)
        step = max(1, WEIGHTS_AT_ONCE // self.group_size)
        for start in range(0, len(weight), step):
            values, *scales = (part[start : start + step] for part in parts)
            if self.gguf_type:
                values = dequantize_functions[self.gguf_type](values, *GGML_QUANT_SIZES[self.gguf_type], torch.float32)
            elif scales:
                values = values.to(torch.float32, copy=True).mul_(scales[0])
            for cast in self.casts:
                values = values.to(cast)
            weight[start : start + step] = values
        return weight.view(shape)


class PackedTensor(Tensor):
    """A read-only host tensor that behaves as its dequantized values do, and holds only the file's bytes.

    Reshaping it, cutting it between groups and changing its dtype keep it packed, so loaders and peft need not know of
    it. Any other operation dequantizes it for that one use. Assigning to `data` makes it an ordinary tensor.
    """

    parts: Parts
    packing: Packing
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parts: Parts, packing: Packing, shape: tuple[int, ...]) -> Self:
        dtype = packing.casts[-1] if packing.casts else torch.float32
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")  # type: ignore[arg-type]
        tensor.parts, tensor.packing = parts, packing
        return tensor  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({tuple(self.shape)}, {self.packing})"

    def detach(self) -> "PackedTensor":
        """Returns a new wrapper and not a view, since a view's reference would keep `data` from being assigned."""
        return PackedTensor(self.parts, self.packing, self.shape)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Turns this object into an ordinary tensor in place, since torch cannot put plain values into a wrapper."""
        if value is self:  # This comes from a `Module.to` that changes nothing.
            return
        attributes = {key: kept for key, kept in vars(self).items() if key not in ("parts", "packing", "_is_param")}
        new = materialize(value).detach()
        new = nn.Parameter(new, self.requires_grad) if isinstance(self, nn.Parameter) else new
        torch.utils.swap_tensors(self, new)
        vars(self).update(attributes)

    def _viewed_as(self, view: Tensor) -> "PackedTensor | None":
        """Returns the groups that a view of a meta tensor covers, if it covers whole ones in their order."""
        start, count, size = int(view.storage_offset()), view.numel(), self.packing.group_size
        if not view.is_contiguous() or view.dtype != self.dtype or start % size or count % size:
            return None
        parts = tuple(part[start // size : (start + count) // size] for part in self.parts)
        return PackedTensor(parts, self.packing, view.shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Keeps views and casts packed, refuses writes, and runs any other operation on dequantized values."""
        kwargs, first = kwargs or {}, args[0]
        if func is aten._has_compatible_shallow_copy_type.default:  # `Module.to` asks whether it may assign `data`.
            return isinstance(first, PackedTensor)
        if isinstance(first, PackedTensor):
            if func._schema.is_mutable:
                raise RuntimeError(f"{func} would write to a weight that is still packed")
            if func.is_view:
                views = func(torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs)
                packed_views = tree_map(first._viewed_as, views)
                if all(packed is not None for packed in tree_leaves(packed_views)):
                    return packed_views
            dtype = kwargs.get("dtype") or first.dtype
            is_cast = kwargs.get("device") in (None, first.device) and dtype.is_floating_point
            if func is aten._to_copy.default and is_cast and dtype != first.dtype:
                packing = replace(first.packing, casts=(*first.packing.casts, dtype))
                return PackedTensor(first.parts, packing, first.shape)
        args, kwargs = tree_map_only(PackedTensor, materialize, (args, kwargs))
        return func(*args, **kwargs)


def from_rows(values: Tensor, scale: Tensor | None) -> PackedTensor:
    """Wraps values in fp8 or fp16, with no scale, one for all, or one for each row."""
    rows = values.view(len(values), -1)
    scales = () if scale is None else (scale.to(torch.float32, copy=True).view(-1, 1).expand(len(rows), 1),)
    return PackedTensor((rows, *scales), Packing(rows.shape[1]), values.shape)


def from_blocks(content: Tensor, gguf_type: str, shape: tuple[int, ...]) -> PackedTensor:
    """Wraps the bytes of a quantized GGUF tensor."""
    block_size, block_bytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType[gguf_type]]
    return PackedTensor((content.view(math.prod(shape) // block_size, block_bytes),), Packing(block_size, kind), shape)


def materialize(tensor: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Does what `to` does, but always returns an ordinary tensor. A packed one is moved first, then dequantized."""
    if not isinstance(tensor, PackedTensor):
        return tensor.to(device, dtype)
    parts = tuple(part.to(device) for part in tensor.parts)
    return tensor.packing.unpack(parts, tensor.shape, dtype or tensor.dtype)


def materialize_all(module: nn.Module) -> None:
    """Makes all of a module's weights ordinary tensors, as saving needs."""
    for tensor in (*module.parameters(), *module.buffers()):
        if isinstance(tensor, PackedTensor):
            tensor.data = materialize(tensor)


def stored_values(tensor: Tensor) -> Tensor:
    """Returns the tensor that really takes memory: the file's values if it is packed, and else the tensor itself."""
    return tensor.parts[0] if isinstance(tensor, PackedTensor) else tensor
