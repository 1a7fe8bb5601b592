"""Which step is recommended and why, and the prompts that the scores need."""

import random
from types import SimpleNamespace

import pytest

from tests.support import small_job
from tinct_core.config.job_file import parse_job
from tinct_core.runs.likeness import Likeness, scoring_options
from tinct_core.runs.preview_prompts import default_class_prompts, prompts_to_follow, texts_to_tell_apart
from tinct_core.runs.recommendation import Ranking

FIELDS = ("score", "copies", "following", "bleed")
BASE, GOOD = (0.2, 0, 0.9, 0), (0.6, 0, 0.9, 0.1)


def ranking(goal, rows, fields=FIELDS):
    return Ranking([Likeness(step=step, **dict(zip(fields, row, strict=True))) for step, row in enumerate(rows)], goal)


def best_step(ranked):
    return ranked.best and ranked.best.step


@pytest.mark.parametrize(
    ("scores", "step"),
    [
        ([], None),
        ([(0.3, 0.4), (0.3, 0.4), (0.2, 0.3)], None),
        ([(0.1, 0.2), (0.5, 0.6), (0.7, 0.8), (0.6, 0.7)], 2),
        ([(0.1, 0.2), (0.7, 0.8), (0.705, 0.8)], 1),
        ([(0.1, 0.2), (0.6, 0.8), (0.8, 0.95), (0.9, 0.99)], 1),
        ([(0.1, 0.2), (0.8, 0.95), (0.9, 0.99)], 1),
        ([(0.1, 0.2), (0.8, 0.95), (0.7, 0.85)], 2),
    ],
    ids=["none", "no gain", "the peak", "a tie goes to the earlier", "copies", "only copies", "a copy gives way"],
)
def test_by_likeness_alone(scores, step):
    assert best_step(ranking("likeness", scores, ("score", "copying"))) == step


@pytest.mark.parametrize(
    ("goal", "last", "step", "words"),
    [
        ("subject", (0.7, 0, 0.9, 0.15), 2, "0.70 against the base's 0.20, copies no picture, follows prompts no"),
        ("subject", (0.7, 0, 0.8, -0.01), 2, "follows prompts nearly as well as the base and does not bleed."),
        ("subject", (0.7, 0.33, 0.9, 0.1), 1, "while step 2 copies a picture."),
        ("subject", (0.7, 0, 0.5, 0.1), 1, "while step 2 follows prompts less (0.50 against 0.90)."),
        ("subject", (0.7, 0, 0.9, 0.4), 1, "bleeds by 0.10, while step 2 bleeds by 0.40."),
        ("subject", (0.5, 0, 0.9, 0.1), 1, "while step 2 has a likeness of only 0.50."),
        ("subject", (0.605, 0, 0.9, 0.1), 1, "while step 2 is not clearly better."),
        ("subject", (0.59, 0, None, None), 1, "Step 1 is"),
        ("style", (0.1, 0, 0.8, 0.9), 2, "Likeness means little for a style, so step 2"),
        ("style", (0.9, 0, 0.5, 0), 1, "while step 2 follows prompts less"),
        ("style", (0.9, 0.33, 0.9, 0), 1, "while step 2 copies a picture."),
    ],
)
def test_each_score_can_decide_and_is_named(goal, last, step, words):
    ranked = ranking(goal, [BASE, GOOD, last])
    assert best_step(ranked) == step
    assert words in ranked.reason()


def test_without_likeness_a_subject_goes_by_the_other_models_score_or_not_at_all():
    ranked = ranking("subject", [(0, 0.9), (0, 0.9), (0, 0.85), (0, 0.2)], ("copies", "following"))
    assert (best_step(ranked), ranked.reason().startswith("Likeness could not be scored, so step 2")) == (2, True)
    assert best_step(ranking("subject", [(0,), (0,)], ("copies",))) is None


def test_only_the_test_for_copies_can_say_that_there_is_none():
    ranked = ranking("likeness", [(0.1, 0.1), (0.89, 0.89)], ("score", "copying"))
    assert ranked.reason() == "Step 1 is recommended: it has a likeness of 0.89 against the base's 0.10."


def test_only_rounds_in_a_row_that_are_clearly_worse_count():
    worse, level = (0.6, 0, 0.9, 0.3), (0.595, 0, 0.9, 0.1)
    assert ranking("subject", [BASE, BASE, BASE]).rounds_worse() == 0
    assert ranking("subject", [BASE, GOOD, worse, level]).rounds_worse() == 0
    ranked = ranking("subject", [BASE, GOOD, worse, level, worse, worse])
    assert (ranked.rounds_worse(), ranked.rounds_worse(after_step=4)) == (2, 1)


