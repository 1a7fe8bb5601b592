"""The captions that come with a folder's pictures: in files beside them, or in metadata.jsonl and metadata.csv."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tinct_core.data.listing import Finder, Listing
from tinct_core.data.tables import MAX_TABLE_BYTES, BadText, as_caption, caption_column, rows_of
from tinct_core.errors import Problem
from tinct_core.files import read_encoded
from tinct_core.job import MAX_CAPTION_LENGTH

UNICODE = ("ascii", "utf")


@dataclass
class Captions:
    by_picture: dict[Path, str] = field(default_factory=dict)
    """Each on one line. A blank one is empty."""
    guessed: dict[Path, str] = field(default_factory=dict)
    """Files that were not Unicode, with the encoding that they were read in."""
    unused: dict[Path, str] = field(default_factory=dict)
    """Tables, and the files that their rows name, which give no caption; with the reason."""
    problems: list[Problem] = field(default_factory=list)

    def _text(self, path: Path, limit: int, too_long: str) -> str:
        try:
            if path.stat().st_size > limit:
                raise BadText(too_long)
            text, encoding = read_encoded(path)
        except OSError as error:
            raise BadText(f"cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise BadText("is not text; save it as UTF-8") from None
        if "\0" in text:
            raise BadText("is not text; save it as UTF-8")
        if not encoding.lower().startswith(UNICODE):
            self.guessed[path] = encoding
        return text

    def add_file(self, path: Path, picture: Path) -> None:
        too_long = f"is longer than {MAX_CAPTION_LENGTH:,} characters; shorten it"
        self.by_picture[picture] = as_caption(self._text(path, 4 * MAX_CAPTION_LENGTH + 4, too_long))

    def add_table(self, path: Path, pictures: Finder, column: str | None) -> None:
        rows = rows_of(path, self._text(path, MAX_TABLE_BYTES, f"is larger than {MAX_TABLE_BYTES >> 20} MiB; split it"))
        columns = list(dict.fromkeys(key for _, row in rows for key in row if key != "file_name"))
        if not (chosen := caption_column(columns, column)):
            self.unused[path] = f"has no text, caption or prompt column; caption_column can name one of {columns}"
            return
        matched = False
        for line, row in rows:
            named = path.parent / PurePosixPath(row["file_name"].strip().replace("\\", "/"))
            if not (picture := pictures.first([named])):
                self.unused[named] = f"named in line {line} of {path.name}, but not among the pictures"
                continue
            try:
                caption, matched = as_caption(row.get(chosen)), True
            except BadText as error:
                raise BadText(f"has a caption in line {line} that {error}") from None
            if self.by_picture.setdefault(picture, caption) != caption:
                raise BadText(f"gives {picture.name} a second caption in line {line}; keep one")
        if rows and not matched:
            raise BadText(f"names none of the pictures; file_name must be a path from {path.name}'s own folder")


def read_captions(field: str, listing: Listing, column: str | None = None) -> Captions:
    """A caption file outranks a table's row. `field` is what problems are filed under."""
    captions, pictures = Captions(), Finder([*listing.pictures, *listing.skipped])
    files = [(path, picture) for picture, path in listing.pictures.items() if path]
    for path, picture in [*((table, None) for table in listing.tables), *files]:
        try:
            if picture:
                captions.add_file(path, picture)
            else:
                captions.add_table(path, pictures, column)
        except BadText as error:
            captions.problems.append(Problem(field, f"{listing.name(path)} {error}"))
    return captions


def mentions(text: str, words: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE) is not None


def with_trigger(caption: str, trigger: str | None) -> str:
    if not trigger or mentions(caption, trigger):
        return caption
    return f"{trigger.rstrip(', ')}, {caption}" if caption else trigger
