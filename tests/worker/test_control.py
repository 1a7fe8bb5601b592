"""Tests real workers on a real Redis: several machines, pausing, stopping, freezing and hanging."""

import re
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.service import alive, descendants, running, send
from tests.support import wait_for
from tests.web.queued import Stage
from tinct_core.config.job_file import parse_job
from tinct_core.engine.tasks.train import execute
from tinct_core.planner.disk import DiskShortage
from tinct_core.queue.snapshot import QueueSnapshot
from tinct_core.queue.task_queue import submit_sampling
from tinct_core.queue.tasks import SampleRequest
from tinct_core.runs.run import Report, Run
from tinct_core.system.files import locked
from tinct_worker import dispatch
from tinct_worker.devices import describe_machine
from tinct_worker.supervisor import RESERVE_BYTES

FOREVER = 10**6


def wait_for_checkpoint(run, step):
    wait_for(lambda: run.newest_checkpoint() >= step or run.state.status == "failed", 180)
    assert run.state.error is None


def wait_for_status(run, status, seconds=180):
    wait_for(lambda: run.state.status not in ("queued", "running"), seconds)
    assert (run.state.status, run.state.error) == (status, None), run.log_file.read_text()


def process_tree(worker):
    return [psutil.Process(worker.pid), *descendants(worker)]


@pytest.mark.exhaustive  # It starts four engines with their ranks, which takes a minute.
def test_a_job_on_two_machines_gets_both_or_neither_and_resumes_when_one_is_killed(queue, start_worker, job, unbroken):
    equals_unbroken = unbroken(job(40, hardware={"devices": 2}))
    run, first = queue.submit(parse_job(job(40, hardware={"machines": 2}))), start_worker(1, OMP_NUM_THREADS="1")
    wait_for(lambda: "only 1 such worker" in queue.view(run).waiting_for)
    assert not running(first, "tinct-engine")

    second = start_worker(1)
    wait_for_checkpoint(run, 6)
    assert len(set(queue.view(run).workers)) == 2
    engines = running(first, "tinct-engine") + running(second, "tinct-engine")
    second.kill()
    # Not `is_waiting`: while the dead worker is still remembered, the job may be placed on it again at once.
    wait_for(lambda: run.state.interruptions == 1, 20)
    assert (len(engines), alive(engines)) == (2, [])

    start_worker(1)
    wait_for_status(run, "succeeded")
    assert ("Resuming after step" in run.log_file.read_text(), run.read(Report).world_size) == (True, 2)
    assert equals_unbroken(run.path)


def test_pause_a_stopped_worker_and_a_new_length_lose_no_step(queue, start_worker, job, unbroken):
    fields = job(1000)
    fields["train"]["checkpoint_every"] = FOREVER
    run, worker = queue.submit(parse_job(fields)), start_worker()

    def steps_done():
        return len(list(run.metrics()))

    wait_for(steps_done)
    assert queue.view(queue.stop(run.id, "pause")).stage == "pausing"
    wait_for_status(run, "paused")
    paused_at = steps_done()
    assert run.newest_checkpoint() == queue.view(run).step == paused_at
    assert (running(worker, "tinct-engine"), QueueSnapshot.now(queue.jobs, queue.machines).job_by_device) == (
        [],
        {},
    )

    queue.resume(run.id, {"gradient_checkpointing": False})
    wait_for(lambda: steps_done() > paused_at)
    processes = process_tree(worker)
    worker.terminate()
    assert (worker.wait(60), alive(processes)) == (0, [])
    assert (run.state.is_waiting, run.state.interruptions, run.newest_checkpoint()) == (True, 0, steps_done())

    queue.stop(run.id, "pause")
    queue.extend(run.id, {"steps": (steps := steps_done() + 2)})
    start_worker()
    wait_for_status(run, "succeeded")
    assert unbroken(job(steps))(run.path)


@pytest.mark.exhaustive  # It waits out the watchdog and the grace period, which takes a minute.
def test_a_hung_rank_is_noticed_and_a_cancel_ends_one_that_ignores_sigterm(queue, start_worker, job):
    """A stopped process neither joins a collective nor heeds SIGTERM."""
    worker = start_worker(TINCT_STALL_SECONDS="10")
    run, waiting = queue.submit(parse_job(job(FOREVER, hardware={"devices": 2}))), queue.submit(parse_job(job(FOREVER)))
    wait_for_checkpoint(run, 3)
    first = running(worker, "tinct-rank")
    stalls = run.state.stalls  # On a busy machine a slow start may have counted as one, which doubles the timeout.
    timeout = 10 * 2**stalls
    first[1].suspend()
    wait_for(lambda: run.state.stalls > stalls, 3 * timeout)
    assert (f"no progress for {timeout} s while training" in run.log_file.read_text(), alive(first)) == (True, [])

    wait_for_checkpoint(run, run.newest_checkpoint() + 3)
    processes = [*running(worker, "tinct-engine"), *(ranks := running(worker, "tinct-rank"))]
    assert all(run.lock_file.name in str(rank.open_files()) for rank in ranks)
    ranks[1].suspend()
    started = time.monotonic()
    queue.stop(run.id, "cancel")
    while waiting.state.is_waiting:
        assert time.monotonic() - started < 30
        time.sleep(0.01)
    assert (alive(processes), run.state.status) == ([], "cancelled")


