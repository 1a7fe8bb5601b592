"""Tests that requests and a worker's rounds touch few files, however many jobs there are and however long they are."""

import builtins
import io
import json
import os
from contextlib import contextmanager

import pytest

from tests.core.queue.planting import plant
from tests.web.support import JOBS
from tinct_core.runs import curves
from tinct_core.runs.run import Run
from tinct_core.uploads.datasets.store import Datasets
from tinct_web.ui.page import Query
from tinct_web.ui.pages.jobs import JobsPage
from tinct_worker.dispatch import Dispatcher

COUNT = 600


@contextmanager
def touching(root):
    """Yields the set of the folders in `root` within which a file is opened or examined during the block."""
    folders = set()

    def recording(function):
        def record(path, *arguments, **options):
            if str(path).startswith(f"{root}/"):
                folders.add(str(path).removeprefix(f"{root}/").partition("/")[0])
            return function(path, *arguments, **options)

        return record

    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((builtins, "open"), (io, "open"), (os, "stat"), (os, "access")):
            patch.setattr(module, name, recording(getattr(module, name)))
        yield folders


def jobs_page(queue, query):
    return JobsPage(queue, Datasets(queue.settings)).template_values(Query(json.dumps({"query": query})))


def test_no_request_and_no_round_of_a_worker_reads_the_history_or_the_whole_queue(api, queue):
    root, dispatcher = queue.jobs.root, Dispatcher(queue.jobs, queue.redis)
    ended = [plant(root, number, status="succeeded") for number in range(COUNT)]
    waiting = [plant(root, COUNT + number) for number in range(COUNT)]
    tasks = [plant(root, number, subject=id, status="succeeded") for number, id in enumerate(ended)]
    assert api.get(JOBS).json()["total"] == len(queue.jobs.ids()) == 2 * COUNT

    def get(route):
        return api.get(route).raise_for_status()

    checks = {
        "a move": lambda: api.post(f"{JOBS}/{waiting[-1]}/move", json={"position": 1}).json()["position"] == 1,
        "a job": lambda: get(f"{JOBS}/{waiting[-2]}").json()["position"] == COUNT,
        "a page": lambda: get(f"{JOBS}?limit=5&offset=900").json()["items"][0]["id"] == ended[299],
        "a filter": lambda: get(f"{JOBS}?status=succeeded&search=JOB-59").json()["total"] == 11,
        "the queue": lambda: get("/api/v1/queue?limit=1&offset=1").json()["items"][0]["id"] == waiting[0],
        "the gauges": lambda: f'tinct_jobs{{status="queued"}} {COUNT}' in get("/metrics").text,
        "events": lambda: "succeeded" in get(f"{JOBS}/{ended[1]}/events").text,
        "tasks": lambda: [task.id for task in queue.jobs.tasks_of(ended[7])] == [tasks[7]],
        "a deletion": lambda: api.delete(f"{JOBS}/{ended[0]}").is_success and not (root / tasks[0]).exists(),
        "the Jobs page": lambda: jobs_page(queue, "page=3")["history"].total == COUNT - 1,
        "a worker's round": lambda: (dispatcher.recover(), dispatcher.place()),
    }
    for name, check in checks.items():
        with touching(root) as folders:
            assert check(), name
        assert 0 < len(folders) < COUNT / 3, name


def test_a_page_number_past_the_end_shows_the_last_page(queue):
    ids = [plant(queue.jobs.root, number, status="failed") for number in range(22)]
    assert [job.id for job in jobs_page(queue, "page=99")["history"].items] == [ids[1], ids[0]]


def test_the_metrics_after_a_step_are_found_without_reading_the_others(api, queue, monkeypatch):
    def after(step):
        return [row["step"] for row in api.get(f"{JOBS}/{id}/metrics?after={step}").json()]

    id = plant(queue.jobs.root, 0)
    assert after(0) == []
    lines = [json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in range(1, 2001)]
    lines[999] = '\0\0{"st\n'
    Run(queue.jobs.root / id).metrics_file.write_text("".join(lines) + '{"step": 20')
    for step in (0, 1, 998, 999, 1000, 1001, 1999, 2000, 5000):
        assert after(step) == [later for later in range(step + 1, 2001) if later != 1000]

    rows, read = curves._rows, []
    monkeypatch.setattr(curves, "_rows", lambda lines: rows(read.extend(lines) or lines))
    assert (len(after(1990)), 10 <= len(read) < 50) == (10, True)
