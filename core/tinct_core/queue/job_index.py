"""Keeps a summary of every job and task in memory, so that no request has to read them all.

A process reads each state.json once, and then only those that may have changed. Whoever changes one appends the id to
a log that all processes follow. That log is only a hint: each look also reads a few states in rotation, so a change
that a crash, a full disk or a user's own edit kept out of the log is found late, but is found.
"""

import json
import os
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from tinct_core.config.job_file import stored_job
from tinct_core.queue.names import ACTIVE, ID, TASK, Status
from tinct_core.queue.state import Requirements, State, upgraded_state
from tinct_core.queue.tasks import Task
from tinct_core.system.errors import Refusal
from tinct_core.system.files import locked
from tinct_core.system.tail import Tail

UNREADABLE = (OSError, ValueError, Refusal)
"""What reading a job's files raises if they are missing, damaged, or from a later release."""
CHANGE_LOG = "queue/changes.log"
CHANGE_LOG_BYTES = 2**20
"""A longer log is emptied, and every process then reads all states again."""
READ_IN_ROTATION = 25
"""The number of states that each look reads although no change to them was logged."""


class Entry(NamedTuple):
    """What the index knows of one job or task."""

    version: int
    """A hash of its state.json."""
    name: str = ""
    status: Status = "failed"
    subject: str | None = None
    """For a task, the id of its job or data set."""
    state: State | None = None
    """Its whole state, if it waits or runs. All readers share it, so none may change it."""


@dataclass(frozen=True)
class Listing:
    """All jobs and tasks at one moment. What is derived from them is kept until one of them changes."""

    entries: dict[str, Entry]

    @cached_property
    def jobs(self) -> list[str]:
        """The training jobs' ids, newest first."""
        return sorted((id for id in self.entries if not id.startswith(TASK)), reverse=True)

    @cached_property
    def tasks(self) -> dict[str | None, list[str]]:
        """The tasks' ids by their subject, newest first."""
        tasks: dict[str | None, list[str]] = {}
        for id in sorted((id for id in self.entries if id.startswith(TASK)), reverse=True):
            tasks.setdefault(self.entries[id].subject, []).append(id)
        return tasks

    @cached_property
    def active(self) -> dict[str, State]:
        """The states of the jobs and tasks that wait or run, in queue order."""
        active = sorted((entry.state.turn, id, entry.state) for id, entry in self.entries.items() if entry.state)
        return {id: state for _, id, state in active}

    @cached_property
    def placed(self) -> dict[str, State]:
        """Those of `active` that have an attempt."""
        return {id: state for id, state in self.active.items() if state.attempt}

    @cached_property
    def counts(self) -> Counter[Status]:
        """The number of training jobs of each status."""
        return Counter(self.entries[id].status for id in self.jobs)

    def find(self, search: str = "", status: Status | None = None) -> list[str]:
        """Returns the ids of the jobs with this status and each word of `search` in the name or id, newest first."""
        ids = [id for id in self.jobs if self.entries[id].status == status] if status else self.jobs
        for word in set(search.casefold().split()):
            ids = [id for id in ids if word in id or word in self.entries[id].name.casefold()]
        return ids


def parse_state(text: bytes, job_file: Path | str) -> State:
    """Parses a state.json of any format. Only the first format needs the job's file."""
    return State.model_validate(upgraded_state(json.loads(text), lambda: stored_job(Path(job_file))))


def log_change(home: Path, id: str) -> None:
    """Tells every process's index to read this job's state again. Call it after the write."""
    path = home / CHANGE_LOG
    with suppress(OSError), ExitStack() as stack:
        path.parent.mkdir(exist_ok=True)
        # Appends to a network file system overwrite each other without a lock. A frozen holder must not stop others.
        with suppress(BlockingIOError):
            stack.enter_context(locked(path, wait=0.5))
        with path.open("a") as file:
            if file.tell() > CHANGE_LOG_BYTES:
                file.truncate(0)
            file.write(f"{id}\n")


