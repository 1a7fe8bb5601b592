"""Tests that a job forked from a worker's warm engine is treated as one started from cold, whatever befalls that."""

import signal

import psutil
import pytest

from tests.service import alive, running
from tests.support import wait_for
from tinct_core.config.job_file import parse_job

WAITS = "print('up', os.getpid(), flush=True); __import__('signal').pause()"


def engines_of(run):
    return [int(line.split()[1]) for line in run.log_file.read_text().splitlines() if line.startswith("up ")]


def test_a_running_job_outlives_the_warm_engine_which_is_started_again(queue, start_worker, job, fake_engine):
    run, later = (queue.submit(parse_job(job(3))) for _ in "12")
    worker = start_worker(1, **fake_engine(WAITS))
    engine = psutil.Process(*wait_for(lambda: engines_of(run)))
    assert run.lock_file.name in str(engine.open_files())
    (keeper := engine.parent()).parent().kill()
    [server] = wait_for(lambda: set(running(worker, "warm_start")) - {engine, keeper})
    assert (alive([engine]), run.state.interruptions) == ([engine], 0)

    queue.stop(run.id, "pause")
    second = psutil.Process(*wait_for(lambda: engines_of(later)))
    assert (run.state.status, alive([engine]), second.parents()[1]) == ("paused", [], server)

    second.parent().kill()
    wait_for(lambda: len(engines_of(later)) == 2)
    assert (alive([second]), later.state.interruptions) == ([], 1)

    processes = running(worker, "warm_start")
    worker.send_signal(signal.SIGKILL)
    wait_for(lambda: not alive(processes))


@pytest.mark.parametrize("setting", ["1", pytest.param("0", marks=pytest.mark.exhaustive)])
def test_without_a_warm_engine_a_job_starts_from_cold(queue, start_worker, job, fake_engine, tmp_path, setting):
    run = queue.submit(parse_job(job(3)))
    fails_while_a_job_waits = f"__import__('select').select([int(sys.orig_argv[-1])], [], []); os._exit({setting})"
    start_worker(1, TINCT_WARM_START=setting, **fake_engine(WAITS, importing=fails_while_a_job_waits))
    engine = psutil.Process(*wait_for(lambda: engines_of(run)))
    assert "tinct_core.engine" in engine.cmdline()
    assert run.lock_file.name in str(engine.open_files())


def test_a_job_that_waits_for_the_imports_can_be_cancelled(queue, start_worker, job, fake_engine):
    run = queue.submit(parse_job(job(3)))
    start_worker(1, **fake_engine(WAITS, importing="__import__('signal').pause()"))
    wait_for(lambda: "Starting on" in run.log_file.read_text())
    queue.stop(run.id, "cancel")
    wait_for(lambda: run.state.status == "cancelled", 30)
    assert not engines_of(run)
