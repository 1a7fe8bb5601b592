"""Adds uploaded pictures, captions and masks to a data set. The caller holds the data set's lock."""

import os
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from pathlib import Path

from tinct_core.data.caption_tables import BadText
from tinct_core.data.captions import Captions, read_captions
from tinct_core.data.file_names import fold_path, within
from tinct_core.data.listing import CAPTION_SUFFIXES, TABLES, FileIndex, Listing, caption_files
from tinct_core.system.errors import Refusal, refuse_if_any
from tinct_core.system.wording import counted
from tinct_core.uploads.datasets.index import DatasetIndex, list_files
from tinct_core.uploads.datasets.journal import Edit
from tinct_core.uploads.datasets.records import Added
from tinct_core.uploads.datasets.transaction import Transaction
from tinct_core.uploads.merging import Merge, some_of, visible_files
from tinct_core.uploads.receiving import NO_PICTURES


def validated_listing(files: Path) -> Listing:
    """Lists a data set's files. It refuses them if there is no picture, or a caption cannot be read."""
    listing = list_files(files)
    if not listing.pictures:
        raise Refusal.of("files", NO_PICTURES)
    refuse_if_any(read_captions("files", listing).problems)
    return listing


def add(index: DatasetIndex, received: Path, transaction: Transaction) -> Added:
    """Adds the files of the folder `received`.

    A caption or a mask for a picture that the set has replaces the old one. No other picture's caption changes.
    """
    listing, masks = index.listing, set(index.listing.masks.values())
    _move_to_their_pictures(received, listing)
    merge = Merge(received, listing.root, masks)
    targets = {received / within(path, listing.root): path for path in listing.pictures} | merge.pictures
    sent = _sent_listing(merge, list(targets))
    captions = read_captions("files", sent)
    refuse_if_any(captions.problems)

    replace = {*filter(None, sent.pictures.values()), *(merge.sources[mask] for mask in masks & merge.sources.keys())}
    replace |= set(() if merge.pictures else sent.tables)
    set_aside = [table for table in sent.tables if _would_be_misread(table, merge, listing)]
    places = merge.resolve(replace, set_aside)
    # Naming the new pictures drops the marks of any that had those names before.
    new = [listing.name(path) for path in merge.pictures.values() if path in places]
    index.journal.append(Edit(files=new, relist=True))
    transaction.apply(places)
    before, after = copy(index), index  # Listing the folder again leaves the copy's entries as they were.
    after.refresh()
    refuse_if_any(after.problems)
    if lost := sorted(listing.pictures.keys() - after.listing.pictures.keys()):
        cause = f"with these, {listing.name(lost[0])} would no longer be read as a picture of the set"
        raise Refusal.of("files", f"{cause}; upload them as a data set of their own")

    # A file in its place may yet be outranked by another, or be read by a second picture with the same stem.
    wanted = {file: entry.caption for file, entry in before.entries.items()}
    wanted |= {listing.name(targets[path]): text for path, text in captions.by_picture.items() if text}
    wrong = {
        file: wanted[file] for file, entry in after.entries.items() if wanted.get(file, entry.caption) != entry.caption
    }
    transaction.apply(after.prepare_captions(wrong))
    after.refresh()

    changed = {entry.file for entry in set(after.entries.values()) - set(before.entries.values())}
    changed |= {listing.name(picture) for picture, mask in after.listing.masks.items() if mask in places}
    notes = [*merge.notes, *_notes(before, after, places), *_notes_on_tables(sent, captions)]
    return Added(changed=len(changed), notes=notes)


def _sent_listing(merge: Merge, pictures: list[Path]) -> Listing:
    """Pairs the uploaded caption files with the uploaded pictures, and those left over with the others."""
    own = caption_files(list(merge.pictures), merge.files, CAPTION_SUFFIXES)
    spare = list(set(merge.files) - set(own.values()))
    tables = [path for path in merge.files if path.name.lower() in TABLES]
    return Listing(merge.received, caption_files(pictures, spare, CAPTION_SUFFIXES) | own, tables=tables)


