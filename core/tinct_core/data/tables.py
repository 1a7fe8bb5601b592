"""The rows of metadata.jsonl and metadata.csv, and which of a table's columns holds the captions."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from tinct_core.data.listing import MAX_FILES
from tinct_core.job import MAX_CAPTION_LENGTH

MAX_TABLE_BYTES = 256 * 2**20
CAPTION_COLUMNS = ("text", "caption", "prompt")
HEADER = re.compile(r'(^|[,;\t|]) *"?file[ _]?name"? *([,;\t|]|$)', re.IGNORECASE)

Row = tuple[int, dict[str, Any]]
"""Its line number, and its values by column."""


class BadText(Exception):
    """Says why, in words that follow the file's name."""


def caption_column(columns: Sequence[str], asked: str | None) -> str | None:
    by_name = {name.casefold(): name for name in columns}
    if asked and asked.casefold() not in by_name:
        raise BadText(f"has no column {asked!r}; set caption_column to one of {list(columns)}")
    return next((by_name[name] for name in ([asked.casefold()] if asked else CAPTION_COLUMNS) if name in by_name), None)


def as_caption(value: object) -> str:
    """On one line. Of a list of captions, it is the first."""
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict):
        raise BadText("is not text; set caption_column to a column that is")
    caption = " ".join(str("" if value is None else value).encode(errors="replace").decode().split())
    caption = unicodedata.normalize("NFC", caption)
    if len(caption) > MAX_CAPTION_LENGTH:
        raise BadText(f"is longer than {MAX_CAPTION_LENGTH:,} characters; shorten it")
    return caption


def rows_of(path: Path, text: str) -> list[Row]:
    """Each has a `file_name`."""
    rows: list[Row] = []
    lines = io.StringIO(text, newline=None)
    for line, row in (_csv_rows if path.suffix.lower() == ".csv" else _json_rows)(lines):
        if not (isinstance(row, dict) and isinstance(row.get("file_name"), str) and row["file_name"].strip()):
            raise BadText(f"has no file_name in line {line}; each row must name its picture there")
        if len(rows) == MAX_FILES:
            raise BadText(f"has more than {MAX_FILES:,} rows; split the data set")
        rows.append((line, row))
    return rows


def _json_rows(lines: io.StringIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            yield from [(number, json.loads(line))] if line.strip() else ()
        except (ValueError, RecursionError):
            raise BadText(f"is not JSON in line {number}; each line must be one whole object") from None


def _csv_rows(lines: io.StringIO) -> Iterator[Row]:
    # What stands beside `file_name` is the separator. Lines above it are titles, or Excel's `sep=;`.
    found = ((number, line, HEADER.search(line.rstrip("\n"))) for number, line in enumerate(lines, 1))
    start, header, match = next((each for each in found if each[2]), (0, "", None))
    if not match:
        raise BadText("has no file_name column; its header must name one")
    reader = csv.reader(
        chain([header], lines), delimiter=match[1] or match[2] or ",", skipinitialspace=True, strict=True
    )
    columns = [re.sub("^file ?name$", "file_name", name.strip().casefold()) for name in next(reader)]
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise BadText(f"has two columns named {repeated[0]!r}; rename one")
    try:
        for cells in reader:
            line, row = start - 1 + reader.line_num, dict(zip_longest(columns, cells, fillvalue=""))
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise BadText(f"has more cells than columns in line {line}; put a caption with commas in quotes")
            if any(cell.strip() for cell in cells):
                yield line, {name: cell for name, cell in row.items() if name}
    except csv.Error as error:
        raise BadText(f"is not valid CSV near line {start - 1 + reader.line_num}: {error}") from None