@pytest.mark.parametrize("goal", ["subject", "style", "likeness"])
def test_a_step_that_was_passed_over_is_never_wanted_again(goal):
    rng = random.Random(0)
    for _ in range(100):
        rows = [[rng.choice([None, 0, rng.random(), rng.random()]) for _ in FIELDS] for _ in range(6)]
        for end in range(1, len(rows)):
            now = ranking(goal, rows[: end + 1])
            assert best_step(now) in (best_step(ranking(goal, rows[:end])), end)
            assert now.reason().endswith(".")


def job_with(trigger, prompts, prior=None, **samples):
    fields = small_job("/base", "/data", samples={"prompts": prompts, **samples}, prior=prior)
    return parse_job(fields | {"data": [{"path": "/data", "trigger": trigger}]})


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (job_with("sks dog", ["a cat", "a SKS dog", "sks dog, wet", "sks dog, dry"]), ["a dog", "dog, wet"]),
        (job_with("sks", ["sks, a dog", "sks", "asks"]), ["a dog"]),
        (job_with("sks", ["a photo of sks"]), []),
        (job_with(None, ["a sks dog"], prior={"prompt": "a photo of a dog"}), ["a photo of a dog"]),
        (job_with("Bella", ["Bella asleep"], prior={"kind": "output", "prompt": "dog"}), ["dog asleep"]),
        (job_with("zwx style", ["a cat in zwx style"], goal="style"), []),
        (job_with("sks dog", ["sks dog"], scorer="none"), []),
    ],
)
def test_the_default_class_prompts(job, expected):
    assert default_class_prompts(job) == expected


def test_the_prompt_scorer_gets_only_prompts_that_ask_for_something_and_no_trigger():
    job = job_with("sks dog", ["a photo of sks dog", "sks dog on a sofa", "sks dog on a beach"])
    pictures = [SimpleNamespace(caption=caption) for caption in ("sks dog on a sofa", "sks dog, {wet|dry}", "a photo")]
    assert prompts_to_follow(job, pictures) == {2: "dog on a beach"}
    assert texts_to_tell_apart(job, pictures) == [
        "a photo of dog",
        "dog on a sofa",
        "dog on a beach",
        "dog",
        "dog, wet",
    ]
    assert prompts_to_follow(job_with("sks", ["sks on a beach"]), [SimpleNamespace(caption="sks")]) == {}


@pytest.mark.parametrize(
    ("change", "is_changed"),
    [({"prompts": ["b"]}, True), ({"size": 256}, True), ({"every": 7}, False), ({"scorer": "none"}, False)],
)
def test_only_what_changes_a_score_sets_the_earlier_ones_aside(change, is_changed):
    samples = {"prompts": ["a"], "prompt_scorer": "owner/clip"}
    before, after = (scoring_options(job_with("sks", **options).samples) for options in (samples, samples | change))
    assert (not after.items() <= before.items()) == is_changed


def test_seeds_are_averaged_but_for_the_closest_pair_and_a_scorer_that_failed_meanwhile():
    first = Likeness(step=1, score=0.5, copying=0.9, match=0.8, copies=0.2, following=0.7)
    second = Likeness(step=1, score=0.6, copying=0.7, match=0.4, copies=0)
    expected = Likeness(step=1, score=0.55, copying=0.9, match=0.8, copies=0.1, following=0.7, seeds=2, spread=0.1414)
    assert Ranking([], "subject").combined([first, second]) == expected
    assert Ranking([], "subject").combined([first]) == first


@pytest.mark.parametrize(
    ("score", "seeds", "spread", "goal", "is_beaten"),
    [
        (0.4, 1, 0.05, "subject", False),
        (0.38, 1, 0.05, "subject", True),
        (0.4, 2, 0.05, "subject", True),
        (0.9, 2, 0.05, "subject", False),
        (0.1, 1, 0, "subject", False),
        (0.1, 1, 0.05, "style", False),
    ],
)
def test_a_step_is_beaten_once_it_is_two_standard_errors_behind(score, seeds, spread, goal, is_beaten):
    ranking = Ranking([Likeness(step=1, score=0.5, seeds=4, spread=spread)], goal)
    assert ranking.is_beaten(Likeness(step=2, score=score, seeds=seeds)) == is_beaten