def test_a_frozen_machine_keeps_its_job_and_one_whose_locks_lapsed_writes_nothing_more(
    queue, start_worker, job, unbroken
):
    run, frozen = queue.submit(parse_job(job(60))), start_worker()
    wait_for_checkpoint(run, 6)
    [engine], processes = running(frozen, "tinct-engine"), process_tree(frozen)
    send(processes, signal.SIGSTOP)
    [name] = queue.view(run).workers
    other = start_worker()
    wait_for(lambda: name in (queue.view(run).waiting_for or ""), 30)
    assert (running(other, "tinct-engine"), len(queue.snapshot().machines)) == ([], 1)

    # This is what happens when a file server gives up on a client: the lock is free, but its holder is alive.
    (run.path / ".exports.lock").unlink(missing_ok=True)
    run.lock_file.unlink()
    wait_for_checkpoint(run, run.newest_checkpoint() + 12)
    send(successors := running(other, "tinct-engine"), signal.SIGSTOP)
    wait_for(lambda: successors[0].status() == psutil.STATUS_STOPPED)
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*") if path.is_file()}
    progress = (heartbeat := run.path / "progress.json").read_bytes()
    engine.resume()  # Only the engine is resumed, so that it must stop by itself and not by its supervisor.
    wait_for(lambda: not alive([engine]), 30)
    written = {path for path in run.path.rglob("*") if path.is_file() and path.stat().st_mtime_ns != before.get(path)}
    assert {path for path in written if run.scratch not in path.parents} <= {run.log_file, heartbeat}
    assert heartbeat.read_bytes() == progress  # It may have been touched.

    send([*processes, *successors], signal.SIGCONT)
    wait_for_status(run, "succeeded")
    assert unbroken(job(60))(run.path)


def test_a_job_that_gives_way_is_stopped_and_started_again_after_the_task(queue, start_worker, job, fake_engine):
    run = queue.submit(parse_job(job(3)))
    code = "'/task-' in sys.argv[-2] or (print('up', flush=True), __import__('signal').pause()); os._exit(0)"
    start_worker(1, **fake_engine(code))
    wait_for(lambda: "\nup" in run.log_file.read_text())
    Stage.save(run, 1)
    wait_for_status(queue.go_ahead(submit_sampling(queue, run, SampleRequest(prompt="a dog")).id), "succeeded")
    wait_for(lambda: run.log_file.read_text().count("\nup") == 2)
    assert (run.state.status, run.state.interruptions) == ("running", 0)


@pytest.mark.exhaustive  # It starts three engines.
def test_training_that_gives_way_to_a_try_ends_with_the_same_weights(queue, start_worker, job, unbroken):
    run, worker = queue.submit(parse_job(job(50))), start_worker(1)
    wait_for_checkpoint(run, 3)
    send(engines := running(worker, "tinct-engine"), signal.SIGSTOP)  # Or it might finish meanwhile.
    task = queue.go_ahead(submit_sampling(queue, run, SampleRequest(prompt="a dog", steps=1, pictures=1)).id)
    send(engines, signal.SIGCONT)
    wait_for_status(task, "succeeded")
    assert run.newest_checkpoint() < 50
    wait_for_status(run, "succeeded")
    assert (run.state.interruptions, run.log_file.read_text().count("Starting on")) == (0, 2)
    assert unbroken(job(50))(run.path)


def test_a_job_whose_engine_lacks_disk_space_waits_for_that_much(queue, start_worker, job, fake_engine):
    short, other = (queue.submit(parse_job(job(3))) for _ in "12")
    note = (
        f"open({str(short.record_file(DiskShortage))!r}, 'w').write({DiskShortage(needed=10**18).model_dump_json()!r})"
    )
    start_worker(1, **fake_engine(f"{short.id!r} in sys.argv[-2] and {note}; os._exit(1)"))
    wait_for(lambda: other.state.status == "failed")
    assert (short.state.is_waiting, short.state.interruptions, short.state.error) == (True, 0, None)
    wait_for(lambda: "room on the disk: it needs 1,000,000,000.0 GB" in queue.view(short).waiting_for)
    assert short.state.needs.disk > 10**18 + RESERVE_BYTES  # Or its own start would take the room that it waited for.


