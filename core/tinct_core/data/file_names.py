"""Compares the names of files and folders as people mean them."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

FILLER_WORDS = frozenset(
    {"image", "images", "img", "imgs", "picture", "pictures", "pics", "photo", "photos"}
    | {"data", "dataset", "set", "split", "dir", "directory", "folder", "path"}
)
"""Words that say nothing about what a folder holds: `train_images` means the same as `train`."""


def words(name: str) -> frozenset[str]:
    """Returns a name's meaningful words in lower case, so that `Val2017_images` and `ValImages` both give `val`."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return frozenset(re.findall(r"[^\W\d_]+", spaced.casefold())) - FILLER_WORDS


def fold_path(path: Path | str) -> str:
    """Returns a path with its case and Unicode form normalized, since Windows and macOS pair IMG.JPG with img.txt."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def within(path: Path, folder: Path) -> str:
    """Returns the path from the folder on, or all of it if it lies elsewhere. It is far quicker than `relative_to`."""
    return "." if path == folder else str(path).removeprefix(f"{str(folder).rstrip('/')}/")


def without_suffix(path: Path) -> str:
    """Returns the path without its suffix, as text. A new Path for each of many files would take ten times as long."""
    return str(path).removesuffix(path.suffix)


def files_by_folder(files: Iterable[Path], top: Path) -> dict[Path, list[Path]]:
    """Returns each folder below `top`, with the files that lie in it at any depth."""
    direct: dict[str, list[Path]] = {}
    for file in files:
        direct.setdefault(str(file).rpartition("/")[0], []).append(file)
    by_folder: dict[Path, list[Path]] = {}
    for siblings in direct.values():
        for folder in siblings[0].relative_to(top).parents[:-1]:
            by_folder.setdefault(top / folder, []).extend(siblings)
    return by_folder
