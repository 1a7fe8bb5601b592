"""Sorts a folder's files into pictures, their captions and masks, and the rest, each of which gets a reason."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from tinct_core.data import kohya
from tinct_core.data.file_names import fold_path, within, without_suffix
from tinct_core.data.masks import find_masks
from tinct_core.data.pictures import SUFFIXES
from tinct_core.data.splits import of_other_splits
from tinct_core.system.errors import Refusal

RUN_MARK = ".tinct.lock"
"""The lock file of a run folder. A folder that holds one is never training data."""
MAX_FILES = 200_000
CAPTION_SUFFIXES = (".txt", ".caption")
TABLES = ("metadata.jsonl", "metadata.csv")
AI_TOOLKIT_CONTROLS = "_controls"
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
HIDDEN = "hidden, or made by the system"
ORPHAN = "not the caption of any picture"
ORPHAN_MASK = "not the mask of any picture"
SWITCHED_OFF = "in a folder whose name gives 0 repeats; to use it, set repeats"
UNUSED = dict.fromkeys(CAPTION_SUFFIXES, ORPHAN) | {".npz": "a cache of kohya's"}


@dataclass
class Listing:
    """The files of a data folder, sorted by their names alone. Their content is checked later, by the scan."""

    root: Path
    pictures: dict[Path, Path | None] = field(default_factory=dict)
    """The pictures, each with its caption file if it has one."""
    masks: dict[Path, Path] = field(default_factory=dict)
    """The mask file of each picture that has one."""
    tables: list[Path] = field(default_factory=list)
    """The metadata.jsonl and metadata.csv files."""
    skipped: dict[Path, str] = field(default_factory=dict)
    """The other files, each with the reason why it is not used."""

    def name(self, path: Path) -> str:
        """Returns the path within the folder, as text that is safe in JSON whatever bytes the name holds."""
        return os.fsencode(within(path, self.root)).decode(errors="backslashreplace")

    @property
    def used_files(self) -> list[Path]:
        used = {*self.pictures, *filter(None, self.pictures.values()), *self.masks.values(), *self.tables}
        return sorted(used, key=attrgetter("parts"))

    def leave_out(self, pictures: Iterable[Path], reason: str) -> None:
        """Moves these pictures to `skipped`, with their captions and masks."""
        for picture in list(pictures):
            files = (picture, self.pictures.pop(picture), self.masks.pop(picture, None))
            self.skipped.update(dict.fromkeys(filter(None, files), reason))

    def leave_out_switched_off(self) -> None:
        """Leaves out the pictures of kohya folders such as `0_old`, as `repeats = "auto"` does."""
        one_per_folder = {path.parent: path for path in self.pictures}
        off = {folder for folder, path in one_per_folder.items() if not kohya.repeats_of(path, self.root)}
        self.leave_out((path for path in self.pictures if path.parent in off), SWITCHED_OFF)

    def take_masks_from(self, folder: "Listing") -> None:
        """Replaces the masks with those of another folder.

        They are paired by their paths within the two folders, or else by their names alone, as kohya does.
        """
        self.skipped |= dict.fromkeys(self.masks.values(), "a mask, but mask_path names other ones")
        files = [*folder.pictures, *folder.masks.values()]
        self.pictures = {path: caption for path, caption in self.pictures.items() if path not in folder.pictures}
        by_stem = {fold_path(path.with_suffix("")): path for path in files}
        self.masks = {}
        stem_counts = Counter(fold_path(Path(picture.stem)) for picture in self.pictures)
        for picture in self.pictures:
            stem = picture.relative_to(self.root).with_suffix("")
            names = [stem, Path(stem.name)] if stem_counts[fold_path(Path(stem.name))] == 1 else [stem]
            candidates = (by_stem.get(fold_path(folder.root / name)) for name in names)
            if mask := next(filter(None, candidates), None):
                self.masks[picture] = mask
                self.skipped.pop(mask, None)


def list_folder(field: str, root: Path, *, class_pictures: bool = False, caption_suffix: str | None = None) -> Listing:
    """Lists a data folder. `field` is the job's field that a refusal names.

    Of a kohya project, this takes the regularisation pictures if `class_pictures` is set, and otherwise the others.
    """
    listing, files = Listing(root), []
    try:
        for count, (path, reason) in enumerate(_walk(root), 1):
            if count > MAX_FILES:
                raise Refusal.of(field, f"holds more than {MAX_FILES:,} files; give the pictures' own folder")
            if reason:
                listing.skipped[path] = reason
            else:
                files.append(path)
    except OSError as error:
        raise Refusal.of(field, f"{error.filename} cannot be read: {error.strerror}") from None

    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    listing.masks, masks = find_masks(images, root)
    suffixes = [caption_suffix.lower()] if caption_suffix else CAPTION_SUFFIXES
    listing.pictures = caption_files([path for path in images if path not in masks], files, suffixes)
    listing.tables = [path for path in files if path.name.lower() in TABLES]
    for path in set(files).difference(listing.used_files):
        reason = UNUSED.get(path.suffix.lower(), "not a picture, a caption, metadata.jsonl or metadata.csv")
        listing.skipped[path] = ORPHAN_MASK if path in masks else reason

    other_splits = of_other_splits(listing.pictures, root)
    listing.leave_out(other_splits, "of another split than train; to use it, give its folder as a source too")
    regularisation = kohya.regularisation_pictures(listing.pictures, root)
    if not class_pictures:
        listing.leave_out(regularisation, "for regularisation; to use it, give this folder as prior.path too")
    elif regularisation:
        listing.leave_out(listing.pictures.keys() - regularisation, "not in the regularisation folder")
    return listing


class FileIndex:
    """Finds a file by its exact path, or else ignoring case and Unicode form, as Windows and macOS would."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._exact = {str(path): path for path in files}
        self._folded = {fold_path(text): self._exact[text] for text in sorted(self._exact)}

    def first(self, candidates: Iterable[Path | str]) -> Path | None:
        """Returns the first of these paths that is among the files."""
        matches = (self._exact.get(str(path)) or self._folded.get(fold_path(path)) for path in candidates)
        return next(filter(None, matches), None)


def caption_files(pictures: list[Path], files: list[Path], suffixes: Sequence[str]) -> dict[Path, Path | None]:
    """Returns each picture's caption file. `a.jpg.txt` takes precedence over `a.txt`."""
    texts = FileIndex(path for path in files if path.suffix.lower() in suffixes)
    return {
        path: texts.first(name + end for end in suffixes for name in (str(path), without_suffix(path)))
        for path in pictures
    }


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


def _walk(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Yields each file below a folder, with the reason to skip it if there is one. A skipped folder is not entered."""
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        path = folder / entry.name
        if is_hidden(entry.name):
            yield path, HIDDEN
        elif entry.is_file(follow_symlinks=False) or path.is_file() or not path.exists():
            yield path, None  # A broken link is refused later, by name.
        elif not path.is_dir():
            yield path, "not a regular file"
        elif path.name == AI_TOOLKIT_CONTROLS:
            yield path, "depth maps, masks and the like that ai-toolkit made"
        elif (path / RUN_MARK).exists() or kohya.holds_samples(path):
            yield path, "a training run, whose previews are not training data"
        else:
            yield from [(path, "a link to a folder")] if path.is_symlink() else _walk(path)
