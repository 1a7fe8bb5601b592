"""Trains a LoRA on a subject that the small base has not seen, and measures its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image
from small_base import MODEL, Judge
from small_base_data import COLOURS, SIDE, TRIGGER, Look, class_of

from tinct_core.runs.model_files import exports_of, folder_of
from tinct_core.runs.run import Run

LEARNING_RATE = 3e-3
"""The default of 1e-4 is for models that are far wider. Here 1e-3 learns little in 500 steps, and 1.2e-2 less."""
ASKED = [*map(Look, COLOURS), Look(grey=True)]
"""The looks that test prompt following. A subject's photos have none of them."""


def lora_job(base: Path, subject: str, seed: int, *changes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the job that has Tinct's defaults but for the learning rate, and then the changes to its tables."""
    trigger = f"{TRIGGER} {class_of(subject)}"
    job: dict[str, Any] = {
        "seed": seed,
        "model": {"base": str(base / MODEL)},
        "data": [{"path": str(base / "held-out" / subject), "prompt": Look().caption(trigger), "trigger": trigger}],
        "train": {"resolution": SIDE, "learning_rate": LEARNING_RATE},
    }
    for change in changes:
        job |= {table: job.get(table, {}) | options for table, options in change.items()}
    return job


def held_out_photos(base: Path, subject: str) -> list[Image.Image]:
    return [Image.open(path) for path in sorted((base / "held-out" / subject).iterdir())]


class Evaluation:
    """Measures the adapter that is loaded, or else the base, for one subject and on a fixed set of noises."""

    def __init__(self, judge: Judge, base: Path, subject: str, seed: int, pictures: int) -> None:
        self._judge, self._class, self._seed, self._pictures = judge, class_of(subject), seed, pictures
        self._photos = judge.embed(held_out_photos(base, subject))
        self._class_in_base = self._similarity(self._class)

    def likeness(self) -> float:
        """Returns the mean DINOv2 similarity of the trigger's pictures to the subject's photos."""
        return self._similarity(f"{TRIGGER} {self._class}")

    def bleed(self) -> float:
        """Returns how much more the class's pictures, without the trigger, are like the subject than the base's are."""
        return self._similarity(self._class) - self._class_in_base

    def following(self) -> float:
        """Returns the share of the trigger's pictures that have the border or the grey that was asked for."""
        asked = ASKED * (self._pictures // len(ASKED))
        drawn = self._judge.draw([look.caption(f"{TRIGGER} {self._class}") for look in asked], self._seed)
        return fmean(map(Look.is_in, asked, drawn))

    def _similarity(self, words: str) -> float:
        drawn = self._judge.draw([Look().caption(words)] * self._pictures, self._seed)
        return (self._judge.embed(drawn) @ self._photos.T).mean().item()


@contextmanager
def loaded(judge: Judge, run: Run, step: int) -> Iterator[None]:
    """Loads the file that the run exported at this step, as a user would."""
    name = next(export.name for export in exports_of(run) if export.step == step)
    judge.pipeline.load_lora_weights(folder_of(run, name), weight_name=f"{run.job.name}.safetensors")
    try:
        yield
    finally:
        judge.pipeline.unload_lora_weights()
