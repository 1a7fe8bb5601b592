"""This machine's devices, and reserving them for one job at a time."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from tinct_core.errors import Refusal
from tinct_core.files import locked
from tinct_core.gpus import visible_gpus
from tinct_core.settings import Settings

VARIABLE = "TINCT_WORKER_DEVICES"
"""How a worker hands its devices to its slots."""


def find_devices(count: int | None) -> list[str]:
    """The GPUs' UUIDs. Without a GPU, a device is a share of this worker's CPU."""
    if gpus := visible_gpus():
        if count and count > len(gpus):
            raise Refusal.of("--devices", f"this machine shows {len(gpus)} GPU(s), not {count}")
        return [gpu.uuid for gpu in gpus[:count]]
    return [f"cpu-{socket.gethostname()}-{os.getpid()}-{index}" for index in range(count or 1)]


@dataclass(frozen=True)
class Reservation:
    devices: list[str]
    out_of: int
    locks: list[int]

    @property
    def environment(self) -> dict[str, str]:
        """The variables that confine an engine to these devices."""
        if not self.devices[0].startswith("cpu-"):
            return {"CUDA_VISIBLE_DEVICES": ",".join(self.devices)}
        cores = max(1, len(os.sched_getaffinity(0)) * len(self.devices) // self.out_of)
        return {"OMP_NUM_THREADS": str(cores)} if self.out_of > 1 else {}


@contextmanager
def reserve(
    settings: Settings, devices: Sequence[str], count: int, wait: Callable[[], bool]
) -> Iterator[Reservation | None]:
    """Waits for `count` of `devices`. `wait` pauses, and returns False to give up, which yields None.

    One job at a time gathers devices and keeps those it has, so a stream of small jobs cannot starve a large one.
    """
    folder = settings.folder("devices")
    with ExitStack() as held:
        locks: dict[str, int] = {}
        with ExitStack() as turn:
            has_turn = False
            while len(locks) < count:
                with suppress(BlockingIOError):
                    has_turn = has_turn or bool(turn.enter_context(locked(folder / f"{devices[0]}.turn", wait=False)))
                for device in devices if has_turn else ():
                    if device not in locks and len(locks) < count:
                        with suppress(BlockingIOError):
                            locks[device] = held.enter_context(locked(folder / f"{device}.lock", wait=False))
                if len(locks) < count and not wait():
                    break
        yield Reservation(list(locks), len(devices), list(locks.values())) if len(locks) == count else None