class JobIndex:
    """Follows the run folders in `root`. It reads nothing until it is first asked."""

    def __init__(self, root: Path) -> None:
        self._root, self._log = root, Tail(root.parent / CHANGE_LOG)
        self._lock = threading.Lock()
        self._listing = Listing({})
        self._names: set[str] = set()
        self._listed_at: int | None = None
        """The modification time that `root` had when `_names` was read."""
        self._rotation: list[str] = []
        self._unsettled: set[str] = set()
        """The ids that are read at every look: of folders that run, or that have no readable state."""

    def now(self) -> Listing:
        """Returns the present listing, which is the same object as long as nothing has changed."""
        with self._lock:
            self._unsettled |= self._logged()
            self._unsettled |= self._added_or_removed()
            if not self._rotation:
                self._rotation = list(self._listing.entries)
            in_turn = {self._rotation.pop() for _ in range(min(READ_IN_ROTATION, len(self._rotation)))}
            old, unlogged = self._listing.entries, in_turn - self._unsettled
            read = {id: self._read(id) for id in sorted(self._unsettled | unlogged)}
            if changed := {id: entry for id, entry in read.items() if entry is not old.get(id)}:
                self._listing = Listing({id: entry for id, entry in (old | changed).items() if entry})
            for id in unlogged & changed.keys():
                log_change(self._root.parent, id)  # A process that seldom looks would find it only much later.
            return self._listing

    def without_state(self) -> list[str]:
        """Returns the ids of the folders that have no state.json: those being submitted, and those that never were."""
        listing = self.now()
        with self._lock:
            return [id for id in self._unsettled if id not in listing.entries]

    def _logged(self) -> set[str]:
        """Returns the ids that were logged since the last look, or all ids if some of the log was missed."""
        restarts, ids = self._log.restarts, set()
        with suppress(OSError):
            while lines := self._log.new_lines():
                ids.update(lines)
        return set(filter(ID.fullmatch, ids)).union(self._listing.entries if self._log.restarts != restarts else ())

    def _added_or_removed(self) -> set[str]:
        """Returns the ids of the folders that came or went, as when a user restores or deletes one."""
        modified = self._root.stat().st_mtime_ns
        # That time can stay the same through a change, so the folder is also listed once in each rotation.
        if modified == self._listed_at and self._rotation:
            return set()
        before, self._names, self._listed_at = self._names, set(os.listdir(self._root)), modified  # noqa: PTH208
        return set(filter(ID.fullmatch, before ^ self._names))

    def _read(self, id: str) -> Entry | None:
        """Returns a folder's entry, which is the known one if its state is unchanged, or None if it has no state."""
        folder, entry = f"{self._root}/{id}", self._listing.entries.get(id)  # pathlib takes longer than the read.
        self._unsettled.add(id)
        try:
            with open(f"{folder}/{State.FILE}", "rb", buffering=0) as file:  # noqa: PTH123
                text = file.read()
        except (FileNotFoundError, NotADirectoryError):
            if not os.path.isdir(folder):  # noqa: PTH112
                self._unsettled.remove(id)
            return None
        except OSError:  # A network file system can fail for a moment.
            return entry or DAMAGED
        if entry is None or entry.version != hash(text):
            try:
                entry = _entry(id, folder, text)
            except UNREADABLE:
                return DAMAGED
        if not (entry.state and entry.state.attempt):
            self._unsettled.remove(id)
        return entry


DAMAGED = Entry(version=0)
"""The entry of a job whose state cannot be read. It counts as failed, so that it can be found and deleted."""

_shared_requirements = lru_cache(maxsize=10_000)(Requirements.model_validate_json)
"""Gives one object for equal requirements. They are most of a state's memory, and a placement examines each once."""


def _entry(id: str, folder: str, text: bytes) -> Entry:
    state, subject = parse_state(text, f"{folder}/job.toml"), None
    if id.startswith(TASK):
        with suppress(*UNREADABLE):
            subject = Task.read_from(Path(folder)).subject
    if state.status not in ACTIVE:
        return Entry(hash(text), state.name, state.status, subject)
    state.needs = _shared_requirements(state.needs.model_dump_json())
    return Entry(hash(text), state.name, state.status, subject, state)
