"""Exporting, listing and deleting a job's model files over REST and with the commands."""

import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.exports import finished_job, plant_export
from tests.service import upload
from tests.support import small_job, wait_for
from tests.web.support import JOBS, problems
from tinct_cli.main import app as commands
from tinct_core.queue import export_tasks
from tinct_core.queue.machines import Device, Machine
from tinct_core.queue.placement import place_jobs
from tinct_core.queue.state import Requirements
from tinct_web.api import exports

MACHINE = Machine(name="a", kind="cpu", devices=[Device(id="cpu-a-0", name="CPU")])


@pytest.fixture
def run(queue, bases, photos):
    return finished_job(queue, bases, photos)


def end(task, status, error=None, kind=None):
    with task.changing_state() as state:
        state.status, state.error, state.error_kind = status, error, kind


def tinct(server, *arguments):
    environment = {"TINCT_SERVER": server.url, "TINCT_TOKEN": server.token}
    return CliRunner().invoke(commands, list(map(str, arguments)), env=environment, catch_exceptions=False)


def test_an_export_starts_beside_a_training_and_ahead_of_the_queue_but_one_at_a_time():
    waiting = {"job": Requirements(), "first": Requirements(devices=0), "second": Requirements(devices=0)}
    placement = place_jobs(waiting, [MACHINE], taken={"cpu-a-0"})
    assert (list(placement.starts), placement.waits["second"]) == (["first"], "another export to end")


def test_files_are_listed_with_their_check_and_stay_until_they_are_deleted(api, run):
    job = f"{JOBS}/{run.id}"
    assert [
        (step["step"], step["has_checkpoint"], step["verified"], [export["check"] for export in step["exports"]])
        for step in api.get(f"{job}/checkpoints").json()
    ] == [(1, False, False, ["read back"]), (2, True, False, ["read back"]), (3, True, True, ["verified"])]
    plant_export(run.exports / "step-000003-fp32", 3, "fp32")
    names = zipfile.ZipFile(io.BytesIO(api.get(f"{job}/exports/step-000003-fp32.zip").content)).namelist()
    assert "model-step-3-fp32/model.safetensors" in names
    file = api.get(f"{job}/artifacts/exports/step-000003-fp32/model.safetensors")
    assert "model-step-3-fp32.safetensors" in file.headers["Content-Disposition"]

    statuses = {"step-000001": 204, "step-000007": 404, "%2e%2e": 404, "x" * 999: 404, "output": 409}
    assert {name: api.delete(f"{job}/exports/{name}").status_code for name in statuses} == statuses
    assert [item["name"] for item in api.get(f"{job}/exports").json()["items"]] == [
        "step-000002",
        "step-000003-fp32",
        "output",
    ]


def test_asking_again_gives_the_same_task_until_that_has_failed_or_its_files_are_gone(api, queue, run):
    def ask(**body):
        return api.post(f"{JOBS}/{run.id}/exports", json=body)

    task = ask(dtype="fp32").json()
    assert (task["status"], task["export"]) == ("queued", {"checkpoint": 3, "dtype": "fp32"})
    assert ask(checkpoint=3, dtype="fp32").json()["id"] == task["id"]
    assert api.get(f"{JOBS}/{run.id}/tries").json()["items"] == []
    refused = api.delete(f"{JOBS}/{run.id}")
    assert (refused.status_code, "export" in refused.json()["detail"]) == (409, True)
    assert (list(problems(ask(dtype="fp8"))), ask(checkpoint=1).status_code) == (["dtype"], 404)

    end(queue.jobs.get(task["id"]), "failed", "no luck")
    second = ask(dtype="fp32").json()["id"]
    assert [task.id for task in queue.jobs.tasks_of(run.id)] == [second] != [task["id"]]
    end(queue.jobs.get(second), "succeeded")
    plant_export(run.exports / "step-000003-fp32", 3, "fp32")
    assert ask(dtype="fp32").json()["id"] == second
    api.delete(f"{JOBS}/{run.id}/exports/step-000003-fp32")
    assert ask(dtype="fp32").json()["status"] == "queued"


