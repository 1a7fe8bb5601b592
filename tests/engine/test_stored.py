"""What each released format stored still opens. `tests/stored/format-N` is a home that its release wrote."""

import shutil
import tomllib
from pathlib import Path

import pytest

from tests.engine.weights import column
from tinct_core.access import Access
from tinct_core.datasets import Datasets
from tinct_core.engine.stages import execute
from tinct_core.jobfile import parse_job
from tinct_core.jobs import Jobs
from tinct_core.resume import open_run

# What that release gave when it went on to step 5 itself.
GRADIENT_NORMS = [0.02237593, 0.03732299, 0.03918486, 0.04581898, 0.06095886]


@pytest.fixture
def home(settings, bases):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", settings.home)
    for file in (*settings.home.glob("runs/*/job.toml"), *settings.home.glob("runs/*/manifest.json")):
        file.write_text(file.read_text().replace("/BASE", str(bases("sd15"))))
    return settings


def test_a_queued_run_and_its_data_set_open(home):
    [run], [dataset] = Jobs(home).all(), Datasets(home).all()
    assert (run.view().name, run.view().step, dataset.name) == ("toy", 2, "toys")
    assert [image.file for image in Datasets(home).read(dataset.id).images] == ["10_toy/a.jpg", "2_cat/b.jpg"]
    execute(run, home)
    assert run.view().verified


@pytest.mark.parametrize("written_by", ["tinct", "the user"])
def test_a_run_goes_on_as_it_would_have_then(home, written_by):
    """Its folders' numbers were no repeats, and its long caption was cut."""
    [stored] = Jobs(home).all()
    fields = tomllib.loads(stored.job_file.read_text())
    fields["train"]["steps"] = 5
    if written_by == "the user":
        del fields["data"][0]["repeats"], fields["hardware"], fields["output"]
    with open_run(parse_job(fields), stored.path, Access(home, submitted=False)) as (run, _):
        execute(run, home)
    assert column(run, "grad_norm") == pytest.approx(GRADIENT_NORMS, rel=1e-4)
