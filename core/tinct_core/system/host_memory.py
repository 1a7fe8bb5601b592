"""Reads how much host RAM this process could still take. The kernel gives no error for more, but ends a process."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def free_host_memory() -> int:
    """Returns the bytes that are free or only cache files, within the container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # Without a limit, the file says "max".
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(free, int((CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free
