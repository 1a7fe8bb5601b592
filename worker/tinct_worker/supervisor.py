"""One attempt at one job: claim it, run the engine, and record how that ended."""

import os
import signal
import subprocess
from contextlib import ExitStack

from tinct_core.errors import Lost, NotFound
from tinct_core.jobs import State, SubmittedRun
from tinct_core.processes import SignalFlag, describe_signal, python_module, spawn, stop, without_secrets
from tinct_core.queue import JobQueue, interrupt
from tinct_core.runs import Progress, Report
from tinct_core.settings import Settings
from tinct_core.tail import last_lines
from tinct_worker.devices import VARIABLE, Reservation, reserve

POLL_SECONDS = 0.2
SECONDS_TO_CANCEL = 15
SECONDS_TO_CHECKPOINT = 100


def supervise(id: str) -> None:
    """What RQ runs, in a process forked for the job. SIGTERM makes it checkpoint the job and put it back."""
    shutdown = SignalFlag()
    signal.signal(signal.SIGTERM, lambda *_: shutdown.set())
    queue = JobQueue(Settings.from_environment())
    with ExitStack() as stack:
        try:
            run = queue.jobs.get(id)
            lock = stack.enter_context(run.lock())
        except (NotFound, FileNotFoundError, BlockingIOError):
            return  # Deleted since, or another process has it.
        devices, needed = os.environ[VARIABLE].split(","), run.job.hardware.devices

        def keep_waiting() -> bool:
            return run.state.status == "queued" and not shutdown.wait(POLL_SECONDS)

        reservation = stack.enter_context(reserve(queue.settings, devices, min(needed, len(devices)), keep_waiting))
        with run.changing_state() as state:
            if state.status != "queued" or reservation is None:
                return
            if needed > len(devices):
                state.status = "failed"
                state.error = f"hardware.devices is {needed}, but the worker has {len(devices)}; lower it."
                return
            run.write(run.read(Report).model_copy(update={"error": None}))
            run.write(run.read(Progress).model_copy(update={"stage": "starting", "seconds_left": None}))
            state.status = "running"

        exit_code = _run_engine(run, lock, reservation, shutdown)
        with run.changing_state() as state:
            _conclude(run, state, exit_code, shutting_down=shutdown.is_set())
    if state.status == "queued":
        queue.deliver(run, first=True)


def _run_engine(run: SubmittedRun, lock: int, reservation: Reservation, shutdown: SignalFlag) -> int:
    environment = without_secrets() | reservation.environment
    with run.log_file.open("ab") as log:
        # The engine shares the locks, so the run and its devices stay locked for as long as it lives.
        command = python_module("tinct_core.engine", run.path)
        engine = spawn(
            command, env=environment, stdout=log, stderr=subprocess.STDOUT, pass_fds=[lock, *reservation.locks]
        )
    grace = SECONDS_TO_CANCEL
    try:
        while engine.poll() is None and not run.state.cancel_requested:
            if shutdown.wait(POLL_SECONDS):
                grace = SECONDS_TO_CHECKPOINT
                break
    finally:
        stop(engine, grace)
    return engine.returncode


def _conclude(run: SubmittedRun, state: State, exit_code: int, *, shutting_down: bool) -> None:
    report = run.read(Report)
    if exit_code == 0 and report.verified:
        state.status = "succeeded"
    elif state.cancel_requested:
        state.status = "cancelled"
    elif exit_code == Lost.EXIT_STATUS:
        interrupt(state, report.error or "A rank was lost.")
    elif report.error:
        state.status, state.error = "failed", report.error
    elif shutting_down:
        state.status = "queued"
    elif exit_code < 0:
        interrupt(state, f"The engine was ended by {describe_signal(-exit_code)}.")
    else:
        state.status = "failed"
        state.error = f"The engine ended with status {exit_code} and no verified model: {last_lines(run.log_file, 1)}"
