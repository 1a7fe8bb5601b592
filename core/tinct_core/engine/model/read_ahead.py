"""Hashes a base model's files and reads them into the page cache in the background, while the device encodes."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from tinct_core.engine.model.loading import ModelFiles

MOST_THREADS = 3
"""One thread hashes at under 2 GB/s, which is less than a fast disk reads."""
CHUNK_BYTES = 2**26


@contextmanager
def reading_ahead(model: ModelFiles, host_memory: int) -> Iterator[None]:
    """Works within the block through the files that a job will hash, and then through the denoisers that it loads.

    The denoisers are read only if they fit in half of `host_memory`, since they would otherwise be read twice.
    """
    entry, is_over = model.base.entry, threading.Event()
    denoisers = [path for name in entry.denoisers for path in model.weight_files(name)]
    # The caches' keys hold the hashes of the other components, and a local base's fingerprint holds them all.
    hashed = [path for name in ("vae", *entry.text_encoders) for path in model.weight_files(name)]
    tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
    for path in dict.fromkeys(hashed if model.is_pinned else hashed + denoisers):
        tasks.put(partial(model.file_hash, path))
    if sum(path.stat().st_size for path in denoisers) < host_memory / 2:
        for path in denoisers:
            tasks.put(partial(_read_through, path, is_over))

    def work() -> None:
        with suppress(Empty, OSError):  # The job meets the same error when it needs the file, and reports it.
            while not is_over.is_set():
                tasks.get_nowait()()

    # A pool's threads would hold up the exit of a job that is stopped or refused, until their files are hashed.
    for _ in range(min(MOST_THREADS, len(os.sched_getaffinity(0)))):
        threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _read_through(path: Path, is_over: threading.Event) -> None:
    """Reads the file without copying it, so that one that is cached already costs next to nothing."""
    with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        while not is_over.is_set() and os.sendfile(nowhere.fileno(), file.fileno(), None, CHUNK_BYTES):
            pass
