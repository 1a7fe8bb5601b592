"""Tests new lengths, going ahead, and what jobs that wait or fail say, over REST and with no worker."""

import errno
import json
import re
import shutil
from types import SimpleNamespace
from typing import get_args
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from tests.support import small_job, write_job
from tests.web.queued import Stage
from tests.web.support import JOBS, problems
from tinct_cli import main
from tinct_core.config.job_file import parse_job
from tinct_core.config.overrides import changed_job
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.remedies import REMEDIES
from tinct_core.runs.run import Progress
from tinct_core.submission import prepare
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.errors import FailureKind
from tinct_core.system.files import MIN_FREE_BYTES


@pytest.fixture
def stage(app, bases, photos):
    return Stage(app.state.queue, bases("sd15"), photos)


@pytest.fixture
def post(api):
    return lambda run, action, **body: api.post(f"{JOBS}/{run.id}/{action}", json=body or None)


def test_a_length_is_corrected_to_any_from_the_steps_that_are_done(stage, post):
    stage.add_machine(1)
    run, other = stage.submit(train={"steps": 300, "checkpoint_every": 30, "warmup_steps": 500}), stage.submit()
    stage.place()
    assert post(run, "extend", steps=400).status_code == 409
    stage.finish(run)
    assert "already has 300" in problems(post(run, "extend", steps=300))["steps"]
    assert "either steps or epochs" in problems(post(run, "extend", steps=9, epochs=9))["body"]
    assert post(run, "extend", steps=400_000).json()["position"] == 2

    # Taken back before it starts, the extension leaves the job as it was, and needs no worker.
    assert post(run, "extend", steps=300).json().items() >= {"status": "succeeded", "verified": True}.items()
    post(run, "extend", steps=400_000)
    post(run, "move", position=1)
    assert post(run, "extend", epochs=160).json().items() >= {"steps": 400, "position": 1}.items()
    post(run, "extend", steps=400_000)

    assert stage.place() == [run.id]
    stage.save(run, 330)
    run.write(Progress(stage="training", step=350))
    run.samples.mkdir()
    for step in (330, 345):
        (run.samples / f"step-{step:06d}-00.png").touch()
    stage.end(run, "failed")
    assert re.match("330 steps are done.* of step 300 is kept", problems(post(run, "extend", steps=300))["steps"])
    assert "is kept" not in problems(post(run, "extend", steps=310))["steps"]
    assert post(run, "extend", steps=340).json().items() >= {"status": "queued", "step": 330, "position": 1}.items()
    assert [path.name for path in run.samples.iterdir()] == ["step-000330-00.png"]
    assert post(run, "extend", steps=330).json()["status"] == "queued"  # It is left to export.
    assert (stage.queue.jobs.get(run.id).job.train.checkpoint_every, other.state.is_waiting) == (30, True)
    assert "The run ends after 340 of its 500 warm-up steps." in run.log_file.read_text()


def test_a_new_length_says_what_it_does_to_a_decaying_learning_rate(stage, post):
    def said(steps):
        run.log_file.write_text("")
        post(run, "extend", steps=steps).raise_for_status()
        return run.log_file.read_text()

    stage.add_machine(1)
    run = stage.submit(train={"steps": 200, "schedule": "cosine"})
    assert "schedule" not in said(300)  # Nothing is trained yet.
    stage.place()
    stage.finish(run := stage.queue.jobs.get(run.id))
    assert "learning rate jumps after step 300" in said(400_000)
    assert "schedule" not in said(300)
    said(400_000)
    stage.save(run, 330)
    assert "ends before its cosine schedule" in said(330)
    with open_run(changed_job(run.job, {"train": {"steps": 500}}), run.path, stage.queue.access) as (_, warnings):
        assert "learning rate jumps after step 330" in warnings[0]


