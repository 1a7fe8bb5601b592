"""Sorting a folder's files into pictures, their captions, and the rest with a reason for each."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tinct_core.data import pictures
from tinct_core.errors import Refusal
from tinct_core.files import read_text
from tinct_core.job import MAX_CAPTION_LENGTH

RUN_MARK = ".tinct.lock"
MAX_FILES = 200_000
CAPTION_SUFFIXES = (".txt", ".caption")
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


class BadCaption(Exception):
    """Says why, in words that follow the file's name."""


@dataclass(frozen=True)
class Listing:
    root: Path
    pictures: dict[Path, Path | None]
    """Each picture, with its caption file if it has one."""
    skipped: dict[Path, str]

    def name(self, path: Path) -> str:
        """The path within the folder, as text that is safe in JSON whatever bytes the name holds."""
        return os.fsencode(path.relative_to(self.root).as_posix()).decode(errors="backslashreplace")

    @property
    def used_files(self) -> list[Path]:
        return sorted({*self.pictures, *filter(None, self.pictures.values())})


def list_folder(field: str, root: Path) -> Listing:
    found, skipped = [], {}
    try:
        for count, (path, reason) in enumerate(_walk(root), 1):
            if count > MAX_FILES:
                raise Refusal.of(field, f"holds more than {MAX_FILES:,} files; give the pictures' own folder")
            if reason:
                skipped[path] = reason
            else:
                found.append(path)
    except OSError as error:
        raise Refusal.of(field, f"{error.filename} cannot be read: {error.strerror}") from None

    texts = {_fold(path): path for path in found if path.suffix.lower() in CAPTION_SUFFIXES}
    exact = set(found)
    captioned = {}
    for path in found:
        if path.suffix.lower() in pictures.SUFFIXES:
            names = [name + suffix for suffix in CAPTION_SUFFIXES for name in (path.name, path.stem)]
            candidates = (path.with_name(name) for name in names)
            matches = (candidate if candidate in exact else texts.get(_fold(candidate)) for candidate in candidates)
            captioned[path] = next(filter(None, matches), None)
    for path in set(found) - set(captioned) - set(captioned.values()):
        is_text = path.suffix.lower() in CAPTION_SUFFIXES
        skipped[path] = "not the caption of any picture" if is_text else "not a picture, .txt or .caption file"
    return Listing(root, captioned, dict(sorted(skipped.items())))


def _fold(path: Path) -> str:
    """Windows and macOS pair IMG.JPG with img.txt, and one accent with its other spelling."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _walk(folder: Path) -> Iterator[tuple[Path, str | None]]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name.lower() in CLUTTER:
            yield path, "hidden, or made by the system"
        elif (path / RUN_MARK).exists():
            yield path, "a Tinct run, whose previews are not training data"
        elif path.is_dir():
            yield from [(path, "a link to a folder")] if path.is_symlink() else _walk(path)
        elif path.is_file() or not path.exists():  # A broken link is refused later, by name.
            yield path, None
        else:
            yield path, "not a regular file"


def read_caption(path: Path | None) -> str | None:
    """The caption on one line, or None where there is no file or it is blank."""
    if path is None:
        return None
    too_long = BadCaption(f"is longer than {MAX_CAPTION_LENGTH:,} characters; shorten it")
    try:
        if path.stat().st_size > 4 * MAX_CAPTION_LENGTH + 4:
            raise too_long
        caption = " ".join(read_text(path).split())
    except OSError as error:
        raise BadCaption(f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise BadCaption("is not text; save it as UTF-8") from None
    if len(caption) > MAX_CAPTION_LENGTH:
        raise too_long
    return caption or None
