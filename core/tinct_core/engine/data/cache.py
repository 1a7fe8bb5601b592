"""Caches latents and text embeddings on disk, where all runs share them.

An entry's file is named after a hash of every input that decides its value. Each cache lists those inputs in its
`_path` and nowhere else, so a new input, such as a control picture that a text encoder sees, is added there.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from tinct_core.data.buckets import Crop, apply_crop
from tinct_core.data.picture_info import DECODER_THREADS
from tinct_core.data.records import Picture
from tinct_core.engine.data.examples import View
from tinct_core.engine.model.family import Conditioning, Family, collate_text, split_text
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.runtime.allocator import free_memory
from tinct_core.engine.runtime.device import release_memory
from tinct_core.engine.runtime.heap import reusing_large_blocks
from tinct_core.engine.runtime.out_of_memory import is_out_of_memory
from tinct_core.system.caches import mark_used
from tinct_core.system.errors import Failure
from tinct_core.system.files import atomic_file

Item = TypeVar("Item")
Result = TypeVar("Result")

VERSION = 2
"""Part of every key. Raise it whenever decoding, cropping or encoding gives other values for the same inputs."""
CAPTIONS_AT_ONCE = {"cuda": 8, "cpu": 1}
"""A batch changes an embedding's last digits, so the CPU, whose runs are bit-exact, takes one at a time."""
PIXELS_AT_ONCE = {"cuda": 4 * 1024**2, "cpu": 0}
"""The same for pictures. On an H100, four at once take a quarter to a third less time each."""
BYTES_TO_ENCODE_A_PIXEL = 4096
"""The VRAM that a batch is given for each pixel. Stable Diffusion's VAE takes about 3,200 bytes."""


def cache_path(folder: Path, suffix: str, *inputs: object) -> Path:
    """Returns the file of the entry that these inputs decide. Their `repr` is hashed, so it must never change."""
    return folder / (hashlib.sha256(repr((VERSION, *inputs)).encode()).hexdigest() + suffix)


def missing_entries(context: RankContext, entries: Mapping[Path, Item]) -> dict[Path, Item]:
    """Marks all entries as used, and returns those that this rank must make.

    The entries are divided among the ranks before looking at the disk, which the other ranks are changing.
    """
    mark_used(context.cache, entries)
    return {path: entries[path] for path in context.peers.local_shard(list(entries)) if not path.exists()}


def _store(path: Path, tensors: dict[str, Tensor], source: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        cause = "The base or its VAE is damaged, or needs fp32."
        raise Failure(f"Encoding {source} gave NaN or infinity. {cause}", "hardware")
    with atomic_file(path) as partial:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial)


class Encoded(NamedTuple):
    """The VAE's posterior for one view, in normalized latents. The fields' names are stored in the cache's files."""

    mean: Tensor
    """`[C, ...]`."""
    deviation: Tensor
    """The std, `[C, ...]`."""
    mask: Tensor
    """How much each position counts in the loss, from 0 to 1, `[1, ...]`."""


class LatentCache:
    """Holds each view's latents and loss mask. The VAE always runs in fp32, so the precision is not in the key."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self._encoder_key = (context.model.base.family, context.model.fingerprint(["vae"]))

    def _path(self, picture: Picture, crop: Crop) -> Path:
        inputs = (self._encoder_key, picture.sha256, crop, picture.background, picture.mask)
        return cache_path(self._context.cache / "latents", ".safetensors", *inputs)

    def get(self, picture: Picture, crop: Crop) -> Encoded:
        return Encoded(**load_file(self._path(picture, crop)))

    @torch.no_grad()
    def fill(self, views: Iterable[View]) -> None:
        """Encodes the views that are not cached yet. All ranks must call it, and they share the work."""
        context, device = self._context, self._context.device.torch_device
        # The views are sorted so that a picture is decoded once for all its crops.
        entries = {self._path(*view): view for view in sorted(views, key=lambda view: view[0].sha256)}
        if missing := missing_entries(context, entries):
            family = context.model.load({"vae": torch.float32}, device)
            encoded = _encode_pictures(family, _decoded_ahead(missing, context.run.pictures), device)
            for _, (path, view) in zip(context.reporter.track("encoding pictures", missing), encoded, strict=True):
                _store(path, view._asdict(), missing[path][0].file)
            del family
            release_memory()
        context.peers.barrier()


class _Decoded(NamedTuple):
    """A view's entry in the cache, and its pixels and mask as bytes, `[1, 3, H, W]` and `[1, 1, H, W]`."""

    path: Path
    pixels: Tensor
    mask: Tensor | None


