"""Puts a run's exports in place, and deletes them.

An export is removed only by the user, or for one that holds the same tensors and has been checked at least as well.
"""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from tinct_core.runs.model_files import Export, folder_of, without_files
from tinct_core.runs.run import ATTEMPT, Run
from tinct_core.system.errors import Conflict, NotFound
from tinct_core.system.files import atomic_folder, locked, remove_folder, size_of, sync

CHUNK_BYTES = 2**22
SECONDS_BETWEEN_LOOKS = 0.5
"""How often a process that waits for the lock looks whether its holder has been superseded."""


@contextmanager
def new_export(run: Run, target: Path, scratch: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `target` if the block succeeds. What was there is kept in `exports/`.

    It is kept by one rename, so a crash at any moment leaves it whole, and no copy needs disk space. `scratch` is in
    the folder of the job or the task that exports. If another attempt has taken that over, the process exits.
    """
    finished = scratch / f".{target.name}.partial"
    try:
        with atomic_folder(finished, scratch) as folder:
            yield folder
        with _lock(run, Run(scratch.parent)):
            if not _supersedes(finished, target):
                places = (run.exports / name for name in _names_for(without_files(target)))
                free = next(place for place in places if place != target and _supersedes(target, place))
                _move(target, free, scratch)
            _move(finished, target, scratch)
    finally:
        _exit_if_superseded(scratch)  # Its successor clears `scratch`, which may be what has failed here.
        shutil.rmtree(finished, ignore_errors=True)


def _names_for(export: Export) -> Iterator[str]:
    yield (name := f"step-{export.step:06d}")
    if export.dtype:
        yield (name := f"{name}-{export.dtype}")
    yield from (f"{name}-{number}" for number in itertools.count(2))


def _supersedes(new: Path, old: Path) -> bool:
    """Tells whether no model is lost if one folder replaces the other, which need not exist."""
    if not (files := [path.relative_to(old) for path in old.rglob("*.safetensors")]):
        return True
    this, that = without_files(new), without_files(old)
    if this.step != that.step or (that.check == "verified" and this.check != "verified"):
        return False
    return all(_have_same_tensors(new / file, old / file) for file in files)


def _have_same_tensors(first: Path, second: Path) -> bool:
    """Compares what follows two files' headers, since their metadata may differ."""
    try:
        return all(this == that for this, that in itertools.zip_longest(_tensor_bytes(first), _tensor_bytes(second)))
    except (OSError, ValueError, OverflowError):  # One is missing or damaged.
        return False


def _tensor_bytes(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _move(folder: Path, target: Path, scratch: Path) -> None:
    """Renames a folder, and removes what had that name. It does not bring back a run that was deleted."""
    _exit_if_superseded(scratch)
    target.parent.mkdir(exist_ok=True)
    replaced = scratch / f".{target.name}.replaced"
    shutil.rmtree(replaced, ignore_errors=True)
    if target.exists():
        target.rename(replaced)
    folder.rename(target)
    sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _exit_if_superseded(scratch: Path) -> None:
    Run(scratch.parent).exit_if_superseded()


def delete_export(run: Run, name: str) -> int:
    """Deletes a folder of `exports/`, and returns the bytes that were freed."""
    if name == run.output.name:
        raise Conflict("output/ is the job's newest model, and is deleted only with the job")
    try:
        with _lock(run):
            freed = size_of(folder := folder_of(run, name))
            remove_folder(folder, run.exports)
    except FileNotFoundError:
        raise NotFound(f"there is no export {name}; its job was deleted") from None
    return freed


@contextmanager
def _lock(run: Run, holder: Run | None = None) -> Iterator[None]:
    """Keeps the training, an export task and a deletion from moving the same folder at once.

    `holder` is the job or task that takes it, and is named in the file with its attempt. A frozen engine would hold the
    lock for ever, so it is taken from an attempt that was superseded, which exits before it moves anything.
    """
    path, token = run.path / ".exports.lock", os.environ.get(ATTEMPT)
    with ExitStack() as stack:
        while (descriptor := _try_to_lock(path, stack)) is None:
            _break_if_superseded(path)
        os.ftruncate(descriptor, 0)
        if holder and token:
            with suppress(OSError):  # A full disk must not cost an export that is already written.
                os.write(descriptor, f"{token} {os.path.relpath(holder.path, run.path)}".encode())
            stack.callback(os.ftruncate, descriptor, 0)
        yield


def _try_to_lock(path: Path, stack: ExitStack) -> int | None:
    """Returns the lock's descriptor, or None if the lock stayed busy or its file was replaced meanwhile."""
    with suppress(BlockingIOError):
        descriptor = stack.enter_context(locked(path, wait=SECONDS_BETWEEN_LOOKS))
        if _is_at(path, descriptor):
            return descriptor
        stack.close()
    return None


def _break_if_superseded(path: Path) -> None:
    with suppress(FileNotFoundError), path.open() as file:
        token, _, holder = file.read().partition(" ")
        if holder and not Run(path.parent / holder).is_owned_by(token) and _is_at(path, file.fileno()):
            path.unlink()


def _is_at(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
