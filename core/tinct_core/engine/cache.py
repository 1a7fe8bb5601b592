"""Latents and text embeddings on disk, keyed by all that decides their values and shared between runs."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tinct_core.data.buckets import Crop, apply_crop
from tinct_core.data.pictures import decode
from tinct_core.data.scan import Picture
from tinct_core.engine.families.base import Conditioning
from tinct_core.engine.hardware import Device, release_memory
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.progress import Reporter
from tinct_core.errors import Failure
from tinct_core.files import atomic_file
from tinct_core.runs import Run

log = logging.getLogger(__name__)

# Raise it whenever decoding, cropping or encoding gives other values for the same key.
VERSION = 1


def entry(folder: Path, suffix: str, *key: object) -> Path:
    return folder / (hashlib.sha256(repr((VERSION, *key)).encode()).hexdigest() + suffix)


def _store(path: Path, tensors: dict[str, Tensor], source: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise Failure(f"Encoding {source} gave NaN or infinity. The base or its VAE is damaged, or needs fp32.")
    with atomic_file(path) as partial:
        save_file({name: tensor[0].cpu().contiguous() for name, tensor in tensors.items()}, partial)


class LatentCache:
    def __init__(self, root: Path, model: ModelFiles, device: Device) -> None:
        self._folder, self._model, self._device = root / "latents", model, device
        self._encoder = (model.base.family, model.fingerprint(["vae"]))

    def _path(self, picture: Picture, crop: Crop) -> Path:
        return entry(self._folder, ".safetensors", self._encoder, picture.sha256, crop)

    def get(self, picture: Picture, crop: Crop) -> tuple[Tensor, Tensor]:
        """The mean and the deviation of the picture's latents."""
        stored = load_file(self._path(picture, crop))
        return stored["mean"], stored["deviation"]

    @torch.no_grad()
    def fill(self, run: Run, pictures: Iterable[Picture], reporter: Reporter) -> None:
        views = [(each, each.crop(flipped=flipped)) for each in pictures for flipped in {False, each.flip}]
        missing = {path: view for view in views if not (path := self._path(*view)).exists()}
        if not missing:
            return
        family = self._model.load({"vae": torch.float32}, self._device.place)
        for path, (picture, crop) in reporter.each("encoding pictures", missing.items()):
            pixels = torch.from_numpy(np.array(apply_crop(decode(run.picture_file(picture)), crop)))
            mean, deviation = family.encode_images(pixels.permute(2, 0, 1)[None].to(self._device.place) / 127.5 - 1)
            _store(path, {"mean": mean, "deviation": deviation}, picture.file)
        del family
        release_memory()


class TextCache:
    def __init__(self, root: Path, model: ModelFiles, device: Device) -> None:
        self._folder, self._model, self._device = root / "text", model, device

    @cached_property
    def key(self) -> tuple[object, ...]:
        """All that decides an embedding, other than its caption."""
        model, family = self._model, self._model.base.entry
        weights = model.fingerprint([*family.text_encoders, *family.tokenizers])
        return family.name, weights, model.options.clip_skip, self._device.precision

    def _path(self, caption: str) -> Path:
        return entry(self._folder, ".safetensors", self.key, caption)

    def get(self, captions: Sequence[str]) -> Conditioning:
        stored = [load_file(self._path(caption)) for caption in captions]
        return {name: torch.stack([each[name] for each in stored]) for name in stored[0]}

    @torch.no_grad()
    def fill(self, captions: Iterable[str], reporter: Reporter) -> None:
        missing = {path: caption for caption in captions if not (path := self._path(caption)).exists()}
        if not missing:
            return
        encoders = dict.fromkeys(self._model.base.entry.text_encoders, self._device.dtype)
        family = self._model.load(encoders, self._device.place)
        for path, caption in reporter.each("encoding captions", missing.items()):
            _store(path, family.encode_text([caption]), repr(caption))
        del family
        release_memory()