def _would_be_misread(table: Path, merge: Merge, listing: Listing) -> bool:
    """Says whether the table's rows may name renamed pictures, or contradict those of another table.

    Such a table is kept under a name that is not read, and its captions go into caption files.
    """
    place = merge.own_place(table)
    others = (other for other in listing.tables if other != place)
    overlaps = any(place.is_relative_to(other.parent) or other.is_relative_to(place.parent) for other in others)
    is_in_new_folder = not place.parent.exists()
    return bool(merge.renamed) or (overlaps and not is_in_new_folder)


def _move_to_their_pictures(received: Path, listing: Listing) -> None:
    """Moves captions that came alone into the folders of their pictures, since a file picker sends no folders."""
    files = visible_files(received)
    if not all(path.suffix.lower() in CAPTION_SUFFIXES or path.name.lower() in TABLES for path in files):
        return
    pictures = [received / path.relative_to(listing.root) for path in listing.pictures]
    folders_by_name: dict[str, set[Path]] = defaultdict(set)
    for picture in pictures:
        for name in (picture.name, picture.stem):
            folders_by_name[fold_path(Path(name))].add(picture.parent)
    for path in files:
        if path.name.lower() in TABLES:
            known = [received / table.parent.relative_to(listing.root) for table in listing.tables]
            folder = _folder_of_table(path, [path.parent, *known, Path(os.path.commonpath(pictures))], pictures)
        else:
            folder = _folder_of_caption(path, folders_by_name[fold_path(Path(path.stem))])
        if not (folder / path.name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            path.rename(folder / path.name)


def _folder_of_caption(caption: Path, folders: set[Path]) -> Path:
    """Chooses among the folders with a picture of the caption's name. If that is not clear, the caption stays."""
    if len(folders) > 1:
        folders = {folder for folder in folders if folder.name == caption.parent.name}
    return next(iter(folders)) if len(folders) == 1 else caption.parent


def _folder_of_table(table: Path, folders: list[Path], pictures: list[Path]) -> Path:
    """Returns the first of the folders from which the table's rows name pictures, or else its own."""
    for folder in (folder.parent if folder in pictures else folder for folder in folders):
        within = (table.parent / path.relative_to(folder) for path in pictures if path.is_relative_to(folder))
        try:
            Captions().add_table(table, FileIndex(within), None)
        except BadText:
            continue
        return folder
    return table.parent


def _notes(before: DatasetIndex, after: DatasetIndex, places: dict[Path, Path]) -> Iterator[str]:
    """Yields a sentence on what was replaced, and one on the captions that are of no use."""
    listing = before.listing
    old = (entry for entry in before.entries.values() if entry.caption)
    if captions := [entry.file for entry in old if after.entries[entry.file].caption != entry.caption]:
        yield f"Replaced the caption of {counted(len(captions), 'picture')}: {some_of(captions)}."
    others = places.keys() & {*listing.masks.values(), *listing.tables, *listing.skipped}
    if replaced := sorted(map(listing.name, others)):
        yield f"Replaced {some_of(replaced)}."
    texts = sorted(path for path in places.keys() & after.listing.skipped if path.suffix.lower() in CAPTION_SUFFIXES)
    paired = set(caption_files([*after.listing.pictures], texts, CAPTION_SUFFIXES).values())
    if unused := [listing.name(path) for path in texts if path not in paired]:
        yield f"Found no picture, or more than one, for {counted(len(unused), 'caption file')}: {some_of(unused)}."


def _notes_on_tables(sent: Listing, captions: Captions) -> Iterator[str]:
    yield from (f"{sent.name(table)} {captions.unused[table]}." for table in sent.tables if table in captions.unused)
    if rows := [sent.name(path) for path in captions.unused if path not in sent.tables]:
        yield f"Found no picture for {counted(len(rows), 'row')}: {some_of(rows)}."
