"""Latents and text embeddings on disk, keyed by all that decides their values and shared between runs."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tinct_core.data.buckets import Crop, apply_crop
from tinct_core.data.pictures import decode
from tinct_core.data.scan import Picture
from tinct_core.engine.context import Context
from tinct_core.engine.families.base import Conditioning
from tinct_core.engine.hardware import release_memory
from tinct_core.errors import Failure
from tinct_core.files import atomic_file

Item = TypeVar("Item")

# Raise it whenever decoding, cropping or encoding gives other values for the same key.
VERSION = 1


def entry(folder: Path, suffix: str, *key: object) -> Path:
    return folder / (hashlib.sha256(repr((VERSION, *key)).encode()).hexdigest() + suffix)


def _store(path: Path, tensors: dict[str, Tensor], source: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise Failure(f"Encoding {source} gave NaN or infinity. The base or its VAE is damaged, or needs fp32.")
    with atomic_file(path) as partial:
        save_file({name: tensor[0].cpu().contiguous() for name, tensor in tensors.items()}, partial)


def _own_missing(context: Context, entries: Mapping[Path, Item]) -> list[tuple[Path, Item]]:
    """Shared out before looking at the disk, which the other ranks are changing."""
    return [(path, item) for path, item in context.peers.own_share(list(entries.items())) if not path.exists()]


class LatentCache:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._encoder = (context.model.base.family, context.model.fingerprint(["vae"]))

    def _path(self, picture: Picture, crop: Crop) -> Path:
        return entry(self._context.cache / "latents", ".safetensors", self._encoder, picture.sha256, crop)

    def get(self, picture: Picture, crop: Crop) -> tuple[Tensor, Tensor]:
        """The mean and the deviation of the picture's latents."""
        stored = load_file(self._path(picture, crop))
        return stored["mean"], stored["deviation"]

    @torch.no_grad()
    def fill(self, pictures: Iterable[Picture]) -> None:
        context, place = self._context, self._context.device.place
        views = [(each, each.crop(flipped=flipped)) for each in pictures for flipped in (False, each.flip)]
        if missing := _own_missing(context, {self._path(*view): view for view in views}):
            family = context.model.load({"vae": torch.float32}, place)
            for path, (picture, crop) in context.reporter.each("encoding pictures", missing):
                pixels = torch.from_numpy(np.array(apply_crop(decode(context.run.picture_file(picture)), crop)))
                mean, deviation = family.encode_images(pixels.permute(2, 0, 1)[None].to(place) / 127.5 - 1)
                _store(path, {"mean": mean, "deviation": deviation}, picture.file)
            del family
            release_memory()
        context.peers.barrier()


class TextCache:
    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def key(self) -> tuple[object, ...]:
        """All that decides an embedding, other than its caption."""
        model, family = self._context.model, self._context.model.base.entry
        weights = model.fingerprint([*family.text_encoders, *family.tokenizers])
        return family.name, weights, model.options.clip_skip, self._context.device.precision

    def _path(self, caption: str) -> Path:
        return entry(self._context.cache / "text", ".safetensors", self.key, caption)

    def get(self, captions: Sequence[str]) -> Conditioning:
        stored = [load_file(self._path(caption)) for caption in captions]
        return {name: torch.stack([each[name] for each in stored]) for name in stored[0]}

    @torch.no_grad()
    def fill(self, captions: Iterable[str]) -> None:
        context, model, device = self._context, self._context.model, self._context.device
        if missing := _own_missing(context, {self._path(caption): caption for caption in captions}):
            family = model.load(dict.fromkeys(model.base.entry.text_encoders, device.dtype), device.place)
            for path, caption in context.reporter.each("encoding captions", missing):
                _store(path, family.encode_text([caption]), repr(caption))
            del family
            release_memory()
        context.peers.barrier()
