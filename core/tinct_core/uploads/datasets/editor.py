"""Edits a data set's pictures and captions, previews such edits, and undoes them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter

from tinct_core.system.errors import Conflict
from tinct_core.system.files import MIN_FREE_BYTES, free_bytes, is_disk_full
from tinct_core.uploads.datasets import adding, removing
from tinct_core.uploads.datasets.captioning import Captioning
from tinct_core.uploads.datasets.folder import DatasetFolder
from tinct_core.uploads.datasets.history import PendingStep, Undone
from tinct_core.uploads.datasets.index import DatasetIndex, PictureEntry, clean_caption
from tinct_core.uploads.datasets.records import Added, Captioned, CaptioningPreview, Preview, Removed, Step
from tinct_core.uploads.datasets.rewriting import Rewrite, adding_trigger, overwriting, replacing
from tinct_core.uploads.receiving import Upload

Selection = Collection[str] | None


class DatasetEditor:
    """The edits of one data set. Each is made whole or not at all, and can be undone.

    An edit returns how many pictures it changed. `files` selects pictures by name, and None selects all.
    """

    def __init__(self, folder: DatasetFolder) -> None:
        self._folder = folder

    def set_captions(self, captions: Mapping[str, str]) -> int:
        """Writes these captions, and marks them as a person's, also those that stay the same."""
        description = f"Edit the caption of {min(captions)}" if len(captions) == 1 else "Edit captions"
        with self._editing(description) as (index, step):
            _write_captions(index, captions, step)
        return step.changed

    def set_caption(self, file: str, caption: str, was: Collection[str] | None, key: str = "") -> Captioned:
        """Writes one caption, for a request that may come late or twice, and returns the one that then stands.

        With `was`, it refuses to replace any other caption than these. It writes nothing if the request with this `key`
        was made before, even if that was undone.
        """
        with self._editing(f"Edit the caption of {file}", key) as (index, step):
            [entry], caption = index.selected([file]), clean_caption(file, caption)
            if key and (key in index.undone or self._folder.history.has_key(key)):
                return Captioned(file=file, caption=entry.caption or None)
            if was is not None and entry.caption not in (caption, *(clean_caption(file, text) for text in was)):
                raise Conflict(f"the caption of {file} has meanwhile become “{entry.caption}”")
            _write_captions(index, {file: caption}, step)
        return Captioned(file=file, caption=caption or None)

    def set_generated_caption(self, seen: PictureEntry, caption: str, recipe: str, key: str = "") -> bool:
        """Stores a model's caption, unless the picture or its caption has changed since it was `seen`.

        Captions with one `key`, a word of letters and digits, are undone together. After that, this raises Undone.
        """
        state = attrgetter("fingerprint", "caption", "author")
        with self._editing("Caption automatically", key) as (index, step):
            if key in index.undone:
                raise Undone
            if seen.file in index.entries and state(index.entries[seen.file]) == state(seen):
                step.changed = 1
                step.apply(index.prepare_captions({seen.file: clean_caption(seen.file, caption)}, recipe))
        return bool(step.changed)

    def preview_captioning(self, request: Captioning) -> CaptioningPreview:
        with self._folder.opened() as index:
            authors = [entry.author for entry in request.select(index.selected(request.files))]
        return CaptioningPreview(
            changed=len(authors), replaces_person=authors.count("person"), replaces_model=authors.count("model")
        )

    def replace_text(self, find: str, replacement: str, files: Selection = None) -> int:
        return self._rewrite(replacing(find, replacement), files)

    def preview_replace(self, find: str, replacement: str, files: Selection = None) -> Preview:
        return self._preview(replacing(find, replacement), files)

    def add_trigger(self, trigger: str, files: Selection = None) -> int:
        return self._rewrite(adding_trigger(trigger), files)

    def preview_trigger(self, trigger: str, files: Selection = None) -> Preview:
        return self._preview(adding_trigger(trigger), files)

    def set_one_caption(self, caption: str, files: Selection) -> int:
        return self._rewrite(overwriting(caption), files)

    def preview_one_caption(self, caption: str, files: Selection) -> Preview:
        return self._preview(overwriting(caption), files)

    def add_files(self, upload: Upload) -> Added:
        """Adds the files. It counts the new pictures, and those whose caption or mask changes."""
        received = upload.finish()  # Unpacking may take long, so it does not hold the lock.
        with self._editing("Add files") as (index, step):
            added = adding.add(index, received, step)
            step.changed = added.changed
        return Added(changed=added.changed, notes=[*upload.notes, *added.notes])

    def remove_pictures(self, files: Collection[str]) -> Removed:
        """Removes the pictures. On a full disk it deletes them for good, since they would otherwise give no room."""
        count, description = len(set(files)), f"Remove {min(files)}" if len(files) == 1 else "Remove pictures"
        if self.has_room():
            try:
                with self._editing(description) as (index, step):
                    removing.remove(index, files, step)
                    step.changed = count
                return Removed(changed=count)
            except OSError as error:  # A quota does not show in the free space.
                if not is_disk_full(error):
                    raise
        with self._folder.changing() as index:
            removing.remove_for_good(index, files)
        return Removed(changed=count, for_good=True)

    def has_room(self) -> bool:
        """Says whether removed pictures are kept for undoing."""
        return free_bytes(self._folder.path) >= MIN_FREE_BYTES

    def history(self) -> list[Step]:
        """Returns the edits that can be undone, newest first."""
        with self._folder.locked():
            return self._folder.history.steps()

    def undo(self, step: str | None = None) -> Step:
        """Undoes the newest edit, and returns it. With the id of a `step`, it refuses if that is not the newest."""
        with self._folder.changing() as index:
            if not (newest := next(iter(self._folder.history.steps()), None)):
                raise Conflict(f"data set {self._folder.id} has no edit to undo")
            if step not in (None, newest.id):
                raise Conflict(
                    f"data set {self._folder.id} has changed meanwhile; its last edit is now: {newest.description}"
                )
            self._folder.history.undo(newest, index.journal)
        return newest

    def clear_history(self) -> int:
        """Deletes what is kept for undoing, and returns the bytes that were freed."""
        with self._folder.locked():
            return self._folder.history.clear()

    def _rewrite(self, rewrite: Rewrite, files: Selection) -> int:
        with self._editing(rewrite.description) as (index, step):
            changes = rewrite.changes(index.selected(files))
            step.changed = len(changes)
            step.apply(index.prepare_captions({change.file: change.after for change in changes}))
        return step.changed

    def _preview(self, rewrite: Rewrite, files: Selection) -> Preview:
        with self._folder.opened() as index:
            entries = index.selected(files)
        return rewrite.preview(entries)

    @contextmanager
    def _editing(self, description: str, key: str = "") -> Iterator[tuple[DatasetIndex, PendingStep]]:
        """Yields the index, and the step that all changes to the files go through."""
        with self._folder.changing() as index, self._folder.history.recording(description, key) as step:
            yield index, step


def _write_captions(index: DatasetIndex, captions: Mapping[str, str], step: PendingStep) -> None:
    index.require(captions)
    texts = {file: clean_caption(file, text) for file, text in captions.items()}
    step.changed = sum(text != index.entries[file].caption for file, text in texts.items())
    step.apply(index.prepare_captions(texts))
