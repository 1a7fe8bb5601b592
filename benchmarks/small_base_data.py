"""Makes the small base's training pictures, with attributes that a few lines of arithmetic can detect again."""

import string
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tinct_core.data.listing import list_folder
from tinct_core.data.pictures import decode

SIDE = 64
BORDER = SIDE // 16
"""The border's width. It is what DINOv2's central crop leaves out, so a border does not lower the likeness."""
COLOURS = {"red": (230, 20, 20), "green": (20, 200, 20), "blue": (20, 40, 230)}
"""One for each channel, in the channels' order."""
BORDER_RATIO = 2.5
"""A border has a colour if that channel is this many times the next. In an orange backdrop, red is twice green."""
GREY_TOLERANCE = 25
"""A picture is grey if its pixels' channels span less than this on average, of 255. The VAE adds some colour."""
TRIGGER = "sks"


class Look(NamedTuple):
    """The attributes of a picture."""

    border: str | None = None
    grey: bool = False

    def caption(self, subject: str) -> str:
        border = f" with a {self.border} border" if self.border else ""
        return f"a {'black and white ' if self.grey else ''}photo of a {subject}{border}"

    def apply(self, picture: Image.Image) -> Image.Image:
        if self.grey:
            picture = picture.convert("L").convert("RGB")
        if self.border:
            picture = ImageOps.expand(ImageOps.crop(picture, BORDER), BORDER, COLOURS[self.border])
        return picture

    def is_in(self, picture: Image.Image) -> bool:
        """Says whether the picture has the border and the grey that this look asks for, whatever else it has."""
        found = self.detect(picture)
        return self.border in (None, found.border) and self.grey <= found.grey

    @classmethod
    def detect(cls, picture: Image.Image) -> "Look":
        pixels = np.asarray(picture, dtype=float)
        edge = np.median(
            pixels[np.pad(np.zeros((SIDE - BORDER,) * 2, bool), BORDER // 2, constant_values=True)], axis=0
        )
        _, second, first = np.sort(edge)
        border = list(COLOURS)[edge.argmax()] if first > BORDER_RATIO * max(second, 40) else None
        inside = pixels[3 * BORDER : -3 * BORDER, 3 * BORDER : -3 * BORDER]
        return cls(border, bool(np.ptp(inside, axis=2).mean() < GREY_TOLERANCE))


LOOKS = [Look(border, grey) for border, grey in product([None, *COLOURS], [False, True])]


def class_of(subject: str) -> str:
    """Returns the class of a subject's folder, which is its name without a number: `dog2` is a `dog`."""
    return subject.rstrip(string.digits).replace("_", " ")


def name_of(subject: str) -> str:
    """Returns the word that names one subject, as a trigger does."""
    return f"<{subject}>"


def photos_of(folder: Path) -> list[Image.Image]:
    """Returns a subject's photos at the base's size. The edges are cropped, which leaves more pixels to the subject."""
    paths = sorted(list_folder("photos", folder).pictures)
    return [ImageOps.fit(decode(path), (SIDE, SIDE), Image.Resampling.LANCZOS, bleed=0.05) for path in paths]


def write_base_data(subjects: list[Path], folder: Path) -> None:
    """Writes each photo in every look, into a subfolder for those with a border and one for the rest.

    Half of the time a caption names the subject, so the base learns that the word before the class picks one.
    """
    for subject in subjects:
        words = f"{{{name_of(subject.name)} |}}{class_of(subject.name)}"
        for (number, photo), (variant, look) in product(enumerate(photos_of(subject)), enumerate(LOOKS)):
            path = folder / ("border" if look.border else "plain") / f"{subject.name}-{number}-{variant}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            look.apply(photo).save(path)
            path.with_suffix(".txt").write_text(look.caption(words))


def write_subject(subject: Path, folder: Path) -> None:
    """Writes a held-out subject's photos, in colour and with no border."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, photo in enumerate(photos_of(subject)):
        photo.save(folder / f"{number}.png")
