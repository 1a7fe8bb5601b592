"""The worker's main process: announces this machine in Redis, keeps a slot for each device, and places jobs."""

import logging
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from redis import RedisError

from tinct_core.doctor.self_test import is_being_tested, is_tested
from tinct_core.queue.abandoned import remove_abandoned_folders
from tinct_core.queue.disk_usage import remove_leftovers
from tinct_core.queue.job_queue import JobQueue
from tinct_core.queue.machines import Machine
from tinct_core.system.caches import prune_cache
from tinct_core.system.errors import Refusal
from tinct_core.system.processes import SignalFlag, adopt_orphans, end_descendants, python_module, spawn, stop
from tinct_core.system.settings import Settings
from tinct_worker.devices import bound_socket, chosen_gpus, describe_machine, unique_worker_name
from tinct_worker.dispatch import Dispatcher, rq_queue
from tinct_worker.supervisor import ADDRESS, DEVICE_COUNT, SECONDS_TO_CHECKPOINT
from tinct_worker.warm_engine import FORK_SERVER, WarmEngine

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CLEANUPS, SECONDS_BETWEEN_QUICK_CLEANUPS = 600, 30
SECONDS_TO_STOP = SECONDS_TO_CHECKPOINT + 10


def work(settings: Settings, devices: int | None, address: str | None = None) -> None:
    """Runs until SIGTERM or Ctrl-C, then checkpoints the running jobs and puts them back in the queue."""
    queue = JobQueue(settings)
    queue.require_redis()
    try:
        bound_socket(settings, address).close()
    except OSError as error:
        raise Refusal.of("--address", f"{address} is not one of this machine's addresses ({error})") from None
    with unique_worker_name(settings) as name:
        worker = Worker(queue, name, devices, address)
        try:
            worker.run()
        finally:
            worker.stop()


class Worker:
    """Owns this machine's slots (RQ workers), warm engine and self-test, and survives their deaths and Redis's."""

    def __init__(self, queue: JobQueue, name: str, devices: int | None, address: str | None) -> None:
        self._queue, self._name, self._gpus = queue, name, chosen_gpus(devices)
        self._count = len(self._gpus) or devices or 1
        self._environment = os.environ | {DEVICE_COUNT: str(self._count), ADDRESS: address or ""}
        self._dispatcher = Dispatcher(queue.jobs, queue.redis)
        self._slots: list[subprocess.Popen[bytes]] = []
        self._self_test: subprocess.Popen[bytes] | None = None
        self._warm_engine: WarmEngine | None = None
        self._stopping = SignalFlag()
        self._redis_is_down = False

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._stopping.set())
        adopt_orphans()
        self._start_warm_engine()
        self._start_self_test()
        threading.Thread(target=self._clean_up_periodically, daemon=True).start()
        log.info("%s is ready, with %d %s device(s).", self._name, self._count, "GPU" if self._gpus else "CPU")
        while not self._stopping.is_set():
            try:
                self._serve()
            except RedisError as error:
                if not self._redis_is_down:
                    log.warning("Redis does not answer. Running jobs go on, and the others wait. %s", error)
                self._redis_is_down = True
                self._recover()
                self._stopping.wait(0.5)

    def _start_warm_engine(self) -> None:
        if self._queue.settings.warm_start and FORK_SERVER not in self._environment:
            try:
                self._warm_engine = WarmEngine()
                self._environment[FORK_SERVER] = self._warm_engine.address
            except OSError as error:
                log.warning("No engine can be kept warm, so each job imports its libraries: %s", error)

    def _start_self_test(self) -> None:
        """Starts the self-test if a GPU has not been tested with these software versions.

        The test is of speed-ups such as torch.compile, which a CPU does not use by default.
        """
        if not all(is_tested(gpu.uuid) for gpu in self._gpus):
            log.info("Testing the GPUs first, which takes about two minutes, once for each software version.")
            self._self_test = spawn(python_module("tinct_worker.self_test", str(self._count)))

    def _describe(self) -> Machine:
        machine = describe_machine(self._name, self._gpus, self._count)
        if self._gpus:
            for device in machine.devices:
                # `tinct doctor` shows by its device locks. The worker's own self-test counts before it has any lock.
                device.testing = bool(self._self_test) or is_being_tested(self._queue.settings, device.id)
        return machine

    def _serve(self) -> None:
        """Runs a round each second, or sooner when woken, until the worker stops or Redis fails."""
        machines = self._queue.machines
        with machines.listen() as wakeups:
            while not self._stopping.is_set():
                self._recover()
                machines.announce(self._describe())
                self._redis_is_down = False
                # An export takes no device, so it can find every slot busy. Only then is one more started.
                while len(self._slots) < self._count + self._lacks_a_slot():
                    self._slots.append(spawn(python_module("tinct_worker.slot", self._name), env=self._environment))
                self._dispatcher.place()
                if wakeups.get_message(timeout=1):
                    while wakeups.get_message():
                        pass

    def _lacks_a_slot(self) -> bool:
        return len(self._slots) == self._count and rq_queue(self._queue.redis, self._name).count > 0

    def _recover(self) -> None:
        """Kills the orphans of dead slots and supervisors, which this process has adopted, and requeues their jobs."""
        self._slots = [slot for slot in self._slots if slot.poll() is None]
        if self._self_test and self._self_test.poll() is not None:
            self._self_test = None
        children = (*self._slots, *self._dispatcher.resolvers.running(), self._self_test)
        spare = [child.pid for child in children if child]
        if self._warm_engine:
            self._warm_engine.keep_running()
            spare += self._warm_engine.process_ids()
        end_descendants(spare, patience=1)
        self._dispatcher.recover()

    def _clean_up_periodically(self) -> None:
        """Removes leftovers and prunes the cache. It is slow, so it has a thread."""
        settings, jobs, due = self._queue.settings, self._queue.jobs, time.monotonic()
        while True:
            try:
                remove_abandoned_folders(jobs)
                if time.monotonic() >= due:
                    due = time.monotonic() + SECONDS_BETWEEN_CLEANUPS
                    remove_leftovers(settings, jobs)
                    prune_cache(settings, settings.cache_bytes)
            except OSError as error:
                log.warning("Cleaning up TINCT_HOME failed: %s", error)
            time.sleep(SECONDS_BETWEEN_QUICK_CLEANUPS)

    def stop(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(RedisError):
            self._queue.machines.withdraw(self._name)
        for slot in self._slots:
            slot.terminate()  # All are signalled first, so that they save their checkpoints in parallel.
        for slot in self._slots:
            stop(slot, SECONDS_TO_STOP)
        end_descendants(patience=5)
        self._dispatcher.recover()
