"""Reads the tensors of a user's model file, and writes the .safetensors files that users download.

safetensors does the reading, and this adds scaled fp8 and GGUF. Its writer is not used: that needs all tensors in RAM
at once, writes the metadata in a random order, and makes files that only their owner can read.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tinct_core.engine.model.packed import PackedTensor, from_blocks, from_rows, materialize
from tinct_core.models.gguf_header import GgufHeader
from tinct_core.models.header import read_gguf_header, read_tensor_infos, stored_weights
from tinct_core.models.quantized_formats import FP8, StoredTensor, unreadable
from tinct_core.system.errors import Failure

GGUF_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
WRITTEN_DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.bool: "BOOL",
}
"""In the order in which safetensors stores them. Exports are compared byte for byte, also with older releases'."""

Pieces = Tensor | Sequence[Tensor]
"""A tensor, or the tensors that make it up along its first axis."""


def mapped_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Maps a component's weights from a .safetensors or GGUF file, under the names that `stored_weights` gives them.

    Nothing is read or copied. A quantized matrix is a `PackedTensor`, which can be sliced, reshaped and cast as usual.
    """
    gguf = read_gguf_header(path)
    stored = stored_weights(prefix, gguf.tensors if gguf else read_tensor_infos(path)[0])
    if cause := unreadable(stored):
        raise Failure(f"{path.name} {cause}.")
    tensors = _from_gguf(path, gguf, prefix, stored) if gguf else _from_safetensors(path, prefix, stored)
    return {name: materialize(tensor) if tensor.ndim < 2 else tensor for name, tensor in tensors.items()}


def _from_safetensors(path: Path, prefix: str, stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    tensors = {}
    with safe_open(path, "pt") as file:
        for name, (shape, dtype, scale, _) in stored.items():
            tensors[name] = values = file.get_tensor(prefix + name)
            if shape and values.numel() and (scale or dtype in FP8):
                tensors[name] = from_rows(values, file.get_tensor(scale) if scale else None)
    return tensors


def _from_gguf(path: Path, gguf: GgufHeader, prefix: str, stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    whole = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    tensors: dict[str, Tensor] = {}
    for name, (shape, dtype, *_) in stored.items():
        content = whole[gguf.spans[prefix + name]]
        if dtype not in GGUF_FLOATS:
            tensors[name] = from_blocks(content, dtype, shape)
        else:
            values = content.view(GGUF_FLOATS[dtype]).view(shape)
            # An fp16 file has its norms in fp32, so it is loaded in fp32, which must not copy its matrices.
            tensors[name] = from_rows(values, None) if dtype == "F16" and len(shape) > 1 and values.numel() else values
    return tensors


def lazily_cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Does what `to(dtype)` does to a float tensor on the host, except that a matrix is only converted when used."""
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    if tensor.ndim < 2 or not tensor.numel() or isinstance(tensor, PackedTensor):
        return tensor.to(dtype)
    return from_rows(tensor.contiguous(), None).to(dtype)  # A packed tensor only notes a cast.


def save_reproducibly(
    tensors: Mapping[str, Pieces], path: Path, metadata: Mapping[str, str], heartbeat: Callable[[], None] = lambda: None
) -> None:
    """Writes a .safetensors file, with the same bytes for the same weights and metadata.

    A packed or lazily cast tensor is in RAM only while it is written. `heartbeat` is called after each tensor.
    """
    pieces = {key: [value] if isinstance(value, Tensor) else value for key, value in tensors.items()}
    order = sorted(pieces, key=lambda key: (list(WRITTEN_DTYPES).index(pieces[key][0].dtype), key))
    header: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
    end = 0
    for key in order:
        first = pieces[key][0]
        shape = [sum(map(len, pieces[key])), *first.shape[1:]] if first.ndim else []
        start, end = end, end + sum(piece.numel() for piece in pieces[key]) * first.dtype.itemsize
        header[key] = {"dtype": WRITTEN_DTYPES[first.dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            for piece in filter(Tensor.numel, pieces[key]):
                values = materialize(piece.detach(), dtype=pieces[key][0].dtype)
                file.write(values.contiguous().view(-1).view(torch.uint8).numpy().data)
            heartbeat()
