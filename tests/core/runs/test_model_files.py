"""What happens to a model when another takes its place."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from tests.exports import plant_export
from tinct_core.runs import export_storage
from tinct_core.runs.export_storage import new_export
from tinct_core.runs.model_files import exports_of
from tinct_core.runs.run import ATTEMPT, ExportRecord, Run
from tinct_core.system.files import write_text


def deliver(run, *arguments, **options):
    with new_export(run, run.output, run.scratch) as folder:
        plant_export(folder, *arguments, **options)
    return [(export.name, export.step, export.dtype, export.check) for export in exports_of(run)]


def test_only_the_same_model_checked_as_well_takes_a_models_place(tmp_path):
    run = Run(tmp_path)
    plant_export(run.exports / "step-000005", 5, probed=False)
    assert deliver(run, 5) == deliver(run, 5)
    half, full = ("step-000005", 5, "fp16", "verified"), ("step-000005-fp32", 5, "fp32", "verified")
    assert deliver(run, 5, "fp32") == [half, ("output", 5, "fp32", "verified")]
    assert deliver(run, 5, "fp32", problems=["wrong"]) == [half, full, ("output", 5, "fp32", "failed")]
    assert deliver(run, 5, "fp32") == [half, full, ("output", 5, "fp32", "verified")]
    assert deliver(run, 9, name="renamed") == [half, full, ("output", 9, "fp16", "verified")]
    assert deliver(run, 9)[2] == ("step-000009", 9, "fp16", "verified")
    deliver(run, 9, value=2)  # Other weights at that step, as after training it again on another schedule.
    assert [name for name, *_ in deliver(run, 9, value=3)[2:]] == [
        "step-000009",
        "step-000009-fp16",
        "step-000009-fp16-2",
        "output",
    ]


@pytest.mark.parametrize(("has_card", "step", "check"), [(True, 5, "verified"), (False, 0, "failed")])
def test_an_earlier_releases_output_is_kept_under_the_step_that_its_card_gives(tmp_path, has_card, step, check):
    run = Run(tmp_path)
    plant_export(run.output, 5)
    for name in [ExportRecord.FILE] + ["README.md"] * (not has_card):
        (run.output / name).unlink()
    assert deliver(run, 9)[0] == (f"step-{step:06d}", step, "fp16", check)


def test_an_attempt_that_wakes_up_superseded_leaves_its_successors_model_in_place(tmp_path, monkeypatch):
    run, lock = Run(tmp_path), export_storage._lock
    delivered = deliver(run, 5)

    def superseded_meanwhile(run, holder):
        shutil.rmtree(run.scratch)
        monkeypatch.setenv(ATTEMPT, "an earlier token")
        return lock(run, holder)

    monkeypatch.setattr(export_storage, "_lock", superseded_meanwhile)
    monkeypatch.setattr(os, "_exit", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        deliver(run, 5)
    assert [export.name for export in exports_of(run)] == [name for name, *_ in delivered]


@pytest.mark.parametrize("fatal", range(4))
def test_a_crash_at_any_rename_leaves_the_delivered_model(tmp_path, monkeypatch, fatal):
    run, rename, count = Run(tmp_path), Path.rename, itertools.count()
    plant_export(run.exports / "step-000005", 5, probed=False)
    deliver(run, 5)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *paths: rename(*paths) if next(count) < fatal else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            deliver(run, 9)
    assert (5, "verified") in [(export.step, export.check) for export in exports_of(run)]
    assert deliver(run, 9) == [("step-000005", 5, "fp16", "verified"), ("output", 9, "fp16", "verified")]


def test_the_lock_is_taken_from_a_frozen_engine_only_once_it_is_superseded(tmp_path, monkeypatch):
    def hand_to(token):
        write_text(tmp_path / "state.json", json.dumps({"attempt": {"token": token}}))

    run = Run(tmp_path)
    plant_export(run.exports / "step-000001", 1)
    monkeypatch.setattr(export_storage, "SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setenv(ATTEMPT, "frozen")
    hand_to("frozen")
    with ThreadPoolExecutor() as pool, export_storage._lock(run, run):
        deleting = pool.submit(export_storage.delete_export, run, "step-000001")
        assert wait([deleting], 0.1).not_done
        hand_to("successor")
        assert deleting.result(30) > 0
        monkeypatch.setenv(ATTEMPT, "successor")
        assert pool.submit(deliver, run, 5).result(30) == [("output", 5, "fp16", "verified")]