def _encode_pictures(family: Family, views: Iterable[_Decoded], device: torch.device) -> Iterator[tuple[Path, Encoded]]:
    """Yields each view's entry and its value, in the order in which the batches fill."""

    def encode(batch: Sequence[_Decoded]) -> list[tuple[Path, Encoded]]:
        # The layers keep the pixels' layout. Channels-last is slower on a GPU. On a CPU, its GroupNorm is inexact for
        # a large plain background, and depends on the number of threads.
        stacked = torch.cat([view.pixels for view in batch]).to(device).contiguous()
        means, stds = family.encode_images(stacked / 127.5 - 1)
        size = means.shape[2], means.shape[3]
        masks = [
            torch.ones(1, *size) if mask is None else adaptive_avg_pool2d(mask[0] / 255, size) for *_, mask in batch
        ]
        rows = zip(batch, means.cpu(), stds.cpu(), masks, strict=True)
        return [(view.path, Encoded(*tensors)) for view, *tensors in rows]

    pixels = PIXELS_AT_ONCE[device.type]
    if device.type == "cuda":
        pixels = min(pixels, free_memory(device) // BYTES_TO_ENCODE_A_PIXEL)
    for batch in _by_size(views, pixels):
        with reusing_large_blocks() if device.type == "cpu" else nullcontext():
            encoded = list(_in_batches(encode, batch, len(batch)))
        yield from encoded


def _by_size(views: Iterable[_Decoded], pixels: int) -> Iterator[list[_Decoded]]:
    """Groups views of one size into batches of at most so many pixels, or of one view. None is ever padded."""
    filling: dict[torch.Size, list[_Decoded]] = {}
    for view in views:
        size = view.pixels.shape[2:]
        filling.setdefault(size, []).append(view)
        if (len(filling[size]) + 1) * size.numel() > pixels:
            yield filling.pop(size)
    yield from filling.values()


def _decoded_ahead(views: Mapping[Path, View], folder: Path) -> Iterator[_Decoded]:
    """Yields the views' pixels and masks, in order. Threads decode a few pictures ahead of the VAE, and no more."""

    def decode(picture: Picture, paths: list[Path]) -> list[_Decoded]:
        image, mask = picture.decoded(folder.joinpath)
        crops = ((path, views[path][1]) for path in paths)
        return [_Decoded(path, _cropped(image, crop), _cropped(mask, crop) if mask else None) for path, crop in crops]

    with ThreadPoolExecutor(DECODER_THREADS) as pool:
        pending: deque[Future[list[_Decoded]]] = deque()
        for picture, paths in groupby(views, lambda path: views[path][0]):
            pending.append(pool.submit(decode, picture, list(paths)))
            if len(pending) > DECODER_THREADS:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _cropped(image: Image.Image, crop: Crop) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(apply_crop(image, crop)))).permute(2, 0, 1)[None]


class TextCache:
    """Holds the outputs of the given text encoders for each caption. With no encoders, each entry is empty."""

    def __init__(self, context: RankContext, encoders: Sequence[str]) -> None:
        self._context, self._encoders, self._dtype = context, encoders, context.device.dtype
        if self._dtype == torch.float16 and context.model.base.entry.frozen_encoders:
            self._dtype = torch.float32  # T5 and the language models overflow in fp16.

    @cached_property
    def encoder_key(self) -> tuple[object, ...]:
        """The part of the key that all entries share: the encoders' weights and settings."""
        model, entry = self._context.model, self._context.model.base.entry
        weights = model.fingerprint([*self._encoders, *entry.tokenizers])
        return entry.name, weights, model.options.clip_skip, model.options.caption_tokens, self._dtype

    def _path(self, caption: str) -> Path:
        return cache_path(self._context.cache / "text", ".safetensors", self.encoder_key, caption)

    def get(self, captions: Sequence[str]) -> Conditioning:
        """Returns the captions' embeddings as one padded batch."""
        return collate_text([load_file(self._path(caption)) for caption in captions]) if self._encoders else {}

    @torch.no_grad()
    def fill(self, captions: Iterable[str]) -> None:
        """Encodes the captions that are not cached yet. All ranks must call it, and they share the work."""
        context, device = self._context, self._context.device.torch_device
        entries = {self._path(caption): caption for caption in captions if self._encoders}
        if entries and (missing := missing_entries(context, entries)):
            family = context.model.load_for_inference(self._encoders, device, self._dtype)
            encoded = _encode_captions(family, list(missing.values()), CAPTIONS_AT_ONCE[device.type])
            for path, text in zip(context.reporter.track("encoding captions", missing), encoded, strict=True):
                _store(path, text, repr(missing[path]))
            del family
            release_memory()
        context.peers.barrier()


def _encode_captions(family: Family, captions: Sequence[str], batch_size: int) -> Iterator[Conditioning]:
    return _in_batches(lambda batch: split_text(family.encode_text(batch)), captions, batch_size)


def _in_batches(
    encode: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item], batch_size: int
) -> Iterator[Result]:
    """Yields what `encode` makes of each item, and halves the batch size after each OOM."""
    done = 0
    while done < len(items):
        try:
            encoded = encode(items[done : done + batch_size])
        except Exception as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
            batch_size //= 2
        else:
            done += len(encoded)
            yield from encoded
