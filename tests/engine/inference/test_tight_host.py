"""Previews and the sheet of strengths on a host with little memory free."""

import os
import signal
from pathlib import Path

import pytest

from tests.engine import ranks
from tests.support import usually
from tinct_core.engine.inference import previews, sampling
from tinct_core.engine.model.family import Family
from tinct_core.engine.tasks import sample
from tinct_core.runs.previews import sheet_file
from tinct_core.runs.run import Progress, Report

SAMPLES = {"prompts": ["a", "b"], "class_prompts": [], "steps": 1, "every": 1, "strengths": [0.5]}
SHEET_PROCESS = sample._sheet_process


def sheet_process_that_is_killed(*arguments):
    def as_the_kernel_would(*_):
        if Path("/proc/self/oom_score_adj").read_text() == "1000\n":
            os.kill(os.getpid(), signal.SIGKILL)

    ranks.before(sample, "_draw", as_the_kernel_would)
    SHEET_PROCESS(*arguments)


@pytest.mark.parametrize("is_killed", usually([False, True], True))
def test_the_sheet_is_drawn_apart_and_its_end_does_not_fail_the_job(train, monkeypatch, is_killed):
    ranks.with_scores(0, [0.1, 0.5], monkeypatch.setattr)
    monkeypatch.setattr(sample, "free_host_memory", lambda: 2**20)
    if is_killed:
        monkeypatch.setattr(sample, "_sheet_process", sheet_process_that_is_killed)
    run = train(train={"steps": 1}, samples=SAMPLES)
    assert (run.read(Report).verified, run.read(Progress).stage) == (True, "done")
    assert sheet_file(run, 1, 0.5, 1).exists() != is_killed
    assert ("could not be drawn at other strengths" in run.log_file.read_text()) == is_killed


@pytest.mark.export(False)
def test_a_cpu_draws_one_at_a_time_and_in_tiles_if_no_more_would_fit(train, monkeypatch):
    batches, tiles = [], []
    monkeypatch.setattr(previews, "free_host_memory", lambda: 1)
    monkeypatch.setattr(sampling, "free_host_memory", lambda: 40**2 * sampling.BYTES_TO_DECODE_A_PIXEL)
    ranks.before(previews, "denoise", lambda _, text, *__: batches.append(len(text["mask"]) - 1), monkeypatch.setattr)
    ranks.before(Family, "tiled_vae", lambda _, side: tiles.append(side), monkeypatch.setattr)
    run = train(train={"steps": 1}, samples=SAMPLES | {"scorer": "none"})
    assert (batches, tiles, run.read(Report).failed_previews) == ([1] * 4, [32] * 4, [])
