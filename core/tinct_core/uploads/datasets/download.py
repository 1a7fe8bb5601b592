"""Lays a data set out for download, with the `NAME.txt` captions that other trainers read."""

from collections.abc import Collection, Mapping
from itertools import count
from operator import attrgetter
from pathlib import Path

from tinct_core.data.archive import MAX_NAME_BYTES, kohya_folder
from tinct_core.data.captions import Captions, read_captions
from tinct_core.data.file_names import fold_path, without_suffix
from tinct_core.data.listing import CAPTION_SUFFIXES, ORPHAN_MASK, Listing, caption_files
from tinct_core.data.masks import MASK_LABEL
from tinct_core.data.pictures import SUFFIXES
from tinct_core.system.encoding import encoding_of
from tinct_core.uploads.datasets.removing import caption_files_of
from tinct_core.uploads.merging import visible_files

ROOM_IN_NAME = len(f" (100){MASK_LABEL}.webp")


def zip_name(dataset_name: str) -> str:
    """Returns the zip's file name. It must not read as a kohya folder, which would add repeats to an upload of it."""
    name = dataset_name.replace("/", "_").replace("\\", "_") + ".zip"
    return f"dataset {name}" if kohya_folder(name) else name


def files_to_download(listing: Listing) -> dict[str, Path | bytes]:
    """Returns each file by its name in the zip: a caption as its bytes, and any other file as its path.

    Tables of captions are left out, since edits do not reach them.
    """
    captions = read_captions("files", listing)
    superseded = caption_files_of(listing, set(listing.pictures)) | (set(listing.tables) - captions.unused.keys())
    files = [path for path in visible_files(listing.root) if path not in superseded]
    texts = {picture: _text_of(picture, listing, captions) for picture in listing.pictures}
    # Class pictures and other splits keep their caption files, but may have their captions from a table too.
    skipped = (path for path, reason in listing.skipped.items() if reason != ORPHAN_MASK)
    others = caption_files([path for path in skipped if path.suffix.lower() in SUFFIXES], files, CAPTION_SUFFIXES)
    texts |= {path: captions.by_picture.get(path, "") for path, file in others.items() if not file}
    renamed = _own_stems(texts, files)
    unused_masks = set(listing.masks.values()) - {mask for path, mask in listing.masks.items() if path not in renamed}
    contents: dict[Path, Path | bytes] = {path: path for path in set(files) - renamed.keys() - unused_masks}
    for old, new in renamed.items():
        contents[new], texts[new] = old, texts.pop(old)
        if mask := listing.masks.get(old):
            contents[new.with_name(new.stem + MASK_LABEL + mask.suffix)] = mask
    contents |= {path: text.encode() for path, text in as_caption_files(texts).items()}
    return {listing.name(path): contents[path] for path in sorted(contents, key=attrgetter("parts"))}


def _own_stems(captions: Mapping[Path, str], files: Collection[Path]) -> dict[Path, Path]:
    """Returns a numbered name for each picture that would share `NAME.txt` with an earlier one, but not its caption."""
    taken = {fold_path(without_suffix(path)) for path in files}
    texts: dict[str, str] = {}
    renamed = {}
    for picture, text in captions.items():
        stems = [fold_path(picture), fold_path(without_suffix(picture))]  # a.jpg also reads the file of a.jpg.png.
        if all(texts.get(stem, text) == text for stem in stems):
            texts |= dict.fromkeys(stems, text)
            continue
        stem = picture.stem.encode()[: MAX_NAME_BYTES - ROOM_IN_NAME].decode(errors="ignore")
        names = (picture.with_name(f"{stem} ({number}){picture.suffix}") for number in count(2))
        renamed[picture] = next(name for name in names if fold_path(name.with_suffix("")) not in taken)
        taken.add(fold_path(renamed[picture].with_suffix("")))
    return renamed


def as_caption_files(captions: Mapping[Path, str]) -> dict[Path, str]:
    """Returns the files that give the pictures these captions.

    A caption goes into `a.txt`. Only a picture that would read another's caption there gets `a.png.txt`.
    """
    files = {picture.with_suffix(".txt"): text for picture, text in reversed([*captions.items()]) if text}
    while True:
        read = caption_files(list(captions), list(files), [".txt"])
        wrong = [picture for picture, file in read.items() if (files[file] if file else "") != captions[picture]]
        if not wrong:
            return files
        files |= {picture.with_name(f"{picture.name}.txt"): captions[picture] for picture in wrong}


def _text_of(picture: Path, listing: Listing, captions: Captions) -> str:
    """Returns the caption with its line breaks, which mean something to other trainers."""
    caption = captions.by_picture.get(picture, "")
    if caption and (file := listing.pictures[picture]):
        data = file.read_bytes()
        return data.decode(encoding_of(data), "replace")
    return caption
