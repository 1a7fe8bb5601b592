"""Controls when the process keeps the host RAM that it has freed, and when it returns that to the system."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

LIBC = ctypes.CDLL(None)
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # The numbers of glibc's `mallopt` parameters.
DEFAULT_MMAP_MAX = 65536
LARGEST_ON_THE_HEAP = 32 * 2**20
"""The largest allocation that glibc can be told to serve from its heap, and not by `mmap`."""


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Makes glibc keep freed memory within the block.

    Each step frees what the next one needs. If that were returned, it would be faulted in again, page by page.
    """
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # glibc's own setting, by which a user trades speed for memory.
        LIBC.mallopt(MMAP_THRESHOLD, LARGEST_ON_THE_HEAP)
    LIBC.mallopt(TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        LIBC.mallopt(TRIM_THRESHOLD, 2 * LARGEST_ON_THE_HEAP)


@contextmanager
def reusing_large_blocks() -> Iterator[None]:
    """Makes glibc keep freed memory of any size within the block, where each of a VAE's layers would map its own."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        LIBC.mallopt(MMAP_MAX, 0)
    try:
        with keeping_freed_memory():
            yield
    finally:
        LIBC.mallopt(MMAP_MAX, DEFAULT_MMAP_MAX)


class MappedFiles:
    """The files that are memory-mapped into this process now, whose pages can be released a tensor at a time.

    A file stays mapped until its last tensor is gone, so a model that is being converted would count twice in RAM.
    """

    def __init__(self) -> None:
        rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        self._spans = [[int(end, 16) for end in span.split(b"-")] for span, _, _, _, inode, *_ in rows if int(inode)]

    def release_pages(self, tensor: Tensor) -> None:
        """Releases the tensor's whole pages if it is mapped from a file. Reading it maps them in again."""
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0 and tensor.is_contiguous() and any(first <= start < last for first, last in self._spans):
            LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Returns the heap's free memory to the system."""
    LIBC.malloc_trim(0)
