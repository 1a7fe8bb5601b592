"""Tests the self-test of a real worker, whose two GPUs exist only in a mock of NVML."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.service import alive, running
from tests.support import wait_for
from tinct_core.doctor.self_test import device_lock, reserved
from tinct_core.queue.snapshot import QueueSnapshot
from tinct_core.queue.state import Requirements, State
from tinct_core.queue.views import worker_views
from tinct_core.system.files import locked

SITE = """
import sys
if {"worker", "tinct_worker.self_test"} & set(sys.orig_argv):
    import pynvml
    from tests.self_tests import DRIVER, STAND_IN
    from tinct_core.doctor import trials
    vars(pynvml).update(DRIVER)
    trials.ENGINE = [sys.executable, "-c", STAND_IN]
"""


@pytest.fixture
def start(start_worker, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    paths = [tmp_path, Path(__file__).parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("TINCT_WARM_START", "0")
    return lambda **faults: start_worker(
        PYTHONPATH=os.pathsep.join(map(str, paths)), FAULTS=json.dumps(faults), NOTES=str(tmp_path / "notes")
    )


def devices(queue):
    return [device for worker in worker_views(queue.snapshot()) for device in worker.devices]


def starts_a_job(queue):
    state = State.model_construct(status="queued", needs=Requirements(), attempt=None)
    return bool(QueueSnapshot({"job": state}, queue.machines.present()).placement.starts)


def test_a_worker_tests_its_gpus_once_takes_no_job_meanwhile_and_can_be_stopped(start, queue, settings, tmp_path):
    notes = tmp_path / "notes"
    worker = start(compile="wait")
    assert [device.testing for device in wait_for(lambda: devices(queue))] == [True, True]
    wait_for(lambda: notes.exists() and notes.read_text().count("compile") == 2)
    assert not starts_a_job(queue)
    with pytest.raises(BlockingIOError), locked(device_lock(settings, "GPU-b"), wait=False):
        pass
    testers = running(worker, "self_test") + running(worker, "FAULTS")
    worker.send_signal(signal.SIGTERM)
    assert (worker.wait(60), len(testers), alive(testers)) == (0, 3, [])

    worker = start(**{"fp8@GPU-a": "crash"})
    wait_for(lambda: [device.testing for device in devices(queue)] == [False, False])
    assert [device.failed_paths for device in devices(queue)] == [["fp8"], []]
    assert queue.machines.present()[0].device_specs["GPU-b"].rate == 5e12
    assert starts_a_job(queue)
    worker.send_signal(signal.SIGTERM)
    worker.wait(60)

    notes.unlink()
    start()
    assert [device.testing for device in wait_for(lambda: devices(queue))] == [False, False]
    with reserved(settings, "GPU-b", wait=True):  # As `tinct doctor` does.
        wait_for(lambda: [device.testing for device in devices(queue)] == [False, True])
    assert not notes.exists()


def test_a_worker_without_a_gpu_tests_nothing(start_worker, queue, settings):
    worker = start_worker(1)
    assert not wait_for(lambda: devices(queue))[0].testing
    assert not running(worker, "self_test")
