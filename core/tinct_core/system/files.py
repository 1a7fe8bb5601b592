"""Writes files atomically, so that a crash leaves the old content or the new. Also locks and measures them."""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

MIN_FREE_BYTES = 8 * 2**20
"""With less free space on its disk, a job could not even record why it failed."""
SYNC_THREADS = 16
"""The threads that flush many files. They mostly wait, and the disk serves their requests together."""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden_name(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _hidden_name(path.parent)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes the file atomically, in UTF-8."""
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_through(reserve: Path, path: Path, text: str) -> None:
    """Writes the file atomically on a full disk, into the room that the file `reserve` held.

    The reserve is overwritten, not deleted first: whatever fills the disk would take the space at once.
    """
    reserve.touch()
    with reserve.open("r+b") as file:
        file.write(text.encode())
        file.truncate()
    sync(reserve)
    reserve.replace(path)
    sync(path.parent)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Gives a file that never changes in place a second name, without using more space if that is possible."""
    try:
        Path(target).hardlink_to(source)
    except OSError:  # Some file systems have no hard links, and the errno differs between them.
        shutil.copyfile(source, target)


@contextmanager
def atomic_folder(path: Path, scratch: Path) -> Iterator[Path]:
    """Yields a new folder in `scratch`, which replaces `path` if the block succeeds."""
    partial = _hidden_name(scratch)
    partial.mkdir(parents=True)
    try:
        yield partial
        entries = [*partial.rglob("*"), partial]
        with ThreadPoolExecutor(SYNC_THREADS) as pool:
            list((pool.map if len(entries) > SYNC_THREADS else map)(sync, entries))
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            remove_folder(path, scratch)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path, scratch: Path) -> None:
    """Deletes a folder. It is first moved into `scratch`, so that nobody finds half of it under its name."""
    scratch.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path.rename(_hidden_name(scratch)))


@contextmanager
def locked(path: Path, *, wait: bool | float, busy: Exception | None = None) -> Iterator[int]:
    """Holds an exclusive file lock, which the kernel frees when the last process with the yielded descriptor is gone.

    If another process still holds it after `wait` seconds, it raises `busy`, or else BlockingIOError. With `wait` True,
    it waits for ever.
    """
    with path.open("a") as file:
        deadline = time.monotonic() + wait
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait is True else fcntl.LOCK_NB))
                break
            except BlockingIOError as error:
                if time.monotonic() >= deadline:
                    raise (busy or error) from None
            time.sleep(0.01)
        yield file.fileno()


def is_disk_full(error: BaseException) -> bool:
    """Says whether the error is a full disk or quota. It reads the message, since safetensors gives no errno."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def free_bytes(path: Path) -> int:
    """Returns the free space of the disk that holds the path."""
    return shutil.disk_usage(path).free


def size_of(path: Path | str) -> int:
    """Returns the bytes of a file or a folder. Links within are not followed, and files that vanish are skipped."""
    try:
        entries = list(os.scandir(path))
    except NotADirectoryError:
        return os.lstat(path).st_size if os.path.lexists(path) else 0
    except (FileNotFoundError, PermissionError):
        return 0
    total = 0
    for entry in entries:
        with suppress(FileNotFoundError):
            total += size_of(entry.path) if entry.is_dir(follow_symlinks=False) else os.lstat(entry.path).st_size
    return total


def size_in_words(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.0f} kB"
