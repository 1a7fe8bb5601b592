"""Sends the engine's log messages to the run's log file and to the console."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

tqdm.set_lock(threading.RLock())  # Its default lock is a named semaphore, which a rank's sudden exit would leak.
os.register_at_fork(after_in_child=lambda: logging.getLogger("tinct_core").handlers.clear())  # A fork adds its own.


class _Console(logging.Handler):
    """A handler that prints above the progress bar. It skips tracebacks, and records marked `console: False`."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "console", True):
            tqdm.write(record.getMessage(), file=sys.stderr)


@contextmanager
def logging_to(file: Path, *, console: bool, rank: int = 0) -> Iterator[None]:
    """Logs to `file` within the block. Ranks other than 0 log only warnings, since the rest would be repeats."""
    file_handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    prefix = f"[rank {rank}] " if rank else ""
    file_handler.setFormatter(logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%Y-%m-%d %H:%M:%S"))
    handlers = [file_handler, _Console()] if console else [file_handler]
    logger = logging.getLogger("tinct_core")
    logger.setLevel(logging.WARNING if rank else logging.INFO)
    logger.propagate = False
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            with suppress(OSError):  # Closing fails on a full disk, which must not hide the first error.
                handler.close()
