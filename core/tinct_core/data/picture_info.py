"""Inspects picture files, and caches the results so that a second scan reads only the files that have changed."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, TypeAdapter

from tinct_core.data.buckets import Size
from tinct_core.data.pictures import BadPicture, probe
from tinct_core.system.caches import file_version
from tinct_core.system.files import atomic_file, sha256

CACHE_VERSION = 1
DECODER_THREADS = min(8, os.cpu_count() or 1)


class PictureInfo(BaseModel):
    """What decoding a picture file shows. Caches store it under these field names."""

    sha256: str
    size: Size
    look: str
    """A perceptual hash, which is the same for most copies of a picture, also if resized or saved anew."""
    has_alpha: bool
    is_black: bool
    """Whether it is black or transparent all over, so that as a mask it hides everything."""
    is_clear: bool
    """Whether it is transparent all over."""
    is_grey: bool


_CACHE_FORMAT = TypeAdapter(dict[str, PictureInfo])


def inspect_pictures(files: Sequence[Path], source: object, cache: Path) -> dict[Path, PictureInfo | BadPicture]:
    """Inspects these files, in threads and through the cache. `source` is the cache key of this set of files."""
    cache_file = cache / "scans" / f"{hashlib.sha256(ascii(source).encode()).hexdigest()}-{CACHE_VERSION}.json"
    cached: dict[str, PictureInfo] = {}
    with suppress(OSError, ValueError):
        cached = _CACHE_FORMAT.validate_json(cache_file.read_bytes())

    states = {path: file_version(path) for path in files}
    new = [path for path, state in states.items() if state not in cached]
    with ThreadPoolExecutor(DECODER_THREADS) as pool:
        inspected = dict(zip(new, pool.map(inspect_picture, new), strict=True))
    results = {path: inspected.get(path) or cached[state or ""] for path, state in states.items()}

    if new:
        by_state = {state: results[path] for path, state in states.items() if state}
        to_cache = {state: info for state, info in by_state.items() if isinstance(info, PictureInfo)}
        with suppress(OSError), atomic_file(cache_file) as partial:
            partial.write_bytes(_CACHE_FORMAT.dump_json(to_cache))
    return results


def inspect_picture(path: Path) -> PictureInfo | BadPicture:
    """Decodes and hashes one file. A failure is returned, not raised."""
    try:
        size, small = probe(path)
        digest = sha256(path)
    except BadPicture as error:
        return BadPicture(*error.args)  # This drops the traceback, which would hold on to the pixels.
    except OSError as error:
        return BadPicture(f"cannot be read: {error.strerror}")
    alpha = np.asarray(small.getchannel("A"))
    has_alpha = bool(alpha.min() < 255)
    on_black = Image.alpha_composite(Image.new("RGBA", small.size, "black"), small) if has_alpha else small
    on_black = on_black.convert("RGB")
    channels = np.stack([np.asarray(band) for band in on_black.split()])  # Reducing a last axis of 3 is far slower.
    return PictureInfo(
        sha256=digest,
        size=size,
        look=_perceptual_hash(on_black, size),
        has_alpha=has_alpha,
        is_black=on_black.getbbox() is None,
        is_clear=not alpha.any(),
        is_grey=bool(np.ptp(channels, axis=0).mean() < 4),
    )


def _perceptual_hash(small: Image.Image, size: Size) -> str:
    """Returns a difference hash of the brightness, joined with the picture's rough aspect ratio and colour."""
    patches = np.asarray(small.convert("F").resize((9, 8), Image.Resampling.BOX))
    brighter = np.packbits(patches[:, 1:] > patches[:, :-1] + 1).tobytes().hex()
    colour = np.asarray(small.resize((1, 1), Image.Resampling.BOX)).ravel() // 32
    return f"{brighter}:{size.width / size.height:.1f}:{colour.tobytes().hex()}"
