"""Scoring a round of previews on several seeds."""

import os
import signal
from statistics import fmean

import pytest

from tests.engine import ranks
from tests.engine.inference.test_likeness import samples, scorer  # noqa: F401
from tinct_core.engine.inference.previews import SEED_STRIDE, Previews
from tinct_core.runs.recommendation import Ranking
from tinct_core.runs.run import Report
from tinct_core.system.errors import Stopped

pytestmark = pytest.mark.export(False)


def beaten_at_step_2(rank, patch=setattr):
    patch(Ranking, "is_beaten", lambda _, at: at.step == 2)


@pytest.fixture
def scored(train, scorer, monkeypatch):  # noqa: F811
    beaten_at_step_2(0, monkeypatch.setattr)

    def scored(seeds=2, steps=2, **job):
        previews = samples(scorer) | {"prompts": ["sks toy"], "class_prompts": ["toy"], "seeds": seeds}
        return train(samples=previews, train={"steps": steps, "learning_rate": 0.02}, **job).read(Report)

    return scored


def test_scores_are_the_mean_over_seeds_also_after_a_pause_between_them(train, scored, monkeypatch):
    whole = scored().likeness
    assert [at.seeds for at in whole] == [2, 2, 1]
    assert len(list(train.run.samples.iterdir())) == 3 * 2
    bases = [scored(seeds=1, steps=1, seed=seed) for seed in (0, SEED_STRIDE)]
    each = [report.likeness[0].score for report in bases]
    assert abs(each[0] - each[1]) > 1e-3
    assert whole[0].score == pytest.approx(fmean(each), abs=1e-4)

    def pause(previews, step, prompts, should_stop, repeat):
        if (step, repeat) == (1, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        ranks.before(Previews, "generate", pause, patch.setattr)
        with pytest.raises(Stopped, match="during the previews of step 1"):
            scored(into="run")
    assert train.run.read(Report).likeness == whole[:1]
    assert scored(into="run").likeness == whole


def test_a_further_seed_that_fails_leaves_the_scores_of_the_earlier_ones(scored, monkeypatch):
    def fail(previews, step, prompts, should_stop, repeat):
        if repeat == 1:
            raise RuntimeError("broken")

    ranks.before(Previews, "generate", fail, monkeypatch.setattr)
    report = scored(seeds=3, steps=1)
    assert ([at.seeds for at in report.likeness], report.failed_previews) == ([1, 1], [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_ranks_draw_the_same_seeds_as_one_device(scored, in_ranks, strategy):
    alone = scored().likeness
    in_ranks(beaten_at_step_2)
    together = scored(hardware={"devices": 2, "strategy": strategy}).likeness
    assert [dict(at) for at in together] == [pytest.approx(dict(at), abs=1e-3) for at in alone]
