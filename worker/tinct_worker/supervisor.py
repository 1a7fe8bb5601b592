"""One attempt at one job: claim it, run the engine, and record how that ended."""

import os
import signal
import subprocess
import threading
from contextlib import ExitStack

from tinct_core.errors import NotFound
from tinct_core.jobs import State, SubmittedRun
from tinct_core.processes import python_module, spawn, stop
from tinct_core.queue import JobQueue, interrupt
from tinct_core.runs import Progress, Report
from tinct_core.settings import Settings
from tinct_core.tail import last_lines

POLL_SECONDS = 0.2
SECONDS_TO_CANCEL = 15
SECONDS_TO_CHECKPOINT = 100
SECRETS = ("TINCT_TOKEN", "TINCT_REDIS_URL")


def supervise(id: str) -> None:
    """What RQ runs, in a process forked for the job. SIGTERM makes it checkpoint the job and put it back."""
    shutdown = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: shutdown.set())
    queue = JobQueue(Settings.from_environment())
    with ExitStack() as stack:
        try:
            run = queue.jobs.get(id)
            lock = stack.enter_context(run.lock())
        except (NotFound, FileNotFoundError, BlockingIOError):
            return  # Deleted since, or another process has it.
        with run.changing_state() as state:
            if state.status != "queued":
                return
            run.write(run.read(Progress).model_copy(update={"stage": "starting", "seconds_left": None}))
            state.status = "running"

        exit_code = _run_engine(run, lock, shutdown)
        with run.changing_state() as state:
            _conclude(run, state, exit_code, shutting_down=shutdown.is_set())
    if state.status == "queued":
        queue.deliver(run, first=True)


def _run_engine(run: SubmittedRun, lock: int, shutdown: threading.Event) -> int:
    environment = {name: value for name, value in os.environ.items() if name not in SECRETS}
    with run.log_file.open("ab") as log:
        # The engine shares the lock, so the run stays locked for as long as any process trains it.
        command = python_module("tinct_core.engine", run.path)
        engine = spawn(command, env=environment, stdout=log, stderr=subprocess.STDOUT, pass_fds=[lock])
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
    elif report.error:
        state.status, state.error = "failed", report.error
    elif shutting_down:
        state.status = "queued"
    elif exit_code < 0:
        hint = ", which usually means that the machine ran out of memory" if -exit_code == signal.SIGKILL else ""
        interrupt(state, f"the engine was ended by {signal.Signals(-exit_code).name}{hint}")
    else:
        state.status = "failed"
        state.error = f"The engine ended with status {exit_code} and no verified model: {last_lines(run.log_file, 1)}"
