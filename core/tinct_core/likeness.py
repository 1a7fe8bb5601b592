"""Which checkpoint is recommended, by the scores of its previews."""

from collections.abc import Sequence

from pydantic import BaseModel

COPY = 0.92
"""A preview this close to one training picture reproduces it. docs/checkpoints.md has the measurements."""
MARGIN = 0.01


class Likeness(BaseModel):
    step: int
    score: float
    """The mean similarity of the previews to the training pictures."""
    copying: float
    """The mean similarity of each preview to its nearest training picture."""


def recommend(scores: Sequence[Likeness]) -> int | None:
    """The step whose previews are most like the pictures without copying them, if any beats the untouched base.

    It only ever moves to the newest step, so a checkpoint that was let go is never wanted again.
    """
    best = next((each for each in scores if each.step == 0), None)
    for each in scores:
        gains = best is None or each.score > best.score + MARGIN
        if gains and (each.copying < COPY or best is None or best.step == 0):
            best = each
    return best.step or None if best else None
