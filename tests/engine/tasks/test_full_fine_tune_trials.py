"""The self-test's trials of bf16 weights and of the fused backward pass."""

import pytest

from tinct_core.engine.optim import piecewise
from tinct_core.engine.parallel.fused_backward import FusedBackward
from tinct_core.engine.tasks.self_test.__main__ import run_trial
from tinct_core.engine.tasks.self_test.small_base import save_pictures, save_small_base

FAULTS = {
    "bf16_weights": (piecewise, "round_stochastically_", lambda values, bits: values.bfloat16().float()),
    "fused_backward": (FusedBackward, "_gradient_factor", lambda *_: None),
}


@pytest.mark.exhaustive  # The whole self-test's test shows that they pass.
@pytest.mark.parametrize("status", ["passed", "failed"])
@pytest.mark.parametrize("trial", FAULTS)
def test_a_trial_passes_unless_a_fault_is_planted(trial, status, tmp_path, monkeypatch):
    save_small_base(tmp_path / "base")
    save_pictures(tmp_path / "pictures")
    if status == "failed":
        monkeypatch.setattr(*FAULTS[trial])
    result = run_trial(trial, tmp_path)
    assert (result.status, "from the plain one" in result.detail) == (status, True), result
