"""Reading and writing files so that a crash leaves the old content or the new, never a part."""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet


def encoding_of(data: bytes) -> str:
    return chardet.detect(data, max_bytes=len(data) + 1)["encoding"] or "utf-8"


def read_text(path: Path) -> str:
    """A user's text file, in whichever encoding their editor saved it."""
    data = path.read_bytes()
    return data.decode(encoding_of(data))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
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
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def atomic_folder(path: Path, scratch: Path) -> Iterator[Path]:
    """Yields a new folder in `scratch`, which replaces `path` if the block succeeds."""
    partial = _hidden_name(scratch)
    partial.mkdir(parents=True)
    try:
        yield partial
        for entry in (*partial.rglob("*"), partial):
            sync(entry)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            remove_folder(path, scratch)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path, scratch: Path) -> None:
    """Moves the folder away first, so that half of it is never found under its name."""
    scratch.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path.rename(_hidden_name(scratch)))


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[int]:
    """Holds a lock that the kernel frees when the last process with the yielded descriptor is gone.

    Raises BlockingIOError if another holds it and `wait` is false.
    """
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield file.fileno()
