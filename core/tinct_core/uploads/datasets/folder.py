"""Opens one data set's folder: takes its lock, mends what a crash left, and brings its index up to date."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from tinct_core.system.errors import NotFound
from tinct_core.system.files import locked, write_text
from tinct_core.uploads.datasets import removing
from tinct_core.uploads.datasets.history import History
from tinct_core.uploads.datasets.index import DatasetIndex
from tinct_core.uploads.datasets.records import Dataset
from tinct_core.uploads.datasets.thumbnails import thumbnail_file

ID = re.compile(r"[0-9a-f]{16}")


class DatasetFolder:
    """The folder of a data set. Making one raises NotFound if there is none, and so does a use after its deletion."""

    def __init__(self, root: Path, id: str, index_of: Callable[[Path], DatasetIndex]) -> None:
        self.id, self.path, self._index_of = id, root / id, index_of
        self._require()
        self.files, self.history = self.path / "files", History(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the data set's lock. Caches are written under it too, or they would recreate a deleted set's folder."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / "lock", wait=True))
            except FileNotFoundError:
                raise self._missing() from None
            self._require()  # The lock's last holder may have deleted it.
            yield

    @contextmanager
    def recovered(self) -> Iterator[None]:
        """Holds the lock, once an edit that was cut off is made whole or not at all."""
        with self.locked():
            self.history.recover()
            removing.finish(self.path)
            yield

    @contextmanager
    def opened(self) -> Iterator[DatasetIndex]:
        """Holds the lock, and yields the index, up to date."""
        with self.recovered():
            self._catch_up(index := self._index_of(self.path))
            yield index

    @contextmanager
    def changing(self) -> Iterator[DatasetIndex]:
        """Yields the index as `opened` does. Afterwards it catches up, so that the next page need not."""
        with self.opened() as index:
            before = index.entries
            try:
                yield index
            except BaseException:
                if index.entries is not before:  # It has read files that are now rolled back.
                    index.forget()
                raise
            self._catch_up(index)
            if index.entries is not before:  # The folder was listed again.
                for file in before.keys() - index.entries.keys():
                    thumbnail_file(self.path, before[file]).unlink(missing_ok=True)

    def summary(self) -> Dataset:
        """Returns what dataset.json holds. It takes the lock only if that is damaged, or was stored without a cover."""
        if "cover" in (stored := self.stored()).model_fields_set:
            return stored
        with self.opened() as index:
            return self.summary_of(index)

    def summary_of(self, index: DatasetIndex) -> Dataset:
        """Returns the summary of the opened set."""
        return self.stored().model_copy(update={"pictures": len(index.entries), "cover": index.cover})

    def save(self, dataset: Dataset) -> Dataset:
        write_text(self.path / Dataset.FILE, dataset.model_dump_json())
        return dataset

    def _catch_up(self, index: DatasetIndex) -> None:
        """Refreshes the index, and corrects the count and cover in dataset.json, which a crash may have left wrong."""
        index.refresh()
        stored, actual = self.stored(), self.summary_of(index)
        with suppress(OSError):  # A full disk must neither hide the set, nor fail an edit that is made.
            if actual != stored or "cover" not in stored.model_fields_set:
                self.save(actual)
        removing.keep_room(self.path, index.listing)

    def stored(self) -> Dataset:
        """Returns what dataset.json holds, which may be out of date."""
        try:
            return Dataset.read_from(self.path)
        except FileNotFoundError:
            raise self._missing() from None
        except ValidationError:  # A damaged record says little that the files do not.
            created = datetime.fromtimestamp(self.files.stat().st_mtime, UTC)
            return Dataset(id=self.id, name=self.id, created=created, pictures=0)

    def _require(self) -> None:
        if not (ID.fullmatch(self.id) and self.path.is_dir()):
            raise self._missing()

    def _missing(self) -> NotFound:
        return NotFound(f"there is no data set {self.id}")
