"""Compares recipes for a LoRA on the small base, by the steps to a given likeness and by what that likeness costs.

    uv run python benchmarks/recipes.py FOLDER --subjects NAME... --likeness NUMBER

FOLDER is the output of small_base.py. Each recipe trains each held-out subject with three seeds, and the table gives
the mean over the seeds and their range. Runs and measurements are kept in FOLDER/recipes, so a second call only adds
what is missing. Delete that folder after changing a recipe.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from small_base import MODEL, Judge, train
from small_base_data import class_of
from small_base_lora import LEARNING_RATE, Evaluation, loaded, lora_job

from tinct_core.runs.run import Run

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "preservation": {"prior": {"kind": "output"}},
    "ema": {"train": {"ema_decay": 0.99}},
    "stratified": {"train": {"stratified_timesteps": True}},
    # The product of the two matrices' rates stays the same, so that this is not merely a higher rate.
    "lora-plus": {"train": {"lora_plus_ratio": 16, "learning_rate": LEARNING_RATE / 4}},
}
SEEDS = (0, 1, 2)
STEPS = range(100, 501, 100)
"""The checkpoints that are measured. The last is the default length for five photos."""
PICTURES = 8


class Result(NamedTuple):
    """One recipe with one seed, averaged over the subjects."""

    steps: float | None
    """The steps to the likeness, interpolated between checkpoints, or None if it was not reached."""
    likeness: float
    """This and the next two are those of the first checkpoint that reaches the likeness, or else of the last."""
    following: float
    bleed: float
    final_likeness: float
    final_bleed: float


class Comparison:
    """Trains and measures only when a number is asked for, and stores each number."""

    def __init__(self, base: Path, subjects: list[str]) -> None:
        self._base, self._subjects, self._judge = base, subjects, Judge(base / MODEL)
        self._evaluation = cache(lambda subject, seed: Evaluation(self._judge, base, subject, 1000 + seed, PICTURES))

    def result(self, recipe: str, seed: int, target: float) -> Result:
        def mean(score: str, step: int) -> float:
            return fmean(self._measure(recipe, subject, seed, score, step) for subject in self._subjects)

        if (in_base := mean("likeness", 0)) >= target:
            sys.exit(f"The untouched base already has a likeness of {in_base:.2f}; give a higher --likeness.")
        steps = None
        for earlier, step in pairwise([0, *STEPS]):
            before, after = mean("likeness", earlier), mean("likeness", step)
            if before < target <= after:
                steps = earlier + (step - earlier) * (target - before) / (after - before)
                break
        final = mean("likeness", STEPS[-1]), mean("bleed", STEPS[-1])
        return Result(steps, after, mean("following", step), mean("bleed", step), *final)

    def _measure(self, recipe: str, subject: str, seed: int, score: str, step: int) -> float:
        folder = self._base / "recipes" / f"{recipe if step else 'base'}-{subject}-{seed}"
        if not (path := folder / f"{score}-{step}.json").exists():
            measure = getattr(self._evaluation(subject, seed), score)
            folder.mkdir(parents=True, exist_ok=True)
            if step:
                with loaded(self._judge, self._trained(recipe, subject, seed, folder / "run"), step):
                    path.write_text(json.dumps(measure()))
            else:
                path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def _trained(self, recipe: str, subject: str, seed: int, folder: Path) -> Run:
        if (run := Run(folder)).output.exists():
            return run
        watching = {"train": {"steps": STEPS[-1], "checkpoint_every": STEPS.step}, "samples": {"prompts": []}}
        job = lora_job(self._base, subject, seed, watching, RECIPES[recipe])
        if "prior" in job:
            job["prior"]["prompt"] = class_of(subject)
        return train(job, folder)


def spread(values: Sequence[float], style: str) -> str:
    return f"{fmean(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def row(recipe: str, results: list[Result]) -> str:
    steps, likeness, following, bleed, *final = zip(*results, strict=True)
    each = ", ".join("never" if count is None else f"{count:.0f}" for count in steps)
    cells = [each, f"{fmean(likeness):.2f}", spread(following, ".0%")]
    cells += [spread(scores, "z.2f") for scores in (bleed, *final)]
    return f"| {recipe} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", metavar="folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--subjects", nargs="+", required=True, metavar="NAME")
    parser.add_argument("--likeness", type=float, required=True)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    arguments = parser.parse_args()

    comparison = Comparison(arguments.base, arguments.subjects)
    print(f"| Recipe | Steps to {arguments.likeness} | Likeness | Following | Bleed | Last likeness | Last bleed |")
    print("|---" * 7 + "|")
    for recipe in arguments.recipes:
        print(row(recipe, [comparison.result(recipe, seed, arguments.likeness) for seed in SEEDS]), flush=True)


if __name__ == "__main__":
    main()
