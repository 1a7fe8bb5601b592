"""The self-test's trials of bf16 weights and of the fused backward pass."""

import pytest

from tests.support import cases
from tinct_core.engine.optim import piecewise
from tinct_core.engine.parallel.fused_backward import FusedBackward
from tinct_core.engine.tasks.self_test.__main__ import run_trial
from tinct_core.engine.tasks.self_test.small_base import save_pictures, save_small_base

FAULTS = {
    "bf16_weights": (piecewise, "round_stochastically_", lambda values, bits: values.bfloat16().float()),
    "fused_backward": (FusedBackward, "_gradient_factor", lambda *_: None),
}


# That they pass is also part of the whole self-test's test.
@pytest.mark.parametrize(
    ("trial", "status"),
    cases([(trial, status) for trial in FAULTS for status in ("passed", "failed")], lambda _, end: end == "failed"),
)
def test_a_trial_passes_unless_a_fault_is_planted(trial, status, tmp_path, monkeypatch):
    save_small_base(tmp_path / "base")
    save_pictures(tmp_path / "pictures")
    if status == "failed":
        monkeypatch.setattr(*FAULTS[trial])
    result = run_trial(trial, tmp_path)
    assert (result.status, "from the plain one" in result.detail) == (status, True), result
