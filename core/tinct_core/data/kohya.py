"""What kohya_ss says through the names of folders."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

NUMBERED = re.compile(r"(\d{1,9})_(.*\S.*)", re.ASCII)
# Years, an order such as `01_raw`, and the folders of cameras.
NOT_REPEATS = re.compile(r"\d{4}|0\d|\d{3}_(FUJI|PANA|\d{4})$")
REGULARISATION = re.compile(r"reg(ulari[sz]ation)?([_ -]?(images|img|data))?", re.IGNORECASE)
OUTPUTS = ("model", "models", "output", "outputs")


class Concept(NamedTuple):
    repeats: int
    """0 switches the folder off."""
    caption: str
    folder: str


def as_sd_scripts_reads(folder: str) -> Concept | None:
    match = NUMBERED.fullmatch(folder)
    return Concept(int(match[1]), " ".join(match[2].split()), folder) if match else None


def concept_named(folder: str) -> Concept | None:
    return None if NOT_REPEATS.match(folder) else as_sd_scripts_reads(folder)


def folders_of(picture: Path, root: Path) -> tuple[str, ...]:
    """The nearest first, and the root last."""
    return picture.relative_to(root.parent).parent.parts[::-1]


def concept_of(picture: Path, root: Path) -> Concept | None:
    """That of the nearest folder such as `10_sks dog`."""
    return next(filter(None, map(concept_named, folders_of(picture, root))), None)


def repeats_of(picture: Path, root: Path) -> int:
    """What `repeats = "auto"` stands for."""
    concept = concept_of(picture, root)
    return concept.repeats if concept else 1


def is_regularisation(picture: Path, root: Path) -> bool:
    """Whether it lies in a folder such as `reg/1_dog` within the root."""
    folders = picture.relative_to(root).parent.parts
    return any(REGULARISATION.fullmatch(outer) and NUMBERED.match(inner) for outer, inner in pairwise(folders))


def holds_samples(folder: Path) -> bool:
    """Whether it is where sd-scripts put the previews of an earlier training."""
    return folder.name == "sample" and (
        folder.parent.name.lower() in OUTPUTS or any(folder.parent.glob("*.safetensors"))
    )
