"""From three decisions (pictures, a base, and what to call the subject) and a preset to a job."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from tinct_core.access import Access
from tinct_core.caches import using_cache
from tinct_core.catalog import FAMILIES
from tinct_core.job import Data
from tinct_core.options import Section
from tinct_core.settings import Settings
from tinct_core.values import Location, Prompt

BATCH_SIZE = 4
PREVIEWS = 10


@dataclass(frozen=True)
class Preset:
    title: str
    example: str
    """Of a subject's name."""
    caption: str
    scenes: tuple[str, ...]
    """Prompts for previews, in settings that the pictures are unlikely to show, so that copying stands out."""
    method: dict[str, Any]
    views: int
    """Of each picture."""
    steps: tuple[int, int]
    """The least and the most."""
    kept_checkpoints: int = PREVIEWS


OBJECT = Preset(
    "Object or pet",
    "sks dog",
    "a photo of {}",
    ("a photo of {} on a beach", "a watercolour of {}"),
    {"kind": "lora"},
    views=100,
    steps=(500, 1500),
)
PRESETS = {
    "person": Preset(
        "Person",
        "ohwx woman",
        "a photo of {}",
        ("a photo of {} in a red raincoat on a city street", "an oil painting of {}"),
        {"kind": "lora"},
        views=150,
        steps=(600, 2000),
    ),
    "object": OBJECT,
    "style": Preset(
        "Style",
        "zwx style",
        "a picture in {}",
        ("a lighthouse on a cliff, in {}", "a portrait of an old fisherman, in {}"),
        {"kind": "lora", "rank": 32},
        views=80,
        steps=(1000, 3000),
    ),
    # Each checkpoint is tens of gigabytes. The recommended one is kept besides.
    "full": replace(OBJECT, title="Full fine-tune", method={"kind": "full"}, steps=(500, 5000), kept_checkpoints=1),
}


class OfferedBase(BaseModel):
    title: str
    location: str


def offered_bases(settings: Settings) -> list[OfferedBase]:
    """A base of each family on the Hub, and what lies in `models/` under the home."""
    offered = []
    for family in FAMILIES.values():
        gated = (known := family.known_base(family.example_base)) and known.gated
        title = f"{family.title} · {family.example_base}" + (" · needs HF_TOKEN" if gated else "")
        offered.append(OfferedBase(title=title, location=family.example_base))
    for path in sorted(settings.folder("models").iterdir()):
        if path.suffix == ".safetensors" or (path / "model_index.json").exists():
            offered.append(OfferedBase(title=f"{path.name} · on the server", location=str(path)))
    return offered


class Decisions(Section):
    data: Location
    """As a job's `data.path`, such as `dataset:ID`."""
    base: Location
    subject: Prompt = Field(max_length=200)
    """What to call it in prompts: a rare word, then what it is, such as `sks dog`."""
    preset: Literal["person", "object", "style", "full"] = "object"
    steps: int | None = Field(default=None, ge=1, le=10_000_000)
    """Default: by the number of pictures."""


def preset_fields(decisions: Decisions, access: Access) -> dict[str, Any]:
    """The job, as a job file has it."""
    preset, subject = PRESETS[decisions.preset], decisions.subject
    with using_cache(access.settings):
        pictures = len(access.list_source("data[0]", Data(path=decisions.data)).pictures)
    least, most = preset.steps
    steps = decisions.steps or min(max(round(preset.views * pictures // BATCH_SIZE, -2), least), most)
    every = max(1, steps // PREVIEWS)
    return {
        "name": re.sub(r"\W+", "-", subject).strip("-")[:48] or "model",
        "model": {"base": decisions.base},
        "data": [{"path": decisions.data, "prompt": preset.caption.format(subject), "trigger": subject}],
        "method": dict(preset.method),
        "train": {"steps": steps, "checkpoint_every": every, "keep_checkpoints": preset.kept_checkpoints},
        "samples": {"prompts": [each.format(subject) for each in (preset.caption, *preset.scenes)], "every": every},
    }
