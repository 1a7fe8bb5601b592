"""Telling glibc's allocator when to keep freed memory, and when to give it back."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

LIBC = ctypes.CDLL(None)
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
LARGEST_ON_THE_HEAP = 32 * 2**20
"""The most that glibc allows."""


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Each step frees what the next one needs. Given back, it would have to be faulted in again, page by page."""
    LIBC.mallopt(MMAP_THRESHOLD, LARGEST_ON_THE_HEAP)
    LIBC.mallopt(TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        LIBC.mallopt(TRIM_THRESHOLD, 2 * LARGEST_ON_THE_HEAP)


def give_back_freed_memory() -> None:
    LIBC.malloc_trim(0)
