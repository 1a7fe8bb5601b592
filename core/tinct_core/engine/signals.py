"""Stopping between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tinct_core.processes import SignalFlag


@contextmanager
def stop_requests() -> Iterator[SignalFlag]:
    """Turns SIGTERM and the first Ctrl-C into a request. A signal that the process ignores stays ignored."""
    requested = SignalFlag()

    def request(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
