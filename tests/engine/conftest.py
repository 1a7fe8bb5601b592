"""The fixtures of the engine's tests: the device that they train on, and small training runs."""

import functools
import itertools
import os

import pytest
import torch

from tests.engine import ranks
from tests.support import small_job
from tinct_core.config.job_file import parse_job
from tinct_core.engine.tasks import launcher
from tinct_core.engine.tasks import train as train_task
from tinct_core.engine.tasks.train import execute
from tinct_core.engine.training import prediction_type
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run

HAS_CUDA = torch.cuda.is_available()
REFERENCES = {}
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture(autouse=True)
def _device(request, settings, monkeypatch):
    """Tests marked `gpu` get CUDA. All others train on the CPU, also on a machine with a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(launcher, "rank_processes", lambda: ranks.WARM)
    elif not HAS_CUDA:
        pytest.skip("needs a CUDA GPU")
    elif VISIBLE is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)


@pytest.fixture
def in_ranks(monkeypatch):
    """`in_ranks(function, *arguments)` has each rank call `function(rank, *arguments)` before it starts."""

    def install(function, *arguments):
        monkeypatch.setattr(launcher, "run_rank", functools.partial(ranks.run_after, function, arguments))

    return install


@pytest.fixture
def train(request, tmp_path, bases, photos, settings, monkeypatch):
    """Trains a small job in this process, as `tinct train` does. `train.run` is the last run, even a failed one.

    A test marked `export(False)` is spared the export. A job with no `model` table is spared the probe of the
    prediction type, which test_prediction.py shows to change nothing for the tiny bases.
    """
    numbers = itertools.count()
    if not request.node.get_closest_marker("export", pytest.mark.export(True)).args[0]:
        monkeypatch.setattr(train_task, "_export", lambda *_: None)

    def train(family="sd15", into=None, **changes):
        job = parse_job(small_job(bases(family), photos, **changes))
        folder = tmp_path / (into or f"run-{next(numbers)}")
        with (
            open_run(job, folder, FileAccess(settings, submitted=False)) as (train.run, _),
            monkeypatch.context() as patch,
        ):
            if "model" not in changes and not request.node.get_closest_marker("gpu"):
                patch.setattr(prediction_type, "_probe", lambda context: None)
            execute(train.run, settings)
        return train.run

    return train


@pytest.fixture
def reference(request, train):
    """`reference(job)` is the run of these arguments of `train`, trained once for a file's tests. Only read it."""

    def reference(job):
        if (key := (request.path, repr(job))) not in REFERENCES:
            REFERENCES[key] = train(**job)
        return REFERENCES[key]

    return reference
