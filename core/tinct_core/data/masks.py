"""Tells mask files from pictures by their names and folders, and pairs the two."""

import re
from collections.abc import Iterator
from pathlib import Path

from tinct_core.data.file_names import files_by_folder, fold_path
from tinct_core.data.picture_info import PictureInfo, inspect_picture

MASK_LABEL = "-masklabel"
CERTAIN_LABELS = (MASK_LABEL, ".mask")
"""The endings that always mark a mask: OneTrainer's, and that of pivotal-tuning scripts (`0.mask.png`)."""
LIKELY_LABELS = ("_mask", "-mask")
"""The endings that mark a mask only if some such file pairs with a picture, since `gas_mask.jpg` is a picture."""
LIKELY_PREFIX = "mask_"
MASK_FOLDERS = ("mask", "masks", "mask_images")
SIBLING_FOLDER_ENDINGS = ("_mask", "_masks", "-mask", "-masks")
"""The endings of a folder of masks beside that of its pictures, as in `dog_mask/` beside `dog/`."""


def is_labelled_mask(path: Path) -> bool:
    return path.stem.lower().endswith(CERTAIN_LABELS)


def is_certainly_mask(path: Path) -> bool:
    """Says whether a file that is named or placed as a mask is one. In colour, `man_mask.jpg` may be a photo."""
    return is_labelled_mask(path) or not _is_photo(path)


def find_masks(images: list[Path], root: Path) -> tuple[dict[Path, Path], set[Path]]:
    """Returns each picture's mask, and all files that are masks, with or without a picture."""
    mask_folders = {
        path: folder.relative_to(root)
        for folder, within in sorted(files_by_folder(images, root).items())  # The innermost comes last, and wins.
        if (name := folder.name.lower()) in MASK_FOLDERS or name.endswith(SIBLING_FOLDER_ENDINGS)
        for path in within
    }
    markers = {path: marker for path in images if (marker := _mask_marker(path, mask_folders.get(path)))}
    if not markers:
        return {}, set()
    by_stem = {fold_path(path.with_suffix("")): path for path in markers}
    folders = {fold_path(path.parent) for path in markers}
    names, paired = {fold_path(path.stem) for path in markers}, {}
    # Most pictures can be passed over by their names alone, before the many places of a mask are tried.
    likely = (path for path in images if not names.isdisjoint(map(fold_path, _mask_names(path))))
    for path in sorted(likely):
        marker = markers.get(path)
        if not (is_labelled_mask(path) or (isinstance(marker, Path) and marker.name.lower() in MASK_FOLDERS)):
            candidates = (by_stem.get(fold_path(stem)) for stem in _mask_stems(path, root, folders))
            if mask := next(filter(None, candidates), None):
                paired[path] = mask
    # A file with no picture is a mask too, if others with the same marker have theirs.
    in_use = {MASK_LABEL, *(markers[mask] for mask in paired.values())}
    masks = set(paired.values())
    unpaired = [path for path in markers.keys() - paired.keys() - masks if markers[path] in in_use]
    masks |= {path for path in unpaired if markers[path] not in (*LIKELY_LABELS, LIKELY_PREFIX) or not _is_photo(path)}
    return {path: mask for path, mask in paired.items() if path not in masks}, masks


def _is_photo(path: Path) -> bool:
    """Says whether the picture is in colour. A link is not followed, since nothing has checked yet where it leads."""
    return not path.is_symlink() and isinstance(info := inspect_picture(path), PictureInfo) and not info.is_grey


def _mask_marker(path: Path, mask_folder: Path | None) -> str | Path | None:
    """Returns what makes a file look like a mask: its label, or the folder of masks that it lies in."""
    if is_labelled_mask(path):
        return MASK_LABEL
    if mask_folder:
        return mask_folder
    if (stem := path.stem.lower()).endswith(LIKELY_LABELS):
        return LIKELY_LABELS[0]
    return LIKELY_PREFIX if stem.startswith(LIKELY_PREFIX) else None


def _labelled_names(picture: Path) -> list[str]:
    stem = re.sub(r"\.src$", "", picture.stem, flags=re.IGNORECASE)
    names = dict.fromkeys((picture.name, picture.stem, stem))
    labelled = [name + label for label in (*CERTAIN_LABELS, *LIKELY_LABELS) for name in names]
    return [*labelled, LIKELY_PREFIX + re.sub("^(image|img)_", "", stem, flags=re.IGNORECASE)]


def _mask_names(picture: Path) -> list[str]:
    """Returns every name that one of `_mask_stems` can have."""
    return [*_labelled_names(picture), picture.name, picture.stem, *MASK_FOLDERS]


def _mask_stems(picture: Path, root: Path, folders: set[str]) -> Iterator[Path]:
    """Yields where a picture's mask may lie, without its suffix. The likeliest place comes first.

    `folders` are those that hold any file that looks like a mask.
    """
    labelled = _labelled_names(picture)
    yield from map(picture.with_name, labelled)
    places = [place for place in _in_mask_folders(picture, root) if fold_path(place.parent) in folders]
    yield from places
    elsewhere = [place for place in places if place.parent != picture.parent]
    yield from (place.with_name(name) for place in elsewhere for name in (picture.name, *labelled))


def _in_mask_folders(picture: Path, root: Path) -> Iterator[Path]:
    """Yields the picture's path without its suffix, moved into each folder where its mask may lie."""
    parts = picture.relative_to(root).with_suffix("").parts
    for depth in reversed(range(len(parts))):
        above, below = root.joinpath(*parts[:depth]), parts[depth + 1 :]
        for name in MASK_FOLDERS:
            yield above.joinpath(name, *parts[depth:])
            yield above.joinpath(name, *below)
        yield from (above.joinpath(parts[depth] + ending, *below) for ending in SIBLING_FOLDER_ENDINGS if below)
