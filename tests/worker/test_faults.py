"""Kills each process of a real `tinct up`, during training and during a checkpoint, and checks that no job is harmed.

The long form prints its figures: uv run pytest tests/worker/test_faults.py --exhaustive -k long -n0 -s
"""

import itertools
import random
import shutil
import signal
import statistics
import time

import httpx2
import psutil
import pytest

from tests.service import alive, send, supervisor_of
from tests.support import wait_for
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.runs.run import Progress

VICTIMS = ["rank", "keeper", "supervisor", "slot", "worker", "web", "redis", "redis with its data", "everything"]
MOMENTS = ["training", "checkpoint"]


class FaultInjector:
    def __init__(self, start_server, tmp_path, seed):
        self._start = lambda: start_server("--devices", "2", TINCT_ALLOWED_PATHS=str(tmp_path.parent))
        self.server, self.rng = self._start(), random.Random(seed)
        self.runs, self.seen, self.recoveries = [], set(), []

    def kill_during(self, job, victim, moment):
        while not (frozen := self._freeze_ranks(run := self._active_run(job), moment)):
            pass
        before = {*self.server.descendants(), psutil.Process(self.server.process.pid)}
        self.seen |= before
        started, checkpoint = time.monotonic(), run.newest_checkpoint()
        self._kill(victim, frozen)
        send(frozen, signal.SIGCONT)
        if victim in ("rank", "keeper", "supervisor", "slot", "worker", "everything"):
            wait_for(lambda: not alive(frozen), 30)
            wait_for(lambda: run.newest_checkpoint() > checkpoint + 3 or run.state.status not in ("queued", "running"))
            self.recoveries.append(time.monotonic() - started)

    def _active_run(self, job):
        if not self.runs or self.runs[-1].state.status not in ("queued", "running"):
            wait_for(self._is_healthy)
            self.runs.append(SubmittedRun(self.server.home / "runs" / self.server.submit(job)))
        return self.runs[-1]

    def _is_healthy(self):
        try:
            return self.server.api.get("/healthz").is_success
        except httpx2.TransportError:  # The connection belonged to the web process that was killed.
            return False

    def _freeze_ranks(self, run, moment):
        """Freezes the job's ranks at the given moment and returns them. Returns [] if training has already ended."""

        def is_saving():
            return any(run.scratch.glob(".*.partial"))

        def is_training():
            return run.read(Progress).stage == "training"

        wait_for(lambda: (is_training() and self._ranks(run)) or run.state.status not in ("queued", "running"), 180)
        ranks = self._ranks(run)
        time.sleep(self.rng.uniform(0, 0.2))
        while is_training() and alive(ranks):
            if is_saving() == (moment == "checkpoint"):
                send(ranks, signal.SIGSTOP)
                wait_for(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in alive(ranks)))
                if is_saving() == (moment == "checkpoint") and is_training():
                    return ranks
                send(ranks, signal.SIGCONT)
            time.sleep(0.001)
        return []

    def _ranks(self, run):
        """Returns the processes that train. With one device, that is the engine itself."""
        return self.server.running("tinct-rank" if run.state.needs.devices > 1 else "tinct-engine")

    def _kill(self, victim, ranks):
        server, up = self.server, psutil.Process(self.server.process.pid)
        [engine] = server.running("tinct-engine")
        if victim == "everything":
            everything = [up, *server.descendants()]
            send(everything, signal.SIGSTOP)
            send(everything, signal.SIGKILL)
            server.process.wait()
            self.server = self._start()  # As Docker or systemd would.
        elif victim.startswith("redis"):
            wait_for(self._is_healthy)
            [redis] = server.running("-server")
            up.suspend()
            redis.kill()
            if victim.endswith("data"):
                shutil.rmtree(server.home / "redis" / "appendonlydir")
            up.resume()
        elif victim in ("web", "worker"):
            wait_for(lambda: server.running(f"tinct_cli {victim}"))[0].kill()
        else:
            supervisor = supervisor_of(engine)
            others = {"keeper": engine.parent(), "supervisor": supervisor, "slot": supervisor.parent()}
            others.get(victim, self.rng.choice(ranks)).kill()

    def check_and_stop(self):
        wait_for(self._is_healthy)
        statuses = [self.server.wait_until_ended(run.id)["status"] for run in self.runs]
        assert statuses == ["succeeded"] * len(self.runs)
        assert not self.server.running("tinct-engine") + self.server.running("tinct-rank")
        assert not any(path for run in self.runs for path in run.scratch.glob("*"))
        self.seen |= set(self.server.descendants())
        assert self.server.press_ctrl_c() == 0
        assert alive(self.seen) == []


@pytest.mark.timeout(600)
def test_short(start_server, job, unbroken, tmp_path):
    """Kills a rank, the supervisor, and everything at once. `test_long` kills each process alone too."""
    equals_unbroken, injector = unbroken(job(60)), FaultInjector(start_server, tmp_path, seed=0)
    victims = ["rank", "supervisor", "everything"]
    for victim, moment in zip(injector.rng.sample(victims, len(victims)), itertools.cycle(MOMENTS)):
        injector.kill_during(job(60), victim, moment)
    injector.check_and_stop()
    assert all(equals_unbroken(run.path) for run in injector.runs)


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_long(start_server, job, unbroken, tmp_path):
    injector, started = FaultInjector(start_server, tmp_path, seed=2), time.monotonic()
    jobs = {devices: job(200, hardware={"devices": devices}) for devices in (1, 2)}
    equals_unbroken = {devices: unbroken(fields) for devices, fields in jobs.items()}
    kills = list(itertools.product(VICTIMS, MOMENTS)) * 2
    for fields in jobs.values():
        for victim, moment in injector.rng.sample(kills, len(kills)):
            injector.kill_during(fields, victim, moment)
        wait_for(lambda: injector.runs[-1].state.status not in ("queued", "running"), 180)
    injector.check_and_stop()
    assert all(equals_unbroken[run.state.needs.devices](run.path) for run in injector.runs)
    print(
        f"\n{2 * len(kills)} kills of {len(injector.runs)} jobs in {time.monotonic() - started:.0f} s. "
        f"{len(injector.recoveries)} ended the engine; to its next new checkpoint it took "
        f"{statistics.median(injector.recoveries):.1f} s in the median and {max(injector.recoveries):.1f} s at most."
    )
