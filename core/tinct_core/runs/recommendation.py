"""Recommends a checkpoint by the scores of its previews, says why, and tells when a run keeps getting worse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

from tinct_core.config.job import Goal, Samples
from tinct_core.runs.likeness import MARGIN, Likeness, pooled

WEIGHT = 0.5
"""What a unit of bleed, of lost prompt following or of copies costs, in likeness."""
TOLERANCE = 0.15
"""The loss of prompt following that a style may have, since a few previews cannot tell so little from noise."""
STANDARD_ERRORS = 2
"""A step that is behind the recommended one by so many standard errors is drawn on no further seeds."""


@dataclass(frozen=True)
class Ranking:
    """Orders a run's scored steps for its goal. Step 0 is the untrained base model."""

    scores: Sequence[Likeness]
    goal: Goal

    @property
    def base(self) -> Likeness:
        return next((at for at in self.scores if at.step == 0), Likeness(step=0))

    @property
    def best(self) -> Likeness | None:
        """The recommended step's scores.

        Each step meets only the best before it. So as scores are added, the answer stays or moves to the newest step,
        and a pruned checkpoint is never wanted again.
        """
        best = None
        for at in filter(self._counts, self.scores):
            if best is None or self._replaces(at, best):
                best = at
        return best

    def rounds_worse(self, after_step: int = 0) -> int:
        """Counts the newest rounds in a row that are clearly worse than the recommended one."""
        best, rounds = self.best, 0
        for at in reversed(self.scores):
            if not (best and at.step > max(best.step, after_step) and self._is_worse(at, best)):
                break
            rounds += 1
        return rounds

    def combined(self, of_each_seed: Sequence[Likeness]) -> Likeness:
        """Returns a step's scores over all the seeds that it was drawn on, with their spread."""
        overall = [value for value in map(self.overall, of_each_seed) if value is not None]
        return pooled(of_each_seed).model_copy(update={"spread": round(stdev(overall), 4) if overall[1:] else 0})

    def is_beaten(self, at: Likeness) -> bool:
        """Says whether a new step is too far behind the recommended one for an unlucky seed to explain it.

        A few seeds tell little about their own spread, so the recommended step's stands in for both.
        """
        best = self.best
        if not (at.step and best and best.spread) or self._replaces(at, best):
            return False
        error = best.spread * math.sqrt(1 / at.seeds + 1 / best.seeds)
        return (self._gain(at, best) or 0) < -STANDARD_ERRORS * error

    def overall(self, at: Likeness) -> float | None:
        """Returns the one number that a step is ranked by, or None if it is not ranked by likeness."""
        if self.goal == "style" or at.score is None:
            return None
        return at.score if self.goal == "likeness" else round(at.score - WEIGHT * sum(self._harms(at).values()), 4)

    def reason(self) -> str | None:
        """Says in a sentence why the recommended step is the best, or why there is none. None if it is too early."""
        if not (trained := [at for at in self.scores if at.step]):
            return None
        if not (best := self.best):
            if all(at.score is None for at in trained):
                return "No step is recommended, since the previews could not be scored for likeness."
            return "No step is recommended, since no preview is more like your pictures than the untouched base's."
        if self.overall(best) is None:
            why = "Likeness means little for a style" if self.goal == "style" else "Likeness could not be scored"
            which = "the latest that holds up" if self._harm(best) <= TOLERANCE else "the one that suffers least"
            verdict, facts = f"{why}, so step {best.step:,} is recommended as {which}", []
        else:
            base = "" if self.base.score is None else f" against the base's {self.base.score:z.2f}"
            verdict, facts = f"Step {best.step:,} is recommended", [f"has a likeness of {best.score:z.2f}{base}"]
        facts += self._side_effects(best)
        sentence = f"{verdict}: it {_listed(facts)}" if facts else verdict
        if (last := trained[-1]) is not best:
            sentence += f", while step {last.step:,} {self._drawback(last, best)}"
        if best.seeds > 1:
            fewer = "; a step that falls clearly behind gets fewer" * any(at.seeds < best.seeds for at in trained)
            sentence += f". Its prompts were drawn on {best.seeds} seeds{fewer}"
        return sentence + "."

    def _counts(self, at: Likeness) -> bool:
        if self.goal == "style":
            return at.step > 0
        if at.score is None:
            return at.step > 0 and self.goal == "subject" and at.following is not None
        return at.step > 0 and (self.base.score is None or at.score > self.base.score + MARGIN)

    def _replaces(self, later: Likeness, best: Likeness) -> bool:
        if self.goal == "likeness":
            return not later.has_copies and (best.has_copies or (later.score or 0) > (best.score or 0) + MARGIN)
        if (gain := self._gain(later, best)) is not None:
            return gain > MARGIN
        return not self._is_worse(later, best)

    def _is_worse(self, later: Likeness, best: Likeness) -> bool:
        if self.goal == "likeness" and later.has_copies and not best.has_copies:
            return True
        if (gain := self._gain(later, best)) is not None:
            return gain < -MARGIN
        return self._harm(later, best) > max(TOLERANCE, self._harm(best, later))

    def _gain(self, later: Likeness, best: Likeness) -> float | None:
        """Returns how much better the later step is overall, or None if the two are not compared by likeness."""
        if self.goal == "style" or later.score is None or best.score is None:
            return None
        harm = self._harm(later, best) - self._harm(best, later) if self.goal == "subject" else 0
        return round(later.score - best.score - WEIGHT * harm, 6)

    def _harms(self, at: Likeness) -> dict[str, float]:
        """Returns what training has cost by each score that the step has."""
        base = self.base.following
        lost = None if base is None or at.following is None else base - at.following
        harms = {"copies": at.copies, "following": lost, "bleed": None if self.goal == "style" else at.bleed}
        return {name: max(0, harm) for name, harm in harms.items() if harm is not None}

    def _harm(self, at: Likeness, other: Likeness | None = None) -> float:
        """Sums the harms that both steps are scored for, so that a scorer that comes or goes favours neither."""
        shared = self._harms(other or at)
        return sum(harm for name, harm in self._harms(at).items() if name in shared)

    def _side_effects(self, at: Likeness) -> list[str]:
        harms, facts = self._harms(at), []
        if at.has_copies or "copies" in harms:  # DINOv2 alone misses too many copies to say that there is none.
            facts.append("copies a picture" if at.has_copies else "copies no picture")
        if (lost := harms.get("following")) is not None:  # The base itself may hardly follow them.
            how = "less well than" if lost > TOLERANCE else "nearly as well as" if lost > MARGIN else "no worse than"
            facts.append(f"follows prompts {how} the base")
        if (bleed := harms.get("bleed")) is not None:
            facts.append(f"bleeds by {bleed:.2f}" if bleed >= MARGIN else "does not bleed")
        return facts

    def _drawback(self, last: Likeness, best: Likeness) -> str:
        """Names what the last step loses most by."""
        if self.goal == "likeness" and last.has_copies:
            return "copies a picture"
        words = {
            "copies": "copies more" if best.has_copies else "copies a picture",
            "following": f"follows prompts less ({last.following or 0:z.2f} against {best.following or 0:z.2f})",
            "bleed": f"bleeds by {last.bleed or 0:.2f}",
        }
        before = self._harms(best) if self.goal != "likeness" else {}
        losses = {
            words[name]: WEIGHT * (now - before[name]) for name, now in self._harms(last).items() if name in before
        }
        if self.goal != "style" and last.score is not None and best.score is not None:
            losses[f"has a likeness of only {last.score:z.2f}"] = best.score - last.score
        losses["is not clearly better"] = MARGIN
        return max(losses, key=losses.__getitem__)


def can_stop_early(samples: Samples, steps: int) -> bool:
    """Says whether a run has a round of previews to recommend, and `patience` more, before its last step."""
    return 0 < samples.patience < (steps - 1) // samples.every


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
