"""Finds names for uploaded files in a folder that may have those names already, so that no file is lost."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from operator import attrgetter
from pathlib import Path

from tinct_core.data.archive import MAX_NAME_BYTES
from tinct_core.data.file_names import fold_path, without_suffix
from tinct_core.data.listing import is_hidden
from tinct_core.data.masks import MASK_LABEL, find_masks
from tinct_core.data.pictures import SUFFIXES
from tinct_core.system.errors import Problem, Refusal, refuse_if_any
from tinct_core.system.wording import counted

NAMES_SHOWN = 5
ENDING = re.compile(r"(-masklabel|\.mask)?(\.[^.]*)?$", re.IGNORECASE)
"""Matches the end of a file's name, which says what kind of file it is."""


def visible_files(folder: Path) -> list[Path]:
    """Returns the files below a folder, without .DS_Store and the like, which every dropped folder brings."""
    files = []
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        if not is_hidden(entry.name):
            path = folder / entry.name
            files += visible_files(path) if entry.is_dir(follow_symlinks=False) else [path] * entry.is_file()
    return files


def some_of(names: Sequence[str]) -> str:
    """Lists the first names, and counts the rest."""
    rest = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


class Merge:
    """Plans how the files in `received` join those in `folder`. It changes neither.

    A picture whose name another picture has gets a number, as in `a (2).jpg`, and so do its caption and mask.
    `known_masks` are the masks in `folder`, since a mask that comes without its picture looks like a picture.
    """

    def __init__(self, received: Path, folder: Path, known_masks: Collection[Path] = ()) -> None:
        self.received, self.folder = received, folder
        self.files = visible_files(received)
        self.notes: list[str] = []
        refuse_if_any(map(self._in_the_way, filter(self._is_blocked, self.files)))
        self._taken = {_stem(path) for path in (*visible_files(folder), *map(self.own_place, self.files))}
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        images: list[Path] = []
        for path in self.files:
            (images if path.suffix.lower() in SUFFIXES else self._by_stem[_stem(path)]).append(path)
        self._masks, masks = find_masks(images, received)
        pictures = [path for path in images if path not in masks and self.own_place(path) not in known_masks]
        self.pictures = {path: self._place_for(path) for path in pictures}
        """Where each picture goes."""
        self.renamed = {path for path, target in self.pictures.items() if target != self.own_place(path)}
        self.sources = self._sources()
        """The file that is meant for each place. The place may be taken."""

    def own_place(self, path: Path) -> Path:
        return self.folder / path.relative_to(self.received)

    def resolve(self, replace: Collection[Path] = (), set_aside: Collection[Path] = ()) -> dict[Path, Path]:
        """Returns the file to put at each place, and writes the notes.

        A file whose place is taken gets a number, unless it is among `replace`. Those in `set_aside` always get one.
        """
        places, renamed, repeated = {}, [], []
        for target, source in self.sources.items():
            if source in set_aside or (source not in replace and _differs(target, source)):
                target = self._numbered(target, source)
            if not target.exists() or _differs(target, source):
                places[target] = source
            if target not in places and source in self.pictures:
                repeated.append(self._name(target))
            elif target in places and target != self.own_place(source):
                renamed.append(f"{self._name(self.own_place(source))} is now {self._name(target)}")
        if renamed:
            self.notes.append(f"Renamed {counted(len(renamed), 'file')} to keep both: {some_of(renamed)}.")
        if repeated:
            self.notes.append(f"Skipped {counted(len(repeated), 'picture')} already there: {some_of(repeated)}.")
        return places

    def _sources(self) -> dict[Path, Path]:
        moved: dict[Path, Path] = {}
        staying: set[Path] = set()
        for picture, target in self.pictures.items():
            companions = dict(self._companions(picture, target))
            if picture in self.renamed:
                moved |= {target: picture} | companions
            else:
                staying.update(companions.values())  # Two pictures may share a caption file.
        leaving = set(moved.values()) - staying
        return moved | {self.own_place(path): path for path in self.files if path not in leaving}

    def _companions(self, picture: Path, target: Path) -> Iterator[tuple[Path, Path]]:
        """Yields the picture's captions and mask, each after the place where `target` would find it."""
        for old, new in ((picture.name, target.name), (picture.stem, target.stem)):
            for path in self._by_stem.get(fold_path(picture.with_name(old)), ()):
                yield target.with_name(new + path.suffix), path
        if mask := self._masks.get(picture):
            yield target.with_name(target.stem + MASK_LABEL + mask.suffix), mask

    def _place_for(self, picture: Path) -> Path:
        target = self.own_place(picture)
        return self._numbered(target, picture) if _differs(target, picture) else target

    def _numbered(self, target: Path, source: Path) -> Path:
        """Returns the first numbered name that no file uses with any suffix, or that holds this content already."""
        names = (target.with_name(ENDING.sub(rf" ({number})\g<0>", target.name, count=1)) for number in count(2))
        name = next(name for name in names if _stem(name) not in self._taken or _is_same(name, source))
        if len(name.name.encode()) + len(MASK_LABEL) > MAX_NAME_BYTES:
            raise Refusal.of("files", f"{self._name(target)!r} is taken, and too long to get a number; shorten it")
        self._taken.add(_stem(name))
        return name

    def _is_blocked(self, path: Path) -> bool:
        target = self.own_place(path)
        return target.is_dir() or (not target.parent.is_dir() and any(map(Path.is_file, target.parents)))

    def _in_the_way(self, path: Path) -> Problem:
        name = self._name(self.own_place(path))
        return Problem("files", f"{name!r} would make one name both a file and a folder; rename it")

    def _name(self, target: Path) -> str:
        return target.relative_to(self.folder).as_posix()


def _stem(path: Path) -> str:
    return fold_path(without_suffix(path))


def _is_same(target: Path, source: Path) -> bool:
    return target.is_file() and filecmp.cmp(target, source, shallow=False)


def _differs(target: Path, source: Path) -> bool:
    return target.exists() and not _is_same(target, source)