@pytest.mark.parametrize(
    ("code", "cause", "starts"),
    [
        ("print('it broke', flush=True); os._exit(1)", "status 1 and no verified model; its log ends: it broke", 1),
        ("os._exit(0)", "status 0 and no verified model", 1),
        ("os.kill(os.getpid(), 9)", "interrupted 5 times in a row.*ran out of memory", 5),
    ],
    ids=["exits 1", "exits 0 with no file", "is killed each time"],
)
def test_an_engine_that_gives_no_model_fails_the_job_with_the_cause(
    queue, start_worker, job, fake_engine, code, cause, starts
):
    run = queue.submit(parse_job(job(3)))
    start_worker(1, **fake_engine(code))
    wait_for(lambda: run.state.status == "failed")
    assert re.search(cause, queue.view(run).error)
    assert run.log_file.read_text().count("Starting on") == starts


def test_a_process_that_left_the_engines_session_is_ended_before_the_devices_are_free(
    queue, start_worker, job, fake_engine, tmp_path
):
    note = tmp_path / "pid"
    code = (
        "import subprocess; stray = subprocess.Popen(['sleep', '600'], start_new_session=True); "
        f"open({str(note)!r}, 'w').write(str(stray.pid)); os._exit(1)"
    )
    run = queue.submit(parse_job(job(3)))
    start_worker(1, **fake_engine(code))
    wait_for(lambda: run.state.status == "failed")
    assert not psutil.pid_exists(int(note.read_text()))


def test_jobs_start_in_their_order_and_one_that_cannot_run_blocks_none(queue, start_worker, job, fake_engine, tmp_path):
    too_large = queue.submit(parse_job(job(3, hardware={"devices": 3})))
    runs = [queue.submit(parse_job(job(3, hardware={"devices": devices}))) for devices in (1, 2, 1, 2)]
    queue.move(runs[3].id, 1)
    queue.stop(runs[2].id, "pause")
    order = tmp_path / "order"
    start_worker(**fake_engine(f"print(sys.argv[-2], file=open({str(order)!r}, 'a'), flush=True); os._exit(1)"))
    wait_for(lambda: runs[1].state.status == "failed")
    assert order.read_text().split() == [str(runs[index].path) for index in (3, 0, 1)]
    assert queue.view(too_large).waiting_for == "a worker with 3 devices; the largest has 2"


def test_a_job_that_cannot_be_taken_up_says_why_and_holds_up_no_other(queue, start_worker, job, fake_engine):
    in_use, damaged = (queue.submit(parse_job(job(3))) for _ in "12")
    damaged.record_file(Report).write_text("")
    with in_use.lock():
        start_worker(1, **fake_engine("os._exit(3)"))
        wait_for(lambda: damaged.state.status == "failed")
    assert ("`tinct train`" in in_use.state.error, "status 3" in damaged.state.error) == (True, True)


def test_a_delivery_that_redis_lost_is_made_again(queue, job, monkeypatch):
    run, dispatcher = queue.submit(parse_job(job(3))), dispatch.Dispatcher(queue.jobs, queue.redis)
    run.resolve_gpu_defaults([])
    monkeypatch.setattr(dispatch, "SECONDS_TO_CLAIM", 0)
    tokens = []
    for _ in range(2):
        queue.machines.announce(describe_machine("box", [], 1))
        dispatcher.place()
        [delivery] = dispatch.rq_queue(queue.redis, "box").jobs
        tokens.append(delivery.args[1])
        queue.redis.flushall()
        dispatcher.recover()
        with locked(run.path / ".state.lock", wait=False):
            dispatcher.recover()  # A frozen holder of one job's lock must not freeze the worker.
        dispatcher.recover()
    assert (len(set(tokens)), run.state.is_waiting, run.state.interruptions) == (2, True, 0)


def test_on_a_full_disk_the_job_says_what_it_needs_and_the_others_wait(small_disk, queue, start_worker, job, unbroken):
    disk = small_disk("runs", 24)
    run, next_one = (queue.submit(parse_job(job(steps))) for steps in (30, 3))
    start_worker(1)
    wait_for_checkpoint(run, 3)
    with (disk / "filler").open("wb", buffering=0) as filler:
        while run.state.status == "running":  # This also fills the space that a failed checkpoint frees.
            with suppress(OSError):
                filler.write(bytes(2**16))
    whole = run.newest_checkpoint()
    assert re.match(rf"The disk is full: .* a checkpoint takes \d.* step {whole} is whole", run.state.error)
    assert queue.view(run).error_kind == "disk_full"
    wait_for(lambda: queue.view(next_one).waiting_for == "room on the disk, which is full")

    (disk / "filler").unlink()
    queue.stop(next_one.id, "cancel")
    execute(Run(run.path), queue.settings)
    assert f"Resuming after step {whole}" in run.log_file.read_text()
    assert unbroken(job(30))(run.path)
