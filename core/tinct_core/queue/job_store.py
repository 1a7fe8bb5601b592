"""Stores each submitted job as a run folder under the home, with a state.json. Redis holds nothing that lasts."""

import secrets
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from tinct_core.config.job import Job
from tinct_core.config.job_file import job_toml, stored_job
from tinct_core.planner.auto_options import possible_workloads, resolve_auto_options
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.disk import estimate_disk_need
from tinct_core.planner.forecast import footprints
from tinct_core.planner.workload import Workload
from tinct_core.queue.job_index import UNREADABLE, JobIndex, log_change, parse_state
from tinct_core.queue.names import ENDED, ID, TASK
from tinct_core.queue.state import ExitReason, Requirements, State
from tinct_core.queue.tasks import Task
from tinct_core.runs.run import Run
from tinct_core.submission.prepare import PreparedJob
from tinct_core.system.errors import Conflict, NotFound, Refusal
from tinct_core.system.files import is_disk_full, locked, remove_folder, write_text, write_through
from tinct_core.system.settings import Settings

__all__ = ["UNREADABLE", "JobStore", "SubmittedRun", "requirements_of", "subject_of"]


def requirements_of(job: Job, workload: Workload, checkpoints: Collection[int] = ()) -> Requirements:
    """Returns what the job needs in order to start, given the steps of the checkpoints that it has."""
    workloads = possible_workloads(job, workload)
    disk = min(estimate_disk_need(possible, checkpoints) for possible in workloads)
    return Requirements.of(job.hardware, footprints(*workloads), disk)


class SubmittedRun(Run):
    """The run folder of a queued job or task, with its state."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.id = path.name
        self.request_file = path / "request.toml"
        self.reserve = path / ".reserve"
        """A file that reserves disk space, so that an attempt can still record how it ended when the disk is full."""
        self.state_lock = path / ".state.lock"

    @property
    def state(self) -> State:
        return parse_state(self.record_file(State).read_bytes(), self.job_file)

    def request(self) -> Job:
        """Returns the job as it was submitted, before its defaults were resolved."""
        return stored_job(self.request_file if self.request_file.exists() else self.job_file)

    def save_request(self, request: Job) -> None:
        write_text(self.request_file, job_toml(request))

    @property
    def awaits_gpu_defaults(self) -> bool:
        """Whether the defaults that depend on the GPU are left for the job's first placement to resolve."""
        if self.is_task or self.manifest.format < 3:
            return False
        job = self.written_job()  # One that does not name `train.weights` is older than that option.
        return job.model.quantize == "auto" or (job.train.weights == "auto" and "weights" in job.train.model_fields_set)

    def resolve_gpu_defaults(self, device_specs: Sequence[DeviceSpec]) -> None:
        """Resolves and saves the defaults that depend on the GPU, for the devices that the job is about to get."""
        workload, notes = resolve_auto_options(device_specs, request := self.request(), self.manifest)
        needs = requirements_of(workload.job, workload)
        with self.changing_state() as state:
            # That may have taken minutes, in which a user or another worker can have changed the job.
            if state.is_waiting and self.awaits_gpu_defaults and self.request() == request:
                self.save_job(workload.job)
                state.needs = needs
                for note in notes:
                    self.append_log(note)

    @contextmanager
    def changing_state(self, *, patience: float = 10) -> Iterator[State]:
        """Yields the state to edit under a lock, and saves it. It waits `patience` seconds for the lock."""
        busy = Conflict(f"another process is changing job {self.id} and does not finish; try again")
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.state_lock, wait=patience, busy=busy))
                state = self.state
            except FileNotFoundError:
                raise NotFound(f"there is no job {self.id}") from None
            except (ValueError, Refusal):
                raise Conflict(f"the state of job {self.id} cannot be read; restore it, or delete the job") from None
            before = state.model_copy(deep=True)
            yield state
            self._save(state, changed=state != before)

    def _save(self, state: State, *, changed: bool = True) -> None:
        if changed:
            self._write_state(state)
        self._log_change()  # Also if nothing changed: the caller may have acted on an index that is behind.
        if state.attempt is None:
            self.reserve.unlink(missing_ok=True)

    def _log_change(self) -> None:
        log_change(self.path.parent.parent, self.id)

    def _write_state(self, state: State) -> None:
        try:
            self.write(state)
        except OSError as error:
            if not (is_disk_full(error) and self.reserve.exists()):
                raise
            write_through(self.reserve, self.record_file(State), state.model_dump_json())

    def unused(self) -> AbstractContextManager[int]:
        """Holds the run's lock, so that neither a worker nor `tinct train` uses the run within the block.

        It waits briefly, since a supervisor releases the lock a moment after it has recorded how the job ended.
        """
        busy = Conflict(f"a process is still using job {self.id}; try again when it has ended")
        return locked(self.lock_file, wait=2, busy=busy)

    def allocation_lock(self, index: int) -> Path:
        """Returns the lock file that all processes of the allocation with this index hold while they live."""
        return self.lock_file if index == 0 else self.path / f".machine-{index}.lock"

    def end_allocation(self, token: str, index: int, ending: ExitReason, *, patience: float) -> None:
        """Records how one machine's allocation ended, unless its attempt is already over."""
        with self.changing_state(patience=patience) as state:
            if state.attempt_for(token):
                if ending.kind in ("lost", "stalled"):
                    self.append_log(f"Interrupted. {ending.cause}")
                state.end_allocation(token, index, ending, self.newest_checkpoint())

    def end_lost_allocations(self) -> None:
        """Ends the allocations whose processes have all died without reporting, which a free lock proves."""
        if not (attempt := self.state.attempt):
            return
        for index, allocation in enumerate(attempt.shares):
            if allocation.claimed and not allocation.ended:
                with suppress(BlockingIOError), locked(self.allocation_lock(index), wait=False):
                    cause = f"Its supervisor on {allocation.machine} was killed, or that machine went down."
                    self.end_allocation(attempt.token, index, ExitReason(kind="lost", cause=cause), patience=1)

    def append_log(self, line: str) -> None:
        """Adds a line to the log, as the engine would."""
        with suppress(OSError), self.log_file.open("a", encoding="utf-8") as file:
            file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}\n")


