"""Reads the captions of a folder's pictures: from files beside them, or from metadata.jsonl and metadata.csv."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from tinct_core.config.values import MAX_CAPTION_LENGTH
from tinct_core.data.caption_syntax import fill_placeholders, split_tags
from tinct_core.data.caption_tables import MAX_TABLE_BYTES, TOO_LONG, BadText, NoCaptions, as_caption, read_rows
from tinct_core.data.listing import FileIndex, Listing
from tinct_core.system.encoding import encoding_of
from tinct_core.system.errors import Problem

UNICODE = ("ascii", "utf")
NOT_UNICODE = "is not Unicode and was read as {}; if it reads wrongly, save it as UTF-8"
NOT_TEXT = "is not text; save it as UTF-8"
SPACED_LETTER = r"[^\W\u2e80-\U0010ffff]"
"""A character that continues a word. Chinese, Japanese and Korean are left out, since they touch a name unspaced."""
WORD = re.compile(r"[^\s,]+")
FILLER = frozenset({"a", "an", "the", "of", "in", "photo", "photograph", "picture", "image"})
"""Words that name nothing, and ask for nothing that a picture could lack."""


@dataclass
class Captions:
    """The captions of one folder, and what was noticed while they were read."""

    by_picture: dict[Path, str] = field(default_factory=dict)
    """Each picture's caption, on one line. A blank one is empty."""
    guessed: dict[Path, str] = field(default_factory=dict)
    """The files that were not Unicode, with the encoding that they were read in."""
    unused: dict[Path, str] = field(default_factory=dict)
    """The tables that give no caption, and the files that rows name but that are missing, with the reason."""
    overridden: list[Path] = field(default_factory=list)
    """The pictures whose caption file differs from their row in a table."""
    problems: list[Problem] = field(default_factory=list)

    @contextmanager
    def _opened(self, path: Path, limit: int, too_long: str) -> Iterator[TextIO]:
        """Opens a text file in the encoding that it appears to have. Any failure is raised as BadText."""
        try:
            if path.stat().st_size > limit:
                raise BadText(too_long)
            encoding = encoding_of(data := path.read_bytes())
            yield io.TextIOWrapper(io.BytesIO(data), encoding)
        except OSError as error:
            raise BadText(f"cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise BadText(NOT_TEXT) from None
        if not encoding.lower().startswith(UNICODE):
            self.guessed[path] = encoding

    def add_file(self, path: Path, picture: Path) -> None:
        """Reads one picture's caption file."""
        with self._opened(path, 4 * MAX_CAPTION_LENGTH + 4, TOO_LONG) as file:
            text = file.read()
        if "\0" in text:
            raise BadText(NOT_TEXT)
        caption = as_caption(text)
        if self.by_picture.get(picture, "") not in ("", caption):
            self.overridden.append(picture)
        self.by_picture[picture] = caption

    def add_table(self, path: Path, pictures: FileIndex, column: str | None) -> None:
        """Reads the captions of a table. `column` is the job's `caption_column`."""
        unmatched, matched = {}, False
        with self._opened(path, MAX_TABLE_BYTES, f"is larger than {MAX_TABLE_BYTES >> 20} MiB; split it") as file:
            for line, name, caption in read_rows(path, file, column):
                if not (picture := pictures.first([path.parent / name])):
                    unmatched[path.parent / name] = f"named in line {line} of {path.name}, but not among the pictures"
                elif self.by_picture.setdefault(picture, caption) != caption:
                    raise BadText(f"gives {picture.name} a second caption in line {line}; keep one")
                matched = matched or bool(picture)
        if unmatched and not matched:
            raise BadText(f"names none of the pictures; file_name must be a path from {path.name}'s own folder")
        self.unused |= unmatched


def read_captions(field: str, listing: Listing, column: str | None = None) -> Captions:
    """Reads a folder's captions. A caption file overrides a table's row. Problems are filed under `field`."""
    captions, pictures = Captions(), FileIndex([*listing.pictures, *listing.skipped] if listing.tables else ())
    needs_tables = column or not all(listing.pictures.values())
    for table in listing.tables:
        try:
            captions.add_table(table, pictures, column)
        except BadText as error:
            if needs_tables and not isinstance(error, NoCaptions):
                captions.problems.append(Problem(field, f"{listing.name(table)} {error}"))
            captions.unused[table] = str(error)
    for picture, path in listing.pictures.items():
        if path:
            try:
                captions.add_file(path, picture)
            except BadText as error:
                captions.problems.append(Problem(field, f"{listing.name(path)} {error}"))
    return captions


def mentions(text: str, words: str) -> bool:
    """Says whether the text holds these as whole words, in any case."""
    return re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE) is not None


def with_class(caption: str, trigger: str, class_words: str) -> str:
    """Returns the caption with the class in place of the trigger.

    A class that already follows the trigger is not repeated: for the trigger `sks`, `a sks dog` gives `a dog`.
    """
    tags = r"\s*,\s*".join(map(re.escape, split_tags(trigger)))
    pattern = rf"(?<!{SPACED_LETTER}){tags}(\s+{re.escape(class_words)})?(?!{SPACED_LETTER})"
    return re.sub(pattern, lambda _: class_words, caption, flags=re.IGNORECASE) if tags else caption


def class_caption(caption: str, triggers: Iterable[str], class_words: str) -> str:
    """Returns the caption with the class in place of every trigger, or the class alone if it holds none.

    Output preservation works against the learning of any trigger that is left, while a word too many that is replaced
    does no harm. So each word of a trigger counts alone too: `sks puppy` also stands for `sks`.
    """
    triggers = sorted(triggers, key=len, reverse=True)
    kept = FILLER.union(WORD.findall(class_words.lower()))
    words = [word for trigger in triggers for word in WORD.findall(trigger) if word.lower() not in kept]
    replaced = caption
    for name in (*triggers, *words):
        replaced = with_class(replaced, name, class_words)
    return class_words if replaced == caption else replaced


def with_trigger(caption: str, trigger: str | None) -> str:
    """Returns the caption with the trigger in place of each `[trigger]`, or else in front if it lacks it."""
    caption = fill_placeholders(caption, trigger) if trigger else caption
    if not trigger or mentions(caption, trigger.rstrip(", ") or trigger):
        return caption
    return f"{trigger.rstrip(', ')}, {caption}" if caption else trigger
