"""Creates, reads and deletes uploaded data sets, safely from any number of threads and processes."""

import secrets
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from tinct_core.data.archive import UNSTORABLE
from tinct_core.data.records import Skipped
from tinct_core.system.errors import Conflict, NotFound, Refusal
from tinct_core.system.files import atomic_folder, remove_folder, write_text
from tinct_core.system.settings import Settings
from tinct_core.uploads.datasets import adding, removing
from tinct_core.uploads.datasets.cover import cover_of
from tinct_core.uploads.datasets.download import files_to_download
from tinct_core.uploads.datasets.editor import DatasetEditor
from tinct_core.uploads.datasets.folder import DatasetFolder
from tinct_core.uploads.datasets.gallery import GalleryPager, GalleryQuery
from tinct_core.uploads.datasets.index import DatasetIndex, PictureEntry
from tinct_core.uploads.datasets.inspector import Inspector
from tinct_core.uploads.datasets.journal import Journal
from tinct_core.uploads.datasets.records import (
    MAX_NAME_LENGTH,
    Captioned,
    Dataset,
    DatasetContents,
    Gallery,
    NewDataset,
)
from tinct_core.uploads.datasets.thumbnails import thumbnail
from tinct_core.uploads.receiving import Upload, receiving

SETS_IN_MEMORY = 8


class Datasets:
    """The store of uploaded data sets. Reuse one instance, since it keeps the sets that it last read in memory."""

    def __init__(self, settings: Settings) -> None:
        self.root = settings.folder("datasets")
        self._index = lru_cache(SETS_IN_MEMORY)(DatasetIndex)
        self._pager = lru_cache(SETS_IN_MEMORY)(self._new_pager)

    def receiving(self) -> AbstractContextManager[Upload]:
        """Starts an upload. Write its files, and give it to `create` or an editor's `add_files` within the block."""
        return receiving(self.root)

    def create(self, upload: Upload, name: str = "", restored_from: str | None = None) -> NewDataset:
        id, name = secrets.token_hex(8), _clean_name(name)
        listing = adding.validated_listing(upload.finish())
        count, cover = len(listing.pictures), cover_of(listing)
        dataset = Dataset(id=id, name=name or id, created=datetime.now(UTC), pictures=count, cover=cover)
        dataset.restored_from = restored_from
        with atomic_folder(self.root / id, scratch=self.root) as folder:
            removing.keep_room(folder, listing)
            listing.root.rename(folder / "files")
            write_text(folder / Dataset.FILE, dataset.model_dump_json())
        return NewDataset(**dict(dataset), notes=upload.notes)

    def all(self, search: str = "") -> list[Dataset]:
        """Returns the data sets' summaries, newest first. Each word of `search` must be in the name, or the id."""
        words, datasets = search.casefold().split(), []
        for path in self.root.iterdir():
            with suppress(NotFound, Refusal):
                dataset = self.summary(path.name)
                if all(word in dataset.name.casefold() or word == dataset.id for word in words):
                    datasets.append(dataset)
        return sorted(datasets, key=lambda dataset: dataset.created, reverse=True)

    def summary(self, id: str) -> Dataset:
        return self._folder(id).summary()

    def files(self, id: str) -> Path:
        """Returns the folder that a job reads the data set from."""
        return self._folder(id).files

    def editor(self, id: str) -> DatasetEditor:
        return DatasetEditor(self._folder(id))

    def watch(self, id: str) -> Callable[[], bool]:
        """Returns a function that says whether an edit has begun since, for those who read `files` without the lock.

        Automatic captions do not count, since each is whole by itself.
        """
        with self._folder(id).recovered():
            (journal := Journal(self.root / id)).skip_to_end()
        return lambda: not all(edit.generated for edit in journal.read_new())

    def files_to_download(self, id: str) -> dict[str, Path | bytes]:
        """Returns the files, by name, from which other trainers and an upload read this data set."""
        with self._folder(id).opened() as index:
            return files_to_download(index.listing)

    def entries(self, id: str) -> list[PictureEntry]:
        with self._folder(id).opened() as index:
            return list(index.entries.values())

    def skipped(self, id: str) -> list[Skipped]:
        with self._folder(id).opened() as index:
            return index.skipped

    def read(self, id: str) -> DatasetContents:
        with (folder := self._folder(id)).opened() as index:
            images = [Captioned(file=file, caption=entry.caption or None) for file, entry in index.entries.items()]
            return DatasetContents(**dict(folder.summary_of(index)), images=images, skipped=index.skipped)

    def gallery(self, id: str, query: GalleryQuery) -> Gallery:
        with self._folder(id).opened() as index:
            entries, skipped = list(index.entries.values()), index.skipped
        return self._pager(id).page(entries, query, skipped)

    def thumbnail(self, id: str, file: str) -> Path:
        """Returns the path of a JPEG thumbnail, which changes if the picture does.

        Raises NotFound for a picture that cannot be decoded.
        """
        with (folder := self._folder(id)).opened() as index:
            if not (entry := index.entries.get(file)):
                raise NotFound(f"data set {id} has no picture {file!r}")
        return thumbnail(folder.path, entry, folder.locked)

    def trim_histories(self) -> None:
        """Deletes the steps of all data sets that have grown too old."""
        for id in (path.parent.name for path in self.root.glob("*/history")):
            with suppress(NotFound, Refusal, OSError), (folder := self._folder(id)).locked():
                folder.history.trim()

    def rename(self, id: str, name: str, was: Collection[str] | None = None) -> Dataset:
        """With `was`, it refuses to replace any other name than these."""
        if not (name := _clean_name(name)):
            raise Refusal.of("name", "is empty; give one")
        (folder := self._folder(id)).summary()  # This completes a record that is damaged or has no cover.
        with folder.locked():
            dataset = folder.stored()
            if was is not None and dataset.name not in map(str.strip, (name, *was)):
                raise Conflict(f"the name has meanwhile become “{dataset.name}”")
            return folder.save(dataset.model_copy(update={"name": name}))

    def delete(self, id: str) -> None:
        with (folder := self._folder(id)).locked():
            remove_folder(folder.path, scratch=self.root)

    def _folder(self, id: str) -> DatasetFolder:
        return DatasetFolder(self.root, id, self._index)

    def _new_pager(self, id: str) -> GalleryPager:
        folder = self._folder(id)
        return GalleryPager(Inspector(folder.path / "cache", folder.locked))


def _clean_name(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH or UNSTORABLE.search(name):
        raise Refusal.of("name", f"must be text of at most {MAX_NAME_LENGTH} characters; choose another")
    return name.strip()
