"""Runs one machine's allocation in one attempt at a job: claims it, runs the engine, and records how that ended."""

import logging
import math
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter
from redis import RedisError

from tinct_core.config.topology import Topology
from tinct_core.doctor.self_test import device_lock
from tinct_core.planner.disk import DiskShortage
from tinct_core.queue.job_store import JobStore, SubmittedRun
from tinct_core.queue.machines import Machines, connect
from tinct_core.queue.state import STOPPED, Attempt, ExitReason, State
from tinct_core.runs.run import ATTEMPT, Progress, Report
from tinct_core.system import processes
from tinct_core.system.errors import Conflict, Failure, Lost, NotFound, Stopped
from tinct_core.system.files import MIN_FREE_BYTES, free_bytes, is_disk_full, locked
from tinct_core.system.fork_server import Request
from tinct_core.system.settings import Settings
from tinct_core.system.tail import last_lines
from tinct_worker.devices import bound_socket, device_environment
from tinct_worker.engine_process import EngineProcess, engine_process
from tinct_worker.watchdog import Watchdog

log = logging.getLogger(__name__)

DEVICE_COUNT, ADDRESS = "TINCT_WORKER_DEVICES", "TINCT_ADDRESS"
"""The environment variables in which a worker passes its options to its slots."""
POLL_SECONDS = 0.1
SECONDS_FOR_LOCKS = 5
SECONDS_TO_CANCEL = 15
SECONDS_TO_CHECKPOINT = 100
SECONDS_AFTER_PEER_ENDED = 3
"""The time that an engine gets to stop after the job has ended on another machine."""
RESERVE_BYTES = 2**16
BYTES_TO_START = RESERVE_BYTES + 2**20
"""A job waits for this much more than its engine asked for. A start writes its reserve and its log before the engine
looks at the disk, so with just enough room the job would start and stop for ever."""


def supervise(id: str, token: str, index: int) -> None:
    """Supervises allocation `index` of the attempt `token` at job `id`.

    RQ calls it in a process forked for the job. SIGTERM makes it checkpoint the job and put it back in the queue.
    """
    settings, shutdown = Settings.from_environment(), processes.SignalFlag()
    signal.signal(signal.SIGTERM, lambda *_: shutdown.set())
    processes.adopt_orphans()
    try:
        with suppress(NotFound), ExitStack() as held:
            Supervisor(settings, JobStore(settings).get(id), token, index, shutdown, held).work()
    except Exception:
        log.exception("The end of job %s could not be recorded.", id)  # RQ would hide the error.
    with suppress(RedisError):
        Machines(connect(settings)).wake()


