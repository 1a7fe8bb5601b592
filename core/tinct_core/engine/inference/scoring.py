"""Scores a round of previews by every metric that works, and keeps scores apart that do not compare."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tinct_core.engine.inference.metrics import METRICS, LikenessMetric, Metric, Pictures
from tinct_core.engine.parallel.context import RankContext
from tinct_core.runs.likeness import EarlierScores, Likeness, pooled, scoring_options
from tinct_core.runs.recommendation import Ranking
from tinct_core.runs.run import Report
from tinct_core.system.errors import Stopped

log = logging.getLogger(__name__)


class Scorer:
    """Scores each round of previews. A metric that fails warns once and is turned off, and all else goes on."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self._to_load = [kind for kind in METRICS if kind.applies_to(context.run)]
        self._metrics: dict[type[Metric], Metric] = {}
        self._round: list[Likeness] = []
        """The scores of the current round, for each seed so far."""

    @property
    def can_score_bleed(self) -> bool:
        return LikenessMetric in self._metrics

    def load(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Loads the metrics that are not loaded yet. A download shows its progress, and ends if `should_stop`."""
        reporter, is_downloading = self._context.reporter, False

        def waiting(share_done: float | None) -> None:
            nonlocal is_downloading
            reporter.heartbeat()
            if share_done is not None:
                if not is_downloading:
                    reporter.stage("downloading a scorer")
                is_downloading = True
                reporter.advance(share_done)
            if should_stop():
                raise Stopped

        with suppress(Stopped):
            for kind in list(self._to_load):
                with self._turning_off_on_error(kind):
                    self._metrics[kind] = kind(self._context, waiting)
                self._to_load.remove(kind)
        if is_downloading:
            reporter.stage("training")

    def score(self, step: int, pictures: Pictures) -> bool:
        """Scores one seed's pictures: those of the prompts, and then any of the class prompts.

        Returns whether a further seed could change the recommendation.
        """
        count, scores = len(self._context.run.job.samples.prompts), dict[str, float]()
        for kind, metric in list(self._metrics.items()):
            with self._turning_off_on_error(kind):
                values = metric(step, pictures[:count], pictures[count:])
                if not all(map(math.isfinite, values.values())):
                    raise FloatingPointError("the scorer gave NaN")
                scores |= {field: round(value, 4) for field, value in values.items()}
        if not scores:
            return False
        self._round.append(Likeness.model_validate({"step": step, **scores}))
        return not self._ranking().is_beaten(pooled(self._round))

    def finish_round(self) -> None:
        """Reports the scores of the round's seeds together. Until then, nothing of the round is stored."""
        if self._round:
            self._context.reporter.scored(self._ranking().combined(self._round))
        self._round = []

    def _ranking(self) -> Ranking:
        """Ranks the steps before this round's. A resumed run may have old scores of step 0, which it draws again."""
        run, step = self._context.run, self._round[0].step
        return Ranking([at for at in run.read(Report).likeness if at.step < step], run.job.samples.goal)

    @contextmanager
    def _turning_off_on_error(self, kind: type[Metric]) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            self._metrics.pop(kind, None)
            cause = str(error).partition("\n")[0]
            log.warning("Previews are not scored for %s, and training goes on. %s", kind.title, cause)
            if kind.error_field:
                self._context.reporter.report(**{kind.error_field: cause})


def set_aside_outdated_scores(context: RankContext, steps_done: int) -> None:
    """Starts the scores anew if the run resumes with previews or scorers other than those that gave them."""
    report, options = context.run.read(Report), scoring_options(context.run.job.samples)
    changed = [f"samples.{name}" for name, value in options.items() if report.scored_with.get(name, value) != value]
    if changed and steps_done and report.likeness:
        log.warning("The scores start anew, since they depend on what has changed: %s.", ", ".join(changed))
        earlier = [*report.earlier_scores, EarlierScores(likeness=report.likeness, recommended=report.recommended)]
        context.reporter.report(scored_with=options, earlier_scores=earlier, likeness=[], recommended=None)
    else:
        context.reporter.report(scored_with=report.scored_with | options)
