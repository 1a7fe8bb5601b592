"""Starts and stops child processes, so that none outlives its parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36
LOCKS = "TINCT_LOCKS"
"""The environment variable with the descriptors of the locks that an engine inherits and must pass to its ranks."""
LISTENER = "TINCT_LISTENER"
"""The one with the descriptor of the socket at which its machines meet, if it has one."""
_libc = ctypes.CDLL(None)


def die_with(parent: int, signal_number: int = signal.SIGKILL) -> None:
    """Has Linux signal this process when the thread that started it ends, even by SIGKILL."""
    if sys.platform == "linux":
        _libc.prctl(PR_SET_PDEATHSIG, int(signal_number))
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant that is orphaned, so that `end_descendants` finds it."""
    if sys.platform == "linux":
        _libc.prctl(PR_SET_CHILD_SUBREAPER, 1)


def set_name(name: str) -> None:
    """Names this process for `top` and `ps -e`, in at most 15 bytes. A fork has its parent's command line."""
    if sys.platform == "linux":
        _libc.prctl(PR_SET_NAME, name.encode())


def end_descendants(spare: Collection[int] = (), *, patience: float | None = None) -> None:
    """Kills all descendants but the process trees in `spare`. Waits until they are gone, or for `patience` seconds."""
    while children := [child for child in psutil.Process().children() if child.pid not in spare]:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()  # Its own children are adopted, and found in the next round.
        if psutil.wait_procs(children, patience)[1]:
            return


def describe_signal(number: int) -> str:
    hint = ", which usually means that the machine ran out of memory" if number == signal.SIGKILL else ""
    return f"{signal.Signals(number).name}{hint}"


def python_module(name: str, *arguments: str | Path) -> list[str | Path]:
    """Returns the command that runs a module. -P keeps files in the working folder from shadowing imports."""
    return [sys.executable, "-P", "-m", name, *arguments]


def engine_environment() -> dict[str, str]:
    """Returns the environment for an engine, which needs neither the service's token nor Redis."""
    secret = ("TINCT_TOKEN", "TINCT_REDIS_URL", "REDIS_PASSWORD")
    return {name: value for name, value in os.environ.items() if name not in secret}


def spawn(
    command: Sequence[str | Path], *, when_orphaned: int = signal.SIGKILL, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts a child in a session of its own, so that Ctrl-C reaches only the parent, which stops it in order."""
    parent = os.getpid()
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: die_with(parent, when_orphaned),
        **options,
    )


def stop(child: subprocess.Popen[bytes], grace: float) -> None:
    """Asks a child from `spawn` to end, then kills it and its process group. Ctrl-C cuts the wait short."""
    child.terminate()
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        child.wait(grace)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


class SignalFlag:
    """A flag that a signal handler can set safely.

    threading.Event takes a lock, so a handler that interrupts the holder of that lock would deadlock.
    """

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, seconds: float) -> bool:
        """Sleeps unless the flag is set, and returns whether it is set."""
        time.sleep(0 if self._is_set else seconds)
        return self._is_set
