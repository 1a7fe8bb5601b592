"""Submits, pauses, resumes, extends, reorders and deletes jobs.

Each change is written to the job's folder first. Redis only lets the workers know of it sooner.
"""

import hashlib
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal

from redis import RedisError

from tinct_core.config.job import Hardware, Job
from tinct_core.config.job_file import job_toml
from tinct_core.config.overrides import changed_job
from tinct_core.planner.auto_options import left_open
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.workload import Workload
from tinct_core.queue.going_ahead import job_to_stop_for
from tinct_core.queue.job_store import UNREADABLE, JobStore, SubmittedRun, requirements_of
from tinct_core.queue.length import is_delivered, length_changes
from tinct_core.queue.machines import Machines, connect
from tinct_core.queue.names import ACTIVE
from tinct_core.queue.ordering import turns_after_move
from tinct_core.queue.placement import HardwareFix, hardware_fix, why_never_placed
from tinct_core.queue.snapshot import QueueSnapshot
from tinct_core.queue.state import Requirements, State
from tinct_core.queue.views import JobView, job_view
from tinct_core.submission.access import FileAccess
from tinct_core.submission.prepare import PreparedJob, prepare_job
from tinct_core.submission.restoring import with_restored_datasets
from tinct_core.submission.resume import job_for_resume, save_for_resume
from tinct_core.system.caches import using_cache
from tinct_core.system.errors import Conflict, NotFound, Refusal
from tinct_core.system.files import locked, write_text
from tinct_core.system.settings import Settings
from tinct_core.system.wording import counted
from tinct_core.uploads.datasets.store import Datasets

SNAPSHOT_SECONDS = 0.25