def test_an_extension_that_a_full_disk_cut_short_can_be_asked_for_again(stage, post, monkeypatch):
    stage.add_machine(1)
    run = stage.submit()
    stage.place()
    stage.finish(run)
    with monkeypatch.context() as patch:
        patch.setattr(SubmittedRun, "_write_state", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        assert post(run, "extend", steps=900).status_code == 507
    assert post(run, "extend", steps=900).json().items() >= {"status": "queued", "steps": 900}.items()


def test_intervals_that_came_from_a_mistaken_length_follow_the_corrected_one(stage, post):
    samples = {"prompts": ["a dog"]}
    run = stage.submit(train={"steps": 400_000, "checkpoint_every": 40_000}, samples=samples)
    meant = stage.submit(train={"steps": 400, "checkpoint_every": 40}, samples=samples)
    assert run.job.samples != meant.job.samples
    post(run, "extend", steps=400)
    corrected = stage.queue.jobs.get(run.id)
    assert corrected.job_file.read_text() == meant.job_file.read_text()
    assert (corrected.request(), run.state.needs) == (meant.request(), meant.state.needs)


def test_a_task_goes_ahead_by_stopping_only_the_smallest_job_which_is_next_after_it(stage, post):
    stage.add_machine(3)
    older = stage.submit()
    stage.queue.stop(older.id, "pause")
    small, large = stage.submit(), stage.submit(hardware={"devices": 2})
    assert stage.place() == [small.id, large.id]
    stage.queue.resume(older.id)
    stage.save(large, 1)
    first, second = stage.try_out(large), stage.try_out(large)
    assert (post(older, "go-ahead").status_code, stage.queue.view(first).can_go_ahead) == (409, True)

    assert post(first, "go-ahead").json().items() >= {"position": 1, "can_go_ahead": False}.items()
    post(second, "go-ahead")  # The device that is being freed serves both.
    assert [stage.queue.view(run).stage == "pausing" for run in (small, large)] == [True, False]
    stage.end(small, "stopped")
    assert "went ahead of it" in stage.queue.view(small).waiting_for
    for task in (second, first):
        assert stage.place() == [task.id]
        assert post(task, "go-ahead").status_code == 409
        stage.end(task, "done")
    assert stage.place(claim=False) == [small.id]
    assert (small.state.interruptions, small.state.is_stopping) == (0, False)
    post(third := stage.try_out(large), "go-ahead")  # No supervisor has the job yet, so it gives way at once.
    assert stage.place() == [third.id]


@pytest.mark.parametrize(("request_", "status"), [("pause", "paused"), ("cancel", "cancelled")])
def test_a_users_own_stop_wins_over_giving_way(stage, post, request_, status):
    stage.add_machine(1)
    run = stage.submit()
    stage.place()
    stage.save(run, 1)
    post(task := stage.try_out(run), "go-ahead")
    with run.changing_state() as state:
        state.request_stop(request_)
    stage.end(run, "stopped")
    assert (run.state.status, stage.place()) == (status, [task.id])


def test_jobs_wait_for_disk_space_say_how_much_and_block_nothing_that_fits(stage, monkeypatch):
    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
        stage.queue.wake_workers()

    stage.add_machine(2)
    large, small = stage.submit(method={"rank": 512}, hardware={"devices": 2}), stage.submit()
    stage.save(large, 1)
    task, needed = stage.try_out(large), large.state.needs.disk
    assert needed > MIN_FREE_BYTES + 10**6 > small.state.needs.disk > 0
    leave(needed - 10**6)
    assert stage.queue.view(large).waiting_for == (
        f"room on the disk: it needs {needed / 1e6:.1f} MB free, which is 1.0 MB more than there is"
    )
    assert stage.place() == [small.id, task.id]
    for run in (small, task):
        stage.end(run, "done")
    leave(needed)
    assert stage.place() == [large.id]
    leave(needed - 10**6)  # It has written some of that itself.
    stage.end(large, "stopped")
    assert stage.place() == [large.id]


def test_a_state_of_an_earlier_release_has_no_disk_need(stage):
    stage.add_machine(1)
    run = stage.submit()
    stored = json.loads((file := run.path / "state.json").read_text())
    del stored["needs"]["disk"], stored["gives_way_to"]
    file.write_text(json.dumps(stored))
    assert (run.state.needs.disk, stage.place()) == (0, [run.id])


def test_a_job_too_large_for_the_workers_is_warned_of_and_names_its_fix(stage, api, post, bases, photos):
    def warnings(**hardware):
        return " ".join(
            api.post(f"{JOBS}/check", json=small_job(bases("sd15"), photos, hardware=hardware)).json()["warnings"]
        )

    assert "will wait" not in warnings(devices=4)  # With no worker, nothing is known of their size.
    stage.add_machine(2)
    assert "will wait" not in warnings(devices=2)
    assert "4 devices; the largest has 2. To run it here, set hardware.devices = 2." in warnings(devices=4)
    assert "set hardware.machines = 1." in warnings(machines=3)
    run = stage.submit(hardware={"devices": 4, "machines": 2})
    fix = api.get(f"{JOBS}/{run.id}").json()["hardware_fix"]
    assert fix == {"devices": 2, "machines": 1}
    assert post(run, "resume", hardware=fix).json()["hardware_fix"] is None
    assert stage.place() == [run.id]


def test_a_check_on_a_machine_with_too_few_gpus_warns(bases, photos, settings, monkeypatch):
    monkeypatch.setattr(prepare, "visible_gpus", lambda: ["a GPU"])
    job = parse_job(small_job(bases("sd15"), photos, hardware={"devices": 4}))
    warnings = prepare.prepare_job(job, FileAccess(settings, submitted=False)).warnings
    assert "This machine has only 1 GPU. To train here, set hardware.devices = 1." in warnings


def test_the_commands_name_the_next_command_and_it_works(site, bases, photos, tmp_path):
    def tinct(*arguments):
        result = CliRunner().invoke(main.app, arguments, env={"TINCT_SERVER": site.url, "TINCT_TOKEN": site.token})
        assert result.exit_code == 0, result.exception
        return result.output

    def follow_advice(output):
        return tinct(*re.search(r"\(try: tinct (.*)\)", output)[1].split())

    stage = Stage(site.app.state.queue, bases("sd15"), photos)
    stage.add_machine(1)
    job_file = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos, hardware={"devices": 4}))
    follow_advice(tinct("submit", str(job_file)))
    [run] = map(stage.queue.jobs.get, stage.place())
    stage.save(run, 1)
    stage.try_out(run)
    follow_advice(tinct("queue"))
    assert run.state.is_stopping
    stage.end(run, "failed", "The disk is full.")
    assert follow_advice(tinct("jobs")).startswith("queued")


@pytest.mark.parametrize(
    ("kind", "of_a_job", "of_a_task"),
    [(None, ["resume"], ["resume"]), ("nan", ["clone"], ["delete"]), ("model_files", ["resume", "clone"], ["resume"])],
)
def test_a_failure_has_the_remedies_of_its_kind_whatever_its_words(stage, kind, of_a_job, of_a_task):
    stage.add_machine(2)
    stage.save(run := stage.submit(), 1)
    task = stage.try_out(run)
    stage.place()
    for failed in (run, task):
        stage.fail(failed, "It broke on “Nothing was trained.png”.", kind)
    assert [stage.queue.view(failed).remedies for failed in (run, task)] == [of_a_job, of_a_task]

    stage.queue.resume(run.id)
    stage.place()
    stage.end(run, "failed", "Another process is using the run's folder.")
    assert stage.queue.view(run).remedies == ["resume"]


def test_every_kind_of_failure_has_remedies():
    assert set(REMEDIES) == {None, *get_args(FailureKind)}
