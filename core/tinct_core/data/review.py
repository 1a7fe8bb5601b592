"""What is allowed in a data set but may do harm, by file."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from tinct_core.data.scan import Picture, Scanned
from tinct_core.data.tokens import TokenLimit

MOST_ENLARGED = 1.1
MOST_CROPPED = 0.25
NOT_UNICODE = "is not Unicode and was read as {}; if it reads wrongly, save it as UTF-8"

Kind = Literal["duplicate", "upscaled", "cropped", "long caption", "encoding", "no caption", "no mask"]


class Finding(BaseModel):
    file: str
    kind: Kind
    message: str


def review(sources: Sequence[Scanned], limits: Iterable[TokenLimit]) -> list[Finding]:
    pictures = [picture for source in sources for picture in source.pictures]
    found = [
        *_duplicates(sources),
        *(finding for picture in pictures for finding in _shape(picture)),
        *(finding for limit in limits for finding in _long_captions(pictures, limit)),
        *(finding for source in sources for finding in (*_encodings(source.guessed), *_incomplete(source))),
    ]
    # A picture that is trained at several resolutions is named once, for the largest.
    return list({(each.file, each.kind, each.kind == "long caption" and each.message): each for each in found}.values())


def summary(findings: Sequence[Finding]) -> list[str]:
    """A sentence for each kind."""
    counts = Counter(finding.kind for finding in findings)
    first = {finding.kind: finding for finding in reversed(findings)}
    return [
        f"{first[kind].file} {first[kind].message}." + (f" `tinct check` names {count - 1} more." if count > 1 else "")
        for kind, count in counts.items()
    ]


def _duplicates(sources: Sequence[Scanned]) -> Iterator[Finding]:
    seen: dict[str, Picture] = {}
    for source in sources:
        for picture in {each.file: each for each in source.pictures}.values():
            first = seen.setdefault(source.looks[picture.sha256], picture)
            if first is not picture:
                how = "is a copy of" if first.sha256 == picture.sha256 else "looks the same as"
                yield Finding(
                    file=picture.file, kind="duplicate", message=f"{how} {first.file}, and both are trained on"
                )


def _shape(picture: Picture) -> Iterator[Finding]:
    crop, (width, height) = picture.crop(), picture.original
    if (scale := max(crop.scaled) / max(width, height)) > MOST_ENLARGED:
        message = f"is {width}x{height} and is enlarged {scale:.1f} times, which teaches blur"
        yield Finding(file=picture.file, kind="upscaled", message=message)
    if (lost := 1 - math.prod(crop.bucket) / math.prod(crop.scaled)) > MOST_CROPPED:
        message = f"loses {lost:.0%} of its area when cropped to {crop.bucket.width}x{crop.bucket.height}"
        yield Finding(file=picture.file, kind="cropped", message=message)


def _long_captions(pictures: Sequence[Picture], limit: TokenLimit) -> Iterator[Finding]:
    counts = limit.count_long(picture.caption for picture in pictures)
    for picture in pictures:
        if count := counts.get(picture.caption):
            message = f"has a caption of {count} tokens, and {limit.encoder} reads the first {limit.tokens}"
            yield Finding(file=picture.file, kind="long caption", message=message)


def _encodings(guessed: Mapping[str, str]) -> Iterator[Finding]:
    return (Finding(file=file, kind="encoding", message=NOT_UNICODE.format(name)) for file, name in guessed.items())


def _incomplete(source: Scanned) -> Iterator[Finding]:
    pictures, uncaptioned = source.pictures, set(source.uncaptioned)
    for each in pictures:
        if each.file in uncaptioned:
            yield Finding(
                file=each.file, kind="no caption", message=f"has no caption where others do, and gets {each.caption!r}"
            )
    if any(picture.mask for picture in pictures):
        message = "has no mask where others do, so all of it counts"
        yield from (Finding(file=each.file, kind="no mask", message=message) for each in pictures if not each.mask)
