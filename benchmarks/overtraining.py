"""Overtrains a LoRA on the small base, and checks the run's recommended checkpoint against a fuller evaluation.

    uv run python benchmarks/overtraining.py FOLDER SUBJECT [--seeds NUMBER]

FOLDER is the output of small_base.py. The fuller evaluation draws the run's prompts many times from each checkpoint's
file, on other seeds. It scores and weighs them as the run does, but detects prompt following by arithmetic where the
run asks SigLIP. The run and the pictures are kept in FOLDER/overtraining, so a second call only adds what is missing.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from statistics import stdev

import numpy as np
import torch
from PIL import Image
from small_base import MODEL, SAMPLING, Judge, save_sheet, train
from small_base_data import SIDE, TRIGGER, Look, class_of
from small_base_lora import ASKED, held_out_photos, loaded, lora_job

from tinct_core.engine.inference.copies import CopyFinder, edge_map
from tinct_core.runs.likeness import MATCH, Likeness
from tinct_core.runs.recommendation import Ranking
from tinct_core.runs.run import Report, Run

STEPS, EVERY = 1800, 300
LOOKS = [Look()] * 4 + ASKED
"""What the previews ask for."""
CLASS_PROMPTS = 4
SEEDS = 8
"""The run's `samples.seeds`. With no more than this, its seeds stay under 1000, where the fuller evaluation's begin."""
ROUNDS = 12
"""How often the fuller evaluation draws all of the run's prompts."""
RESAMPLES = 200


def overtrained(base: Path, subject: str, seeds: int) -> Run:
    if (run := Run(base / "overtraining" / subject)).output.exists():
        return run
    samples = {
        "prompts": [look.caption(f"{TRIGGER} {class_of(subject)}") for look in LOOKS],
        "class_prompts": [Look().caption(class_of(subject))] * CLASS_PROMPTS,
        "every": EVERY,
        "seeds": seeds,
        "size": SIDE,
        "strengths": [],
        **SAMPLING,
    }
    changes = {"train": {"steps": STEPS, "checkpoint_every": EVERY}, "samples": samples}
    return train(lora_job(base, subject, 0, changes), run.path)


class FullerEvaluation:
    """Measures each checkpoint in `ROUNDS` rounds of the run's prompts."""

    def __init__(self, base: Path, subject: str, run: Run) -> None:
        self._judge, self._run, self._folder = Judge(base / MODEL), run, base / "overtraining" / f"{subject}-fuller"
        photos = held_out_photos(base, subject)
        self._photos, self._find_copies = self._judge.embed(photos), CopyFinder(map(edge_map, photos))
        self._folder.mkdir(exist_ok=True)
        self._measured = {step: self._measure(step) for step in range(0, STEPS + 1, EVERY)}

    def ranking(self, rounds: np.ndarray) -> Ranking:
        """Scores each checkpoint by the rounds with these indices."""
        scores, class_in_base = [], self._measured[0][rounds, -1].mean()
        for step, measured in self._measured.items():
            likeness, copies, following, of_class = measured[rounds].mean(axis=0)
            bleed = of_class - class_in_base
            scores.append(Likeness(step=step, score=likeness, copies=copies, following=following, bleed=bleed))
        return Ranking(scores, self._run.job.samples.goal)

    def _measure(self, step: int) -> np.ndarray:
        """Returns each round's likeness, copies, prompt following and likeness of the class, `[ROUNDS, 4]`."""
        if not (path := self._folder / f"{step}.npy").exists():
            prompts = [*self._run.job.samples.prompts, *self._run.job.samples.class_prompts]
            with loaded(self._judge, self._run, step) if step else nullcontext():
                rounds = [self._judge.draw(prompts, 1000 + index) for index in range(ROUNDS)]
            save_sheet(rounds, path.with_suffix(".png"))
            np.save(path, list(map(self._score, rounds)))
        return np.load(path)

    def _score(self, pictures: list[Image.Image]) -> list[float]:
        own, of_class = (self._judge.embed(pictures) @ self._photos.T).split([len(LOOKS), CLASS_PROMPTS])
        previews = pictures[: len(LOOKS)]
        copies = torch.stack([self._find_copies(picture).max() for picture in previews]) >= MATCH
        followed = [look.is_in(picture) for look, picture in zip(LOOKS, previews, strict=True) if look in ASKED]
        return [own.mean().item(), copies.float().mean().item(), np.mean(followed), of_class.mean().item()]


def overall(ranking: Ranking) -> dict[int, float]:
    """Returns each trained step's overall score."""
    return {at.step: ranking.overall(at) for at in ranking.scores[1:]}


def cells(ranking: Ranking, at: Likeness) -> str:
    scores = at.score, at.copies, at.following, at.bleed, ranking.overall(at)
    return " | ".join("-" if score is None else f"{score:z.2f}" for score in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", metavar="folder", type=lambda text: Path(text).resolve())
    parser.add_argument("subject")
    parser.add_argument("--seeds", type=int, choices=range(1, SEEDS + 1), default=SEEDS, help="samples.seeds")
    arguments = parser.parse_args()

    run = overtrained(arguments.base, arguments.subject, arguments.seeds)
    report = run.read(Report)
    reported = Ranking(report.likeness, report.goal)
    evaluation = FullerEvaluation(arguments.base, arguments.subject, run)
    fuller = evaluation.ranking(np.arange(ROUNDS))

    titles = "Likeness | Copies | Following | Bleed | Overall"
    print(f"| Step | Seeds | The run: {titles} | Fuller: {titles} |\n{'|---' * 12}|")
    for seen, measured in zip(reported.scores, fuller.scores, strict=True):
        print(f"| {seen.step} | {seen.seeds} | {cells(reported, seen)} | {cells(fuller, measured)} |")
    print(reported.reason())
    if step := report.recommended:
        best = max(scores := overall(fuller), key=scores.__getitem__)
        draws = np.random.default_rng(0).integers(ROUNDS, size=(RESAMPLES, ROUNDS))
        error = stdev(again[best] - again[step] for again in map(overall, map(evaluation.ranking, draws)))
        print(f"By the fuller evaluation it is {scores[best] - scores[step]:.3f} ± {error:.3f} under step {best}.")
        print(f"The last step is {scores[best] - scores[STEPS]:.3f} under it.")


if __name__ == "__main__":
    main()
