"""The edits of a data set that can be undone. The caller holds the data set's lock.

An edit is a transaction in `history/unfinished`, and takes effect by being renamed to its id. Undoing renames it back.
Whoever opens the data set first rolls back what is unfinished, which covers refusals, crashes and undoing alike.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from tinct_core.system.files import remove_folder, size_of, sync, write_text
from tinct_core.system.stored import Stored
from tinct_core.uploads.datasets.journal import Journal
from tinct_core.uploads.datasets.records import Step
from tinct_core.uploads.datasets.transaction import Transaction, remove_created

MAX_STEPS = 100
MAX_AGE = timedelta(days=7)
MAX_BYTES = 2 * 10**9
"""The newest step is kept even if it is larger."""


class Undone(Exception):
    """A request goes on writing although its earlier edits were undone."""


class Addition(Stored):
    """The record that earlier releases kept on disk while they moved files in."""

    FILE = "adding.json"
    paths: list[str]


class PendingStep(Transaction):
    """An edit while it is made."""

    changed = 0
    """How many pictures it changes, which the maker of the edit sets."""


class History:
    """The steps of one data set, each of which is a folder named by its id."""

    def __init__(self, dataset: Path) -> None:
        self._dataset, self._folder = dataset, dataset / "history"
        self._unfinished = self._folder / "unfinished"

    def steps(self) -> list[Step]:
        """Returns the steps, newest first. Those before a damaged one cannot be undone, and are left out."""
        steps = []
        with suppress(FileNotFoundError, ValidationError):
            for folder in self._folders():
                step = Step.read_from(folder)
                if _key_of(folder):
                    step.changed = self._transaction(folder).count_parts()
                steps.append(step)
        return steps

    def has_key(self, key: str) -> bool:
        return any(_key_of(folder) == key for folder in self._folders())

    @contextmanager
    def recording(self, description: str, key: str = "") -> Iterator[PendingStep]:
        """Yields a transaction, which becomes a step if the block succeeds, and is otherwise rolled back.

        `key` names the request. Edits of one picture each that follow one another with the same key become one step.
        """
        pending = PendingStep(self._unfinished, self._dataset / "files")
        try:
            yield pending
            if pending.parts:
                self._commit(pending, description, key)
        finally:
            pending.roll_back()

    def undo(self, step: Step, journal: Journal) -> None:
        journal.relist(undone=_key_of(folder := self._folder / step.id))
        folder.rename(self._unfinished)
        sync(self._folder)
        self.recover()

    def recover(self) -> None:
        """Rolls back an edit that was cut off, or completes an undo that was."""
        self._transaction(self._unfinished).roll_back()
        if (record := self._dataset / Addition.FILE).exists():
            remove_created(self._dataset / "files", Addition.read_from(self._dataset).paths)
            record.unlink()

    def trim(self) -> None:
        """Deletes the steps that are beyond the limits."""
        kept, size = 0, 0
        for step in self.steps()[:MAX_STEPS]:
            size += step.size
            if datetime.now(UTC) - step.time > MAX_AGE or (kept and size > MAX_BYTES):
                break
            kept += 1
        self._delete(self._folders()[kept:])

    def clear(self) -> int:
        """Deletes all steps, and returns the bytes that were freed."""
        size = size_of(self._folder)
        self._delete(self._folders())
        return size

    def _commit(self, pending: PendingStep, description: str, key: str) -> None:
        newest = next(iter(self._folders()), None)
        if newest and key and _key_of(newest) == key:
            [part] = pending.parts
            sync(part.rename(newest / str(self._transaction(newest).count_parts())).parent)
            return
        # An id is never used again, and the ids stay in order even if the clock is set back.
        id = f"{max(time.time_ns(), _number_of(newest) + 1 if newest else 0)}{'-' * bool(key)}{key}"
        size = size_of(pending.folder)
        step = Step(id=id, description=description, changed=pending.changed, time=datetime.now(UTC), size=size)
        write_text(pending.folder / Step.FILE, step.model_dump_json())
        sync(pending.folder.rename(self._folder / id).parent)
        with suppress(OSError):  # The edit is made, and must not be reported as failed.
            self.trim()

    def _delete(self, folders: list[Path]) -> None:
        for folder in reversed(folders):  # The oldest goes first, so that a crash leaves no gap.
            remove_folder(folder, scratch=self._folder)
        for leftover in self._folder.glob(".*"):
            shutil.rmtree(leftover)

    def _folders(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]*"), key=_number_of, reverse=True)

    def _transaction(self, folder: Path) -> Transaction:
        return Transaction(folder, self._dataset / "files")


def _number_of(step: Path) -> int:
    return int(step.name.partition("-")[0])


def _key_of(step: Path) -> str:
    return step.name.partition("-")[2]