def test_with_no_worker_or_no_room_the_waiting_route_answers(api, queue, run, monkeypatch):
    def export(step, **body):
        return api.post(f"{JOBS}/{run.id}/checkpoints/{step}/export", json=body or None)

    for step in (1, 2):
        assert export(step).json()[-1]["path"] == f"exports/step-00000{step}/model.safetensors"
    assert (queue.jobs.tasks_of(run.id), export(0).status_code, export(9).status_code) == ([], 404, 404)
    with monkeypatch.context() as patch:
        patch.setattr(export_tasks, "free_bytes", lambda _: 0)
        assert export(3, dtype="fp32").status_code == 507
    monkeypatch.setattr(exports, "SECONDS_WITHOUT_A_WORKER", 0)
    answer = export(3, dtype="fp32")
    [task] = queue.jobs.tasks_of(run.id)
    assert (answer.status_code, "a worker; none is running" in answer.text, task.id in answer.text) == (409, True, True)


def test_many_waiting_requests_share_one_task_and_hold_no_thread(site, queue, run, monkeypatch):
    waiting = []
    monkeypatch.setattr(type(queue.machines), "present", lambda _: [MACHINE])
    monkeypatch.setattr(exports, "POLL_SECONDS", 0.2)
    start = exports._Waiter.__init__
    monkeypatch.setattr(exports._Waiter, "__init__", lambda *arguments: waiting.append(start(*arguments)))

    def answers(count, finish):
        waiting.clear()
        with ThreadPoolExecutor(count) as threads:
            sent = [threads.submit(site.api.post, f"{JOBS}/{run.id}/checkpoints/2/export") for _ in range(count)]
            wait_for(lambda: len(waiting) == count)  # There are only 40 request threads.
            assert site.api.get("/healthz").status_code == 200
            [task] = queue.jobs.tasks_of(run.id)
            finish(task)
        [answer] = {(request.result().status_code, request.result().text) for request in sent}
        return answer

    def succeed(task):
        plant_export(run.exports / "step-000002", 2)
        end(task, "succeeded")

    assert answers(1, lambda task: end(task, "failed", "It is damaged.")) == (500, '{"detail":"It is damaged."}')
    assert answers(1, lambda task: end(task, "failed", "No room.", "disk_full"))[0] == 507
    assert answers(1, lambda task: queue.stop(task.id, "cancel"))[0] == 409
    assert answers(1, queue.jobs.remove)[0] == 404
    status, files = answers(45, succeed)
    assert (status, "exports/step-000002/model.safetensors" in files) == (200, True)


def test_the_commands_list_and_delete_files_and_say_their_check(site, run, tmp_path):
    assert "read back" in tinct(site, "download", run.id, "exports/step-000001", "-o", tmp_path / "one").stderr
    assert tinct(site, "download", run.id, "-o", tmp_path / "last").stderr == ""
    rows = tinct(site, "exports", run.id, "--delete", "step-000001").stdout.splitlines()[1:]
    assert [row.split() for row in rows] == [
        ["step-000002", "2", "fp16", "0", "kB", "read", "back"],
        ["output", "3", "fp16", "0", "kB", "verified"],
    ]
    assert tinct(site, "exports", run.path, "--delete", "step-000002").stdout.count("\n") == 2


@pytest.mark.exhaustive
def test_a_worker_exports_while_the_job_holds_its_only_device(server, bases, photos):
    options = {"steps": 10**6, "checkpoint_every": 5, "keep_checkpoints": 1000}
    id = server.submit(small_job(bases("sd15"), upload(server.api, photos), train=options))
    try:
        server.wait_for_step(id, 6)
        server.api.post(f"{JOBS}/{id}/exports", json={"checkpoint": 5, "dtype": "fp32"})
        engine = wait_for(lambda: server.running("/runs/task-"))[0]
        wait_for(lambda: Path(f"/proc/{engine.pid}/oom_score_adj").read_text() == "1000\n")
        printed = tinct(server, "export", id, "--step", 5, "--dtype", "fp32")
        assert printed.stdout.split()[-1] == "exports/step-000005-fp32/model.safetensors"
        assert server.job(id)["status"] == "running"
    finally:
        server.api.post(f"{JOBS}/{id}/cancel")
        wait_for(lambda: server.job(id)["status"] == "cancelled")
    first, second, *_ = server.api.get(f"{JOBS}/{id}/exports").json()["items"]
    assert [(item["dtype"], item["check"]) for item in (first, second)] == [("fp16", "read back"), ("fp32", "verified")]
    assert server.api.delete(f"{JOBS}/{id}").status_code == 204
