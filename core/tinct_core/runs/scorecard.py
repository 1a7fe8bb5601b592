"""Gathers a run's scores, its recommendation and its sheet of strengths, for the pages, REST and the commands."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from tinct_core.config.job import Goal
from tinct_core.runs.curves import Curve
from tinct_core.runs.likeness import COPY, Likeness
from tinct_core.runs.previews import sheet_of
from tinct_core.runs.recommendation import Ranking
from tinct_core.runs.run import Report, Run


class Score(NamedTuple):
    """How one field of `StepScores` is shown."""

    field: str
    title: str
    meaning: str
    format: str = "{:z.2f}"


SCORES = (
    Score("score", "Likeness", "How similar the previews are to your pictures"),
    Score("copying", "Copying", f"How close one preview comes to one picture; from {COPY} on, it is a copy"),
    Score("copies", "Copies", "The previews that reproduce one of your pictures", "{:.0%}"),
    Score("following", "Prompt following", "1 if prompts are followed, 0 if they are ignored"),
    Score("bleed", "Bleed", "How much the class, without the trigger, has become your subject"),
    Score("overall", "Overall", "The likeness, less half of the copies, the bleed and the prompt following lost"),
)
SEEDS = Score("seeds", "Seeds", "How often each prompt was drawn; a step that is clearly worse gets no more", "{}")


class StepScores(Likeness):
    overall: float | None = None
    """The likeness less what training has cost. None if steps are not ranked by such a number."""


class Scorecard(BaseModel):
    """How good each scored checkpoint is. Step 0 is the untouched base."""

    goal: Goal
    steps: list[StepScores]
    recommended: int | None
    reason: str | None
    """Why that step is recommended, or why none is."""
    missing: dict[str, str]
    """For each score that failed, the cause."""
    stopped_at: int | None
    """The step at which `samples.patience` ended the run."""
    sheet: dict[str, dict[int, str]]
    """The artifact paths of the recommended step's pictures, by strength and then by the prompt's index."""


def shown_scores(steps: Sequence[Likeness]) -> list[Score]:
    """Lists the scores that any of the steps has. Where the copy test ran, it takes the place of `copying`."""
    fields = {field for at in steps for field, value in at if value is not None}
    return [score for score in SCORES if score.field in fields - ({"copying"} if "copies" in fields else set())]


def columns(steps: Sequence[Likeness]) -> dict[str, list[str]]:
    """Returns each step's value as text, by the score's title, and its seeds if any step has several."""
    seeds = [SEEDS] if any(at.seeds > 1 for at in steps) else []
    return {
        score.title: [
            "-" if (value := getattr(at, score.field)) is None else score.format.format(value) for at in steps
        ]
        for score in (*shown_scores(steps), *seeds)
    }


def in_words(at: Likeness) -> str:
    """Lists the scores that a step has, such as `likeness 0.62, copies 0%, bleed 0.08`."""
    return ", ".join(f"{title.lower()} {value}" for title, [value] in columns([at]).items())


def curve(steps: Sequence[Likeness], score: Score) -> Curve:
    return [(at.step, value) for at in steps if (value := getattr(at, score.field)) is not None]


def step_scores(report: Report) -> list[StepScores]:
    ranking = Ranking(report.likeness, report.goal)
    has_overall = report.goal == "subject"
    return [StepScores(**dict(at), overall=ranking.overall(at) if has_overall else None) for at in report.likeness]


def _reason(report: Report) -> str | None:
    sentences = [Ranking(report.likeness, report.goal).reason()]
    if steps := report.recommended_earlier:
        sentences.append(f"Before the previews changed, step {steps[-1]:,} was recommended; its scores do not compare.")
    return " ".join(filter(None, sentences)) or None


def scorecard(run: Run, steps: int) -> Scorecard:
    """Describes the scores of a run whose length is `steps`."""
    report = run.read_or_default(Report)
    errors = {"likeness": report.likeness_error, "prompt following": report.following_error}
    return Scorecard(
        goal=report.goal,
        steps=step_scores(report),
        recommended=report.recommended,
        reason=_reason(report),
        missing={score: cause for score, cause in errors.items() if cause},
        stopped_at=report.stopped_at(run.newest_checkpoint(), steps),
        sheet=sheet_of(run, report.recommended) if report.recommended else {},
    )
