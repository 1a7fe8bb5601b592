"""Checks that the plan promises only what will happen."""

import pytest
from huggingface_hub import constants


@pytest.mark.parametrize(
    ("scorer", "is_offline", "expected"),
    [
        ("a/cached", True, "steps, and recommends the best checkpoint by them."),
        ("a/other", True, "no checkpoint is recommended, since a/other is not cached, and HF_HUB_OFFLINE is set."),
        ("a/other", False, "If their scorer, a/other, can be downloaded, it recommends the best checkpoint by them."),
        ("/nowhere", False, "no checkpoint is recommended, since /nowhere holds no model.safetensors."),
        ("none", False, " steps."),
    ],
)
def test_scores_are_promised_only_if_the_scorer_is_here(prepare, tmp_path, monkeypatch, scorer, is_offline, expected):
    repository = tmp_path / "hub" / "models--a--cached"
    for name, content in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/model.safetensors": ""}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    prepared = prepare(samples={"prompts": ["a"], "scorer": scorer})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert next(line for line in prepared.check().summary if line.startswith("Draws")).endswith(expected)


@pytest.mark.parametrize(
    ("goal", "is_offline", "expected"),
    [
        ("subject", False, ["not scored for likeness, since", "Downloads google/siglip-base-patch16-224 (815 MB)"]),
        ("style", True, ["and recommends the best checkpoint", "Cannot check that prompts are still followed"]),
    ],
)
def test_each_scorer_is_promised_on_its_own(prepare, tmp_path, monkeypatch, goal, is_offline, expected):
    prepared = prepare(samples={"prompts": ["on a beach"], "scorer": "/nowhere", "goal": goal})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    summary = " ".join(prepared.check().summary)
    assert [words for words in expected if words not in summary] == []


@pytest.mark.parametrize(("every", "can_stop"), [(33, True), (34, False), (100, False)])
def test_early_stopping_is_promised_only_with_enough_rounds(prepare, every, can_stop):
    check = prepare(train={"steps": 100}, samples={"prompts": ["a"], "every": every, "patience": 2}).check()
    assert any(line.startswith("Stops early") for line in check.summary) == can_stop
    assert any(warning.endswith("Set samples.every to 33 or less.") for warning in check.warnings) != can_stop