class JobQueue:
    """The operations that the REST API and the pages offer on jobs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.jobs = JobStore(settings)
        self.redis = connect(settings)
        self.machines = Machines(self.redis)
        self.access = FileAccess(settings, submitted=True)
        self._cached: tuple[float, QueueSnapshot] | None = None
        self._refreshing, self._changes = threading.Lock(), 0

    def require_redis(self) -> None:
        try:
            self.redis.ping()
        except RedisError as error:
            raise Refusal.of("TINCT_REDIS_URL", f"Redis does not answer: {error}") from None

    def snapshot(self) -> QueueSnapshot:
        """Returns the present state of the queue. It is cached briefly, so many watchers cost little more than one."""
        if cached := self._cached:
            taken, snapshot = cached
            # A stale snapshot also serves during another thread's refresh, since Redis may take seconds to time out.
            if time.monotonic() - taken < SNAPSHOT_SECONDS or self._refreshing.locked():
                return snapshot
        with self._refreshing:
            changes, snapshot = self._changes, QueueSnapshot.now(self.jobs, self.machines)
            self._cached = (time.monotonic(), snapshot) if changes == self._changes else None
        return snapshot

    def view(self, run: SubmittedRun) -> JobView:
        return job_view(run, self.snapshot())

    def wake_workers(self) -> None:
        """Drops the cached snapshot, and tells the workers that the queue has changed."""
        self._cached, self._changes = None, self._changes + 1
        with suppress(RedisError):  # The workers poll every second anyway.
            self.machines.wake()

    def prepare(self, job: Job, device_specs: Sequence[DeviceSpec] | None = None) -> PreparedJob:
        """Prepares the job without queueing it, for these devices or else for those of the present workers."""
        with using_cache(self.settings):
            prepared = prepare_job(job, self.access, device_specs or self._device_specs(job))
        if device_specs or not (fix := self.hardware_fix(job.hardware)):
            return prepared
        lack = why_never_placed(Requirements.of(job.hardware), self.snapshot().machines)
        options = " and ".join(f"hardware.{key} = {json.dumps(value)}" for key, value in fix.items())
        warning = f"The job will wait for {lack}. To run it here, set {options}."
        return replace(prepared, warnings=[warning, *prepared.warnings])

    def hardware_fix(self, hardware: Hardware) -> HardwareFix | None:
        """Returns the changes to `hardware` without which none of the present workers could run a job, if any."""
        return hardware_fix(Requirements.of(hardware), self.snapshot().machines)

    def _device_specs(self, job: Job) -> list[DeviceSpec]:
        """Returns the devices of the machines that have enough of them for the job.

        A GPU in its self-test is left out, since a quantization format may yet fail on it.
        """
        return [
            machine.device_specs[device.id]
            for machine in self.snapshot().machines
            if len(machine.devices) >= job.hardware.devices
            for device in machine.devices
            if device.id in machine.device_specs and not device.testing
        ]

    def submit(self, job: Job, idempotency_key: str | None = None) -> SubmittedRun:
        """Queues a job. If the key was used for the same job before, it returns that first submission."""
        if idempotency_key is None:
            return self.submit_all([job])[0]
        receipt = self.settings.folder("idempotency") / hashlib.sha256(idempotency_key.encode()).hexdigest()
        request = hashlib.sha256(job_toml(job).encode()).hexdigest()
        with locked(receipt.with_suffix(".lock"), wait=True):
            with suppress(FileNotFoundError, NotFound):
                id, first_request = receipt.read_text().split()
                run = self.jobs.get(id)
                if request != first_request:
                    raise Refusal.of("Idempotency-Key", f"was used for a different job, {id}; send a new key")
                return run
            with self._submitting([job]) as [run]:
                write_text(receipt, f"{run.id} {request}")  # First, or a retry after a crash would queue a second job.
            return run

    def submit_all(self, jobs: Sequence[Job]) -> list[SubmittedRun]:
        """Queues the jobs, or none of them if one is refused."""
        with self._submitting(jobs) as runs:
            return runs

    @contextmanager
    def _submitting(self, jobs: Sequence[Job]) -> Iterator[list[SubmittedRun]]:
        """Yields the jobs' complete folders, and queues them when the block succeeds."""
        # The lease on the cache must last until the pictures are copied.
        with using_cache(self.settings), self.jobs.creating([(self.prepare(job), job) for job in jobs]) as runs:
            yield runs
        self.wake_workers()

    def clone(self, id: str, changes: Mapping[str, Any]) -> SubmittedRun:
        """Submits a changed copy of a job, from step 0 and with today's data. Its defaults are resolved anew."""
        return self.submit(self.request_to_clone(id, changes))

    def request_to_clone(self, id: str, changes: Mapping[str, Any] | None = None) -> Job:
        """Returns the job as it was submitted, with the changes. A deleted data set is made again from its copy."""
        run = self.jobs.get_job(id)
        original = run.request()
        return with_restored_datasets(changed_job(original, changes or {}), original, run, Datasets(self.settings))

    def stop(self, id: str, request: Literal["pause", "cancel"]) -> SubmittedRun:
        """Pauses or cancels a job. A running job stays `running` until its processes are gone."""
        with self._changing(id) as (run, state):
            state.request_stop(request)
        with suppress(Conflict):
            run.end_lost_allocations()  # There may be no worker left to notice.
        return run

    def resume(self, id: str, hardware: Mapping[str, Any] | None = None) -> SubmittedRun:
        """Queues a paused, failed or cancelled job again. It applies any `hardware` changes, also to a waiting job."""
        if hardware:
            self.jobs.get_job(id)  # This refuses a task, which has no hardware to change.
        with self._changing(id) as (run, state):
            if hardware and state.attempt:
                raise Conflict(f"job {id} is running; pause it before changing its hardware")
            state.resume()
            if hardware:
                self._amend(run, state, {"hardware": hardware})
        return run

    def extend(self, id: str, length: Mapping[str, int], hardware: Mapping[str, Any] | None = None) -> SubmittedRun:
        """Gives a job that is not running any length from the steps that are done on, and queues it.

        `length` holds the new total `steps` or `epochs`. A stopped job that grows goes to the end of the queue.
        """
        with self._changing(self.jobs.get_job(id).id) as (run, state):
            if state.attempt:
                raise Conflict(f"job {id} is running; pause it before changing its length")
            if state.status == "succeeded" and not run.checkpoint_folders():
                raise Conflict(f"the checkpoints of job {id} were deleted; clone it with a greater length")
            before, was_waiting = state.steps, state.is_waiting
            changes = length_changes(run, length, self._device_specs(run.job))
            self._amend(run, state, {"train": changes.train, "hardware": hardware or {}}, changes.samples)
            for line in (f"The length is now {counted(state.steps, 'step')}, and was {before:,}.", *changes.notes):
                run.append_log(line)
            if is_delivered(run):
                state.finish_again()
            else:
                state.queue_again()
            if state.steps > before and not was_waiting:
                state.turn = time.time()
        return run

    def _amend(
        self, run: SubmittedRun, state: State, changes: Mapping[str, Any], samples: Mapping[str, Any] = {}
    ) -> None:
        """Applies changes to a stored job, and updates the length and the requirements in its state.

        `samples` holds defaults that were resolved anew. They are kept out of the request, which a clone starts from.
        """
        job = job_for_resume(changed_job(run.job, {**changes, "samples": samples}), run, self.access)
        workload = Workload.of(job, run.manifest)
        job = left_open(job, run.written_job()) if run.awaits_gpu_defaults else job
        needs = requirements_of(job, workload, run.checkpoint_folders())
        run.save_request(changed_job(run.request(), changes))
        save_for_resume(job, run)
        state.steps, state.needs = run.steps, needs

    def go_ahead(self, id: str) -> SubmittedRun:
        """Puts a waiting task at the front of the queue and, if no device is about to be free, stops a job for it.

        That job saves a checkpoint, and goes on right after the task.
        """
        run = self.jobs.get(id)
        if not run.is_task:
            raise Conflict(f"{id} is a training job, and only a task can go ahead; move it, and pause another job")
        with locked(self.settings.home / ".order.lock", wait=True):
            snapshot = QueueSnapshot.now(self.jobs, self.machines)
            front = min((state.turn for state in snapshot.states.values()), default=0)
            with run.changing_state() as task:
                if not task.is_waiting:
                    raise Conflict(f"task {id} is not waiting any more")
                task.turn = front - 2
            if job_id := job_to_stop_for(task.needs, snapshot):
                with suppress(NotFound), (job := self.jobs.get(job_id)).changing_state() as state:
                    if state.give_way(id):
                        state.turn = front - 1  # No waiting job may slip in while it has stopped.
                        job.append_log(f"Giving way to “{task.name}”. Training goes on after it.")
        self.wake_workers()
        return run

    def move(self, id: str, position: int) -> SubmittedRun:
        """Moves a waiting job to a position in the queue. 1 is the front, and any number past the end is the end."""
        run = self.jobs.get(id)
        with locked(self.settings.home / ".order.lock", wait=True):
            turns = {other: state.turn for other, state in self.jobs.index.now().active.items() if state.is_waiting}
            if id not in turns:
                raise Conflict(f"job {id} is not waiting, so it has no place in the line")
            for job_id, turn in turns_after_move(turns, id, position).items():
                with suppress(NotFound), self.jobs.get(job_id).changing_state() as state:
                    state.turn = turn
        self.wake_workers()
        return run

    def delete(self, id: str) -> None:
        """Deletes the job and the tasks made from it."""
        run, tasks = self.jobs.get(id), self.jobs.tasks_of(id)
        if self.jobs.index.now().active.keys() & {task.id for task in tasks}:
            raise Conflict(f"job {id} has a try or an export that waits or runs; wait for that, or cancel it")
        self._delete(run)
        for task in tasks:
            with suppress(NotFound):
                self._delete(task)

    def _delete(self, run: SubmittedRun) -> None:
        """Deletes one job or task unless it is active. One whose state is unreadable can always be deleted."""
        try:
            run.state  # noqa: B018
        except UNREADABLE:
            self.jobs.remove(run)
            return
        with run.changing_state() as state:
            if state.status in ACTIVE:
                raise Conflict(f"job {run.id} is {state.status}; cancel it first")
            self.jobs.remove(run)

    @contextmanager
    def _changing(self, id: str) -> Iterator[tuple[SubmittedRun, State]]:
        run = self.jobs.get(id)
        with run.changing_state() as state:
            yield run, state
        self.wake_workers()
