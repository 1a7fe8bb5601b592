"""The worker: keeps one slot running for each device, and puts lost jobs back in the queue."""

import logging
import os
import signal
import subprocess
import time

from redis import RedisError

from tinct_core.gpus import visible_gpus
from tinct_core.processes import SignalFlag, python_module, spawn, stop
from tinct_core.queue import JobQueue
from tinct_core.settings import Settings
from tinct_worker.devices import VARIABLE, find_devices
from tinct_worker.supervisor import SECONDS_TO_CHECKPOINT

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RECOVERIES = 10
SECONDS_TO_STOP = SECONDS_TO_CHECKPOINT + 5


def work(settings: Settings, devices: int | None) -> None:
    """Runs until SIGTERM or Ctrl-C, then checkpoints the running jobs and puts them back in the queue."""
    queue = JobQueue(settings)
    queue.require_redis()
    found = find_devices(devices)
    environment = os.environ | {VARIABLE: ",".join(found)}
    stopping = SignalFlag()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    log.info("The worker is ready, with %d %s device(s).", len(found), "GPU" if visible_gpus() else "CPU")

    slots: dict[int, subprocess.Popen[bytes]] = {}
    next_recovery = 0.0
    try:
        while not stopping.is_set():
            for index in range(len(found)):
                if index not in slots or slots[index].poll() is not None:
                    slots[index] = spawn(python_module("tinct_worker.slot"), env=environment)
            if time.monotonic() >= next_recovery:
                _recover(queue)
                next_recovery = time.monotonic() + SECONDS_BETWEEN_RECOVERIES
            stopping.wait(1)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for slot in slots.values():
            slot.terminate()  # All at once, so that they checkpoint side by side.
        for slot in slots.values():
            stop(slot, SECONDS_TO_STOP)


def _recover(queue: JobQueue) -> None:
    try:
        queue.recover()
    except RedisError as error:
        log.warning("Redis does not answer: %s", error)
