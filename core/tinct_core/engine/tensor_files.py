"""Writing a .safetensors file that users download."""

import json
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def save_reproducibly(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """The same weights always give the same bytes."""
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave it readable by its owner alone.
    save_file(tensors, path, metadata)
    path.chmod(mode)
    # It writes the metadata in a random order. In any order that has the same length.
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))