class JobStore:
    """Creates, finds and removes the folders of jobs and tasks."""

    def __init__(self, settings: Settings) -> None:
        self.root = settings.folder("runs")
        self.index = JobIndex(self.root)

    @contextmanager
    def creating(self, jobs: Iterable[tuple[PreparedJob, Job]]) -> Iterator[list[SubmittedRun]]:
        """Writes a run folder for each prepared job and its request. It queues all after the block, or none."""
        with ExitStack() as folders:
            states = {}
            for prepared, request in jobs:
                needs, steps = requirements_of(prepared.job, prepared.workload), prepared.manifest.steps(prepared.job)
                run, states[run] = folders.enter_context(self._new_folder(prepared.job.name, needs, steps=steps))
                run.initialize(prepared.job, prepared.manifest, prepared.paths)
                run.save_request(request)
                write_text(run.log_file, "".join(f"{warning}\n" for warning in prepared.warnings))
            yield list(states)
            for run, state in states.items():
                run._save(state)

    @contextmanager
    def creating_task(self, task: Task, name: str) -> Iterator[SubmittedRun]:
        """Yields a new task's folder to fill. The task is queued when the block succeeds."""
        with self._new_folder(name, Requirements(devices=0 if task.export else 1), prefix=TASK) as (folder, state):
            folder.write(task)
            yield folder
            folder._save(state)

    @contextmanager
    def _new_folder(
        self, name: str, needs: Requirements, *, steps: int = 0, prefix: str = ""
    ) -> Iterator[tuple[SubmittedRun, State]]:
        """Yields a new folder, and the state that will queue it once it is saved. A failed block removes the folder.

        The state's lock is held meanwhile, which tells the folder from one whose submission was killed.
        """
        now = datetime.now(UTC)
        run = SubmittedRun(self.root / f"{prefix}{now:%Y%m%d-%H%M%S-%f}{secrets.token_hex(2)}")
        run.path.mkdir()
        try:
            with locked(run.state_lock, wait=True):
                yield run, State(name=name, steps=steps, created=now, turn=now.timestamp(), needs=needs)
        except BaseException:
            with suppress(OSError):
                remove_folder(run.path, scratch=self.root)
            shutil.rmtree(run.path, ignore_errors=True)  # A full disk can refuse even a new name.
            run._log_change()
            raise

    def get(self, id: str) -> SubmittedRun:
        """Returns the job or the task with this id, or raises NotFound."""
        if not (ID.fullmatch(id) and (self.root / id / State.FILE).exists()):
            raise NotFound(f"there is no job {id}")
        return SubmittedRun(self.root / id)

    def get_job(self, id: str) -> SubmittedRun:
        """Returns the training job with this id. Unlike `get`, it refuses a task."""
        if (run := self.get(id)).is_task:
            raise Conflict(f"{id} is a task, and trains nothing")
        return run

    def ids(self) -> list[str]:
        """Returns the training jobs' ids, newest first."""
        return list(self.index.now().jobs)

    def tasks_of(self, subject: str) -> list[SubmittedRun]:
        """Returns the tasks of the job or the data set with this id, newest first."""
        return [SubmittedRun(self.root / id) for id in self.index.now().tasks.get(subject, [])]

    def all(self) -> list[SubmittedRun]:
        """Returns the training jobs, newest first."""
        return [SubmittedRun(self.root / id) for id in self.ids()]

    def active(self) -> list[tuple[SubmittedRun, State]]:
        """Returns the jobs and tasks that wait or run, in queue order. With thousands, `index` is much quicker."""
        return [(SubmittedRun(self.root / id), state) for id, state in self.index.now().active.items()]

    def bases_in_use(self) -> Iterator[tuple[str, str]]:
        """Yields the id of each job and task that has not ended, with a text that holds the paths of its models."""
        listing = self.index.now()
        for id in (*listing.jobs, *(id for id in listing.active if id.startswith(TASK))):
            if (entry := listing.entries[id]).status not in ENDED:
                with suppress(*UNREADABLE):
                    yield id, _base_of(f"{self.root}/{entry.subject or id}", entry.version)

    def remove(self, run: SubmittedRun) -> None:
        with run.unused():
            remove_folder(run.path, scratch=self.root)
        run._log_change()


@lru_cache(maxsize=100_000)
def subject_of(task: Path) -> str | None:
    """Returns the id of the job or the data set that a task's folder belongs to, or None if it is unreadable."""
    with suppress(*UNREADABLE):
        return Task.read_from(task).subject
    return None


@lru_cache(maxsize=20_000)
def _base_of(folder: str, version: int) -> str:
    """Returns a run's base as text. `version` serves only as a part of the cache's key."""
    return sys.intern(Run(Path(folder)).manifest.base.model_dump_json())
