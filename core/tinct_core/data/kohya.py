"""What kohya_ss says through the names of folders."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

# Years, `01_raw` and a camera's `100_FUJI` are not meant as repeats.
CONCEPT = re.compile(r"(?!\d{3}_[A-Z\d]{4}$)([1-9]\d{0,2})_(.*\S.*)", re.ASCII)
REGULARISATION = re.compile(r"reg(ulari[sz]ation)?([_ -]?(images|img|data))?", re.IGNORECASE)


class Concept(NamedTuple):
    repeats: int
    caption: str


def concept_named(folder: str) -> Concept | None:
    match = CONCEPT.fullmatch(folder)
    return Concept(int(match[1]), " ".join(match[2].split())) if match else None


def concept_of(picture: Path, root: Path) -> Concept | None:
    """That of the nearest folder such as `10_sks dog`, which may be the root itself."""
    folders = picture.relative_to(root.parent).parent.parts
    return next(filter(None, map(concept_named, reversed(folders))), None)


def is_regularisation(picture: Path, root: Path) -> bool:
    """Whether it lies in a folder such as `reg/1_dog` within the root."""
    folders = picture.relative_to(root).parent.parts
    return any(REGULARISATION.fullmatch(outer) and concept_named(inner) for outer, inner in pairwise(folders))


def holds_samples(folder: Path) -> bool:
    """Whether it is where kohya_ss put the previews of an earlier training, beside that training's pictures."""
    return folder.parts[-2:] == ("model", "sample") and (folder.parents[1] / "img").is_dir()
