"""The worker: keeps one slot running for each device, and puts lost jobs back in the queue."""

import logging
import os
import signal
import subprocess
import threading
import time

from redis import RedisError

from tinct_core.errors import Refusal
from tinct_core.gpus import visible_gpus
from tinct_core.processes import python_module, spawn, stop
from tinct_core.queue import JobQueue
from tinct_core.settings import Settings
from tinct_worker.supervisor import SECONDS_TO_CHECKPOINT

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RECOVERIES = 10
SECONDS_TO_STOP = SECONDS_TO_CHECKPOINT + 5


def device_environments(count: int | None) -> list[dict[str, str]]:
    """For each device, the variables that confine an engine to it. Without a GPU, a device is a share of the CPU."""
    if gpus := visible_gpus():
        if count and count > len(gpus):
            raise Refusal.of("--devices", f"this machine shows {len(gpus)} GPU(s), not {count}")
        return [{"CUDA_VISIBLE_DEVICES": gpu.uuid} for gpu in gpus[:count]]
    if count is None or count == 1:
        return [{}]
    return [{"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))}] * count


def work(settings: Settings, devices: int | None) -> None:
    """Runs until SIGTERM or Ctrl-C, then checkpoints the running jobs and puts them back in the queue."""
    queue = JobQueue(settings)
    queue.require_redis()
    environments = device_environments(devices)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    log.info("The worker is ready, with %d %s device(s).", len(environments), "GPU" if visible_gpus() else "CPU")

    slots: dict[int, subprocess.Popen[bytes]] = {}
    next_recovery = 0.0
    try:
        while not stopping.is_set():
            for index, environment in enumerate(environments):
                if index not in slots or slots[index].poll() is not None:
                    slots[index] = spawn(python_module("tinct_worker.slot"), env=os.environ | environment)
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
