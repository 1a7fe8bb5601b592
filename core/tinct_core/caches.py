"""Keeping the cache within its limit. What was used longest ago goes first, and nothing goes from under its user.

A user holds a lease, and touches each entry before relying on it. Only entries older than every lease are removed.
"""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tinct_core.files import locked, remove_folder, size_of
from tinct_core.settings import Settings

LEASES, PRUNING = ".leases", ".pruning.lock"


@contextmanager
def using_cache(settings: Settings) -> Iterator[None]:
    cache = settings.folder("cache")
    lease = cache / LEASES / secrets.token_hex(8)
    lease.parent.mkdir(exist_ok=True)
    try:
        with locked(lease, wait=True):
            yield
    finally:
        lease.unlink(missing_ok=True)


def mark_used(cache: Path, entries: Iterable[Path]) -> None:
    """Those of them that exist afterwards stay for as long as the caller's lease."""
    with locked(cache / PRUNING, wait=True):
        for entry in entries:
            with suppress(FileNotFoundError):
                os.utime(entry)


def prune_cache(settings: Settings, limit: int) -> int:
    """Returns the bytes that were freed."""
    cache, freed = settings.folder("cache"), 0
    kinds = [kind for kind in cache.iterdir() if kind.is_dir() and kind.name != LEASES]
    sizes = {entry: size_of(entry) for kind in kinds for entry in kind.iterdir() if entry.suffix != ".lock"}
    if (excess := sum(sizes.values()) - limit) <= 0:
        return 0
    with locked(cache / PRUNING, wait=True):
        now = cache / PRUNING
        now.touch()  # By the file system's clock, as all the other times are.
        oldest_lease = min(_lease_starts(cache), default=now.stat().st_mtime + 1)
        for used, entry in sorted(_last_uses(sizes)):
            if freed >= excess or used >= oldest_lease:
                break
            if entry.is_dir():
                remove_folder(entry, scratch=entry.parent)
            else:
                entry.unlink(missing_ok=True)
            freed += sizes[entry]
    return freed


def _last_uses(entries: Iterable[Path]) -> Iterator[tuple[float, Path]]:
    for entry in entries:
        with suppress(FileNotFoundError):
            yield entry.lstat().st_mtime, entry


def _lease_starts(cache: Path) -> Iterator[float]:
    now = (cache / PRUNING).stat().st_mtime
    for started, lease in _last_uses(cache.glob(f"{LEASES}/*")):
        try:
            with locked(lease, wait=False):
                if now - started > 60:  # Its holder was killed. A younger one may be about to be locked.
                    lease.unlink()
        except BlockingIOError:
            yield started
