"""Removes pictures from a data set. The caller holds the data set's lock."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tinct_core.data.captions import read_captions
from tinct_core.data.file_names import fold_path, within, without_suffix
from tinct_core.data.listing import ORPHAN, ORPHAN_MASK, Listing
from tinct_core.data.masks import is_certainly_mask
from tinct_core.system.errors import Refusal
from tinct_core.system.files import is_disk_full, sync, write_through
from tinct_core.system.stored import Stored
from tinct_core.uploads.datasets.history import History
from tinct_core.uploads.datasets.index import DatasetIndex, list_files
from tinct_core.uploads.datasets.transaction import Transaction

RESERVE = "reserve"
RESERVED_PER_FILE = 64
"""The bytes for each file's name. Only a removal of nearly all pictures, with longer names, needs more."""


class Removal(Stored):
    """The files that go with some pictures, by their paths in the set. On disk, it is a removal for good under way."""

    FILE = "removing.json"
    paths: list[str]
    stray_masks: list[str]
    """The masks of no picture. A folder of masks in which none is in use reads as a folder of pictures."""

    def rounds(self, root: Path) -> Iterator[list[Path]]:
        """Yields the files to remove. Each list must be gone before the next is asked for."""
        yield [root / path for path in self.paths]
        if stray := {root / path for path in self.stray_masks}:
            yield list(filter(is_certainly_mask, list_files(root).pictures.keys() & stray))


def remove(index: DatasetIndex, files: Collection[str], transaction: Transaction) -> None:
    """Removes these pictures, with the masks, caption files and tables that no other picture uses."""
    for paths in _announce(index, files).rounds(index.listing.root):
        transaction.apply(dict.fromkeys(paths))


def remove_for_good(index: DatasetIndex, files: Collection[str]) -> None:
    """Deletes what `remove` would keep for undoing, and the history with it. This needs no room on the disk."""
    removal = _announce(index, files)
    try:
        write_through(index.folder / RESERVE, index.folder / Removal.FILE, removal.model_dump_json())
    except OSError as error:
        # With no reserve, or where even overwriting takes room, getting room matters more than surviving a crash.
        if not is_disk_full(error):
            raise
    _delete(index.folder, removal)


def finish(dataset: Path) -> None:
    """Completes a removal for good that was cut off."""
    if (dataset / Removal.FILE).exists():
        _delete(dataset, Removal.read_from(dataset))


def keep_room(dataset: Path, listing: Listing) -> None:
    """Reserves the room for the record of any removal, if the disk has it."""
    size = RESERVED_PER_FILE * (2 * len(listing.pictures) + len(listing.masks) + len(listing.skipped) + 1)
    with suppress(OSError), (dataset / RESERVE).open("ab") as file:
        file.write(bytes(max(size - file.tell(), 0)))


def _delete(dataset: Path, removal: Removal) -> None:
    History(dataset).clear()
    for paths in removal.rounds(dataset / "files"):
        for path in paths:
            path.unlink(missing_ok=True)
        for folder in {path.parent for path in paths}:
            sync(folder)
    (dataset / Removal.FILE).unlink(missing_ok=True)
    sync(dataset)  # Or after a power cut, the record could delete a later picture of the same name.


def _announce(index: DatasetIndex, files: Collection[str]) -> Removal:
    """Works out a removal, and announces it in the journal."""
    index.require(files)
    listing = index.listing
    leaving = {index.entries[file].path for file in files}
    if leaving >= listing.pictures.keys():
        raise Refusal.of("files", "a data set needs a picture; keep one, or delete the data set")
    index.journal.relist()
    staying_masks = {mask for picture, mask in listing.masks.items() if picture not in leaving}
    paired = set(listing.masks.values()) - staying_masks
    masks = set(filter(is_certainly_mask, paired))
    staying = (listing.pictures.keys() - leaving) | (paired - masks)
    others = [*_emptied_tables(listing, staying), *masks, *caption_files_of(listing, leaving)]
    stray = [path for path, reason in listing.skipped.items() if reason == ORPHAN_MASK]
    names = partial(within, folder=listing.root)
    return Removal(paths=[*map(names, [*leaving, *others])], stray_masks=[*map(names, stray)])


def caption_files_of(listing: Listing, leaving: set[Path]) -> set[Path]:
    """Returns the caption files that only these pictures have.

    That includes overridden ones, which a later picture of the same name would inherit.
    """
    names = {fold_path(name) for picture in leaving for name in (str(picture), without_suffix(picture))}
    texts = {*listing.pictures.values(), *(path for path, reason in listing.skipped.items() if reason == ORPHAN)}
    shared = {caption for picture, caption in listing.pictures.items() if picture not in leaving}
    return {path for path in texts - shared if path and fold_path(without_suffix(path)) in names}


def _emptied_tables(listing: Listing, staying: set[Path]) -> list[Path]:
    """Returns the tables that would name no picture any more. A scan skips a stray row, but refuses such a table."""

    def unused(pictures: Collection[Path]) -> Collection[Path]:
        return read_captions("files", replace(listing, pictures=dict.fromkeys(pictures))).unused

    if not listing.tables:
        return []
    before, after = unused(listing.pictures), unused(staying)
    return [table for table in listing.tables if table in after and table not in before]
