"""Makes the thumbnails of a data set's pictures, and keeps them in its cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from tinct_core.data.pictures import BadPicture, decode_small
from tinct_core.system.errors import NotFound
from tinct_core.system.files import atomic_file
from tinct_core.uploads.datasets.index import PictureEntry

SIDE = 320


def thumbnail_file(dataset: Path, entry: PictureEntry) -> Path:
    return dataset / "cache" / "thumbnails" / f"{entry.fingerprint}.jpg"


def thumbnail(dataset: Path, entry: PictureEntry, lock: Callable[[], AbstractContextManager[object]]) -> Path:
    """Returns the path of a picture's thumbnail, which it makes if there is none. It takes `lock` only to write."""
    if not (path := thumbnail_file(dataset, entry)).exists():
        try:
            small = decode_small(entry.path, SIDE)
        except BadPicture as error:
            raise NotFound(f"{entry.file} {error}") from None
        with lock(), atomic_file(path) as unfinished:
            small.save(unfinished, "JPEG", quality=85)
    return path