@dataclass
class Supervisor:
    """Runs one engine, and stops it when the job's state asks, on a shutdown or a stall."""

    settings: Settings
    run: SubmittedRun
    token: str
    """Identifies the attempt. Once the job's state holds another token, this supervisor has lost the job."""
    index: int
    """This machine's number within the attempt. Machine 0 writes the run's files."""
    shutdown: processes.SignalFlag
    held: ExitStack
    """Holds the file locks and the rendezvous socket until the supervisor ends."""
    _locks: list[int] = field(default_factory=list)
    _listener: socket.socket | None = None

    def work(self) -> None:
        try:
            if not self._claim():
                return
            self._prepare()
            attempt = self._wait_for_other_machines()
            ending = self._run_engine(attempt) if attempt else STOPPED
        except (NotFound, Conflict):
            return  # Any worker that finds the allocation unclaimed, or its lock free, queues the job again.
        except Failure as error:
            ending = ExitReason(kind="failed", cause=str(error))
        except Exception as error:
            log.exception("The supervisor of job %s failed.", self.run.id)
            cause = f"The worker could not run the engine ({error}); mend that and resume the job."
            ending = self._disk_is_full() if is_disk_full(error) else ExitReason(kind="failed", cause=cause)
        finally:
            processes.end_descendants()
        self.run.end_allocation(self.token, self.index, ending, patience=math.inf)

    def _claim(self) -> bool:
        """Locks the run and the devices, and marks the allocation as claimed. Returns whether that succeeded."""
        attempt = self.run.state.attempt_for(self.token)
        if attempt is None or attempt.shares[self.index].claimed:
            return False
        if not self._lock(self.run.allocation_lock(self.index)):
            raise Failure("Another process, such as `tinct train`, is using the run's folder; resume it afterwards.")
        # Only processes that are being ended can still hold a device's lock. The job is placed again in a moment.
        devices = [device_lock(self.settings, device) for device in attempt.shares[self.index].devices]
        if not all(map(self._lock, devices)):
            return False
        with self.run.changing_state() as state:
            return state.claim(self.token, self.index)

    def _lock(self, path: Path) -> bool:
        with suppress(BlockingIOError):
            self._locks.append(self.held.enter_context(locked(path, wait=SECONDS_FOR_LOCKS)))
            return True
        return False

    def _prepare(self) -> None:
        """On machine 0, resets the run's progress and error, reserves disk space, and opens the rendezvous."""
        if self.index:
            return
        run = self.run
        preview = run.read_or_default(Progress).preview
        run.write(Progress(stage="starting", step=run.newest_checkpoint(), preview=preview))
        run.write(run.read_or_default(Report).model_copy(update={"error": None, "error_kind": None}))
        run.record_file(DiskShortage).unlink(missing_ok=True)
        run.reserve.write_bytes(os.urandom(RESERVE_BYTES))  # Zeros would be compressed away.
        with run.changing_state() as state:
            if (attempt := state.attempt_for(self.token)) and len(attempt.shares) > 1:
                self._listener = self.held.enter_context(bound_socket(self.settings, os.environ.get(ADDRESS)))
                attempt.rendezvous = self._listener.getsockname()[:2]

    def _wait_for_other_machines(self) -> Attempt | None:
        """Waits until every machine has claimed its devices. Returns None if the job is stopped first."""
        while (attempt := (state := self.run.state).attempt_for(self.token)) and self._grace_seconds(state) is None:
            all_claimed = all(allocation.claimed for allocation in attempt.shares)
            if all_claimed and (attempt.rendezvous or len(attempt.shares) == 1):
                return attempt
            self.shutdown.wait(POLL_SECONDS)
        return None

    def _grace_seconds(self, state: State) -> float | None:
        """Returns the seconds that the engine gets to stop, or None if it should keep running."""
        attempt = state.attempt_for(self.token)
        if attempt is None or attempt.shares[self.index].ended:
            return 0
        reasons = [
            (attempt.ending, SECONDS_AFTER_PEER_ENDED),
            (state.request == "cancel", SECONDS_TO_CANCEL),
            (self.shutdown.is_set(), SECONDS_TO_CHECKPOINT),
            (state.request == "pause" or state.gives_way_to, math.inf),
        ]
        return next((seconds for applies, seconds in reasons if applies), None)

    def _run_engine(self, attempt: Attempt) -> ExitReason:
        def is_wanted() -> bool:
            return self._grace_seconds(self.run.state) is None

        self.run.append_log(f"Starting on {attempt.shares[self.index].machine}.")
        with engine_process(self._request(attempt), self.run.log_file, is_wanted) as engine:
            return self._watch(engine) if engine else STOPPED

    def _watch(self, engine: EngineProcess) -> ExitReason:
        # The timeout doubles after each stall, so that a job whose steps really are that slow gets through in the end.
        watchdog = Watchdog(self.run, timeout=self.settings.stall_seconds * 2**self.run.state.stalls)
        # The time is counted down and not read off a clock, so that a suspended machine does not use it up.
        remaining: float | None = None
        while (status := _status_within(engine, POLL_SECONDS)) is None:
            with suppress(OSError):  # A brief failure of a network file system must not end the engine.
                if (grace := self._grace_seconds(self.run.state)) is not None:
                    if remaining is None and grace:
                        engine.terminate()
                    remaining = grace if remaining is None else min(remaining, grace)
                if self.index == 0 and (cause := watchdog.stalled(POLL_SECONDS)):
                    return ExitReason(kind="stalled", cause=cause)
            if remaining is not None and (remaining := remaining - POLL_SECONDS) <= 0:
                return STOPPED
        return self._ending(status, asked_to_stop=remaining is not None)

    def _request(self, attempt: Attempt) -> Request:
        devices = attempt.shares[self.index].devices
        topology = Topology(len(devices), len(attempt.shares), self.index, attempt.rendezvous, shared_folder=True)
        arguments = [str(self.run.path), TypeAdapter(Topology).dump_json(topology).decode()]
        environment = processes.engine_environment() | device_environment(devices, int(os.environ[DEVICE_COUNT]))
        # The run and its devices stay locked for as long as any of the engine's processes lives.
        listeners = [self._listener.fileno()] if self._listener else []
        inherited = {processes.LOCKS: self._locks, processes.LISTENER: listeners}
        return Request("tinct_core.engine", arguments, environment | {ATTEMPT: self.token}, inherited)

    def _ending(self, status: int, *, asked_to_stop: bool) -> ExitReason:
        """Interprets the engine's exit status, which is negative if a signal ended it."""
        run, report = self.run, self.run.read(Report)
        if status == 0 and (report.verified or self.index or run.is_task):
            return ExitReason(kind="done")
        if status == Stopped.EXIT_STATUS or (asked_to_stop and status == -signal.SIGTERM):
            return STOPPED
        if needed := run.read_or_default(DiskShortage).needed:
            return ExitReason(kind="stopped", disk=needed + BYTES_TO_START)
        if status == Lost.EXIT_STATUS:
            return ExitReason(kind="lost", cause=report.error or "A rank was lost.")
        if status < 0:
            return ExitReason(kind="lost", cause=f"The engine was ended by {processes.describe_signal(-status)}.")
        if free_bytes(run.path) < MIN_FREE_BYTES and report.error_kind != "disk_full":
            return self._disk_is_full()  # The engine had no room to write its error.
        last_line = last_lines(run.log_file, 1)
        unexplained = f"The engine ended with status {status} and no verified model; its log ends: {last_line}"
        return ExitReason(kind="failed", cause=report.error or unexplained, error_kind=report.error_kind)

    def _disk_is_full(self) -> ExitReason:
        return ExitReason(kind="failed", cause=self.run.disk_full_message(), error_kind="disk_full")


def _status_within(engine: EngineProcess, seconds: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return engine.wait(seconds)
    return None
