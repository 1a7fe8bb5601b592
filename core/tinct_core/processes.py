"""Child processes that cannot outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def die_with(parent: int, signal_number: int = signal.SIGKILL) -> None:
    """Has Linux signal this process when the thread that started it ends, even by SIGKILL."""
    if sys.platform == "linux":
        _libc.prctl(PR_SET_PDEATHSIG, int(signal_number))
    if os.getppid() != parent:
        os._exit(1)


def describe_signal(number: int) -> str:
    hint = ", which usually means that the machine ran out of memory" if number == signal.SIGKILL else ""
    return f"{signal.Signals(number).name}{hint}"


def python_module(name: str, *arguments: str | Path) -> list[str | Path]:
    """The command that runs one of Tinct's modules. -P keeps files in the working folder from shadowing imports."""
    return [sys.executable, "-P", "-m", name, *arguments]


def without_secrets() -> dict[str, str]:
    """The environment for an engine, which needs neither the service's token nor Redis."""
    return {name: value for name, value in os.environ.items() if name not in ("TINCT_TOKEN", "TINCT_REDIS_URL")}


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
    """What signal handlers set. threading.Event takes a lock, and a handler that interrupts its holder deadlocks."""

    def __init__(self) -> None:
        self._raised = False

    def set(self) -> None:
        self._raised = True

    def is_set(self) -> bool:
        return self._raised

    def wait(self, seconds: float) -> bool:
        """Pauses, unless it is set. Returns whether it is."""
        time.sleep(0 if self._raised else seconds)
        return self._raised
