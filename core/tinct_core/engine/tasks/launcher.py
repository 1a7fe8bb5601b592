"""Starts one process for each of this machine's ranks, and ends them all as soon as any rank on any machine fails.

torchrun, which `accelerate launch` calls, restarts ranks only with the same arguments and detaches them from its
process group. Here a restart takes a smaller execution plan, and the ranks die with the launcher.
"""

import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, field, replace
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import torch

from tinct_core.config.topology import Topology
from tinct_core.engine.parallel.rendezvous import Rendezvous, open_rendezvous
from tinct_core.engine.parallel.watch import POLL_SECONDS, SECONDS_OF_SILENCE, AttemptMonitor, publish
from tinct_core.engine.reporting.logs import logging_to
from tinct_core.engine.runtime.forking import why_not_fork
from tinct_core.engine.runtime.oom_killer import oom_kills
from tinct_core.engine.runtime.out_of_memory import is_out_of_host_memory, is_out_of_memory
from tinct_core.engine.runtime.outcome import FallbackLimits, Outcome, RestartRequired, explain_error, failure_kind
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.runtime.signals import handling, stop_requests
from tinct_core.engine.training.fallback import HOST_RAN_OUT, FallbackPolicy
from tinct_core.engine.training.rank import train_rank
from tinct_core.planner.devices import DeviceSpec
from tinct_core.runs.run import Run
from tinct_core.system.errors import Failure, Refusal, Stopped
from tinct_core.system.processes import LOCKS, describe_signal, die_with, set_name
from tinct_core.system.settings import Settings

log = logging.getLogger(__name__)


def rank_processes() -> Any:
    """Returns the multiprocessing context that starts ranks. A fork need not import, but is not always safe."""
    return multiprocessing.get_context("spawn" if why_not_fork() else "fork")


class _Locks:
    """Passes the launcher's file locks to a spawned rank, so that they are held until the last rank ends."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([DupFd(int(descriptor)) for descriptor in os.environ.get(LOCKS, "").split()],)


@dataclass(frozen=True)
class LaunchAttempt:
    """All that a rank's process needs to start. Each restart has the next `number`, and new `limits`."""

    run: Path
    settings: Settings
    topology: Topology
    rendezvous: Rendezvous
    console: bool
    device_spec: DeviceSpec
    number: int
    limits: FallbackLimits
    locks: object = field(default_factory=_Locks)
    """Nothing reads this. Pickling it is what gives a rank its copies of the locks."""

    def store(self, users: str) -> torch.distributed.Store:
        """Connects to this attempt's part of the store for the "launchers" or for the "ranks"."""
        return self.rendezvous.open(f"{self.number}/{users}")


def launch(
    run: Path, settings: Settings, topology: Topology, device_spec: DeviceSpec, limits: FallbackLimits, *, console: bool
) -> None:
    """Runs this machine's ranks until every rank has trained the last step, restarting them when one asks for that.

    If a rank fails or is stopped, this raises the first cause, on every machine.
    """
    if topology.machines > 1:
        log.info("Waiting for all %d machines.", topology.machines)
    processes = rank_processes()  # It comes before the store's thread, which a rank does not miss.
    with open_rendezvous(topology) as rendezvous:
        attempt = LaunchAttempt(run, settings, topology, rendezvous, console, device_spec, number=0, limits=limits)
        while outcome := _run_ranks(attempt, processes):
            if outcome.traceback:
                log.error("%s", outcome.traceback, extra={"console": False})
            if outcome.limits is None:
                raise outcome.error()
            log.warning("%s All ranks start again from the last checkpoint.", outcome.message)
            attempt = replace(attempt, number=attempt.number + 1, limits=outcome.limits)


def _run_ranks(attempt: LaunchAttempt, processes: Any) -> Outcome | None:
    """Starts the ranks once, and returns why they ended early, or None if all ranks finished."""
    topology = attempt.topology
    monitor = AttemptMonitor(attempt.store("launchers"), topology, joined=attempt.number > 0)
    ranks: dict[int, BaseProcess] = {}
    kills = oom_kills()
    try:
        for local_rank in topology.local_ranks:
            process = processes.Process(target=run_rank, args=(attempt, local_rank), daemon=True)
            # The rank inherits the ignoring of Ctrl-C. The launcher gets Ctrl-C too, and passes it on once.
            with handling(signal.SIGINT, signal.SIG_IGN):
                process.start()
            ranks[topology.machine * topology.devices + local_rank] = process
        monitor.start()  # Only now, so that a fork inherits no lock that it holds, and no handler of SIGTERM.
        with stop_requests() as stop:
            terminated = False
            while not ((outcome := monitor.outcome) or monitor.all_finished):
                time.sleep(POLL_SECONDS)
                if stop.is_set() and not terminated:
                    terminated = True
                    for process in ranks.values():
                        process.terminate()
                codes = {rank: process.exitcode for rank, process in ranks.items()}
                for rank, code in codes.items():
                    if code:
                        oom_killed = code == -signal.SIGKILL and oom_kills() > kills and not terminated
                        restart = _with_less_host_memory(attempt) if oom_killed else None
                        monitor.tell(restart or _exit_outcome(rank, code, asked_to_stop=terminated))
                if set(codes.values()) == {0}:
                    monitor.finished = True
    finally:
        for process in ranks.values():
            process.kill()
        for process in ranks.values():
            process.join()
    monitor.join(timeout=5)
    return outcome


def _with_less_host_memory(attempt: LaunchAttempt) -> Outcome | None:
    """Returns a restart with a plan that needs less host RAM, if there is such a plan."""
    fallback = FallbackPolicy(Run(attempt.run), attempt.device_spec, attempt.limits)
    if (limits := fallback.with_less_host_memory()) is None:
        return None
    return Outcome(kind="again", message=fallback.announcement(limits, HOST_RAN_OUT), limits=limits)


def _exit_outcome(rank: int, code: int, *, asked_to_stop: bool) -> Outcome:
    """Returns the outcome for a rank that exited without publishing one."""
    if asked_to_stop and code == -signal.SIGTERM:
        return Outcome(kind="stopped", message="Stopped before the next step began.")
    if code < 0:
        return Outcome(kind="lost", message=f"Rank {rank} was ended by {describe_signal(-code)}.")
    return Outcome(kind="failed", message=f"Rank {rank} ended with status {code}; its output has the cause.")


def run_rank(attempt: LaunchAttempt, local_rank: int) -> None:
    """Trains as one rank, publishes any error for the launchers, and exits. It is the main function of a process."""
    die_with(os.getppid())
    launcher = multiprocessing.parent_process()
    if launcher and not launcher.is_alive():  # The launcher died while this process was importing.
        os._exit(1)
    set_name("tinct-rank")
    warnings.simplefilter("ignore")
    topology, run = attempt.topology, Run(attempt.run)
    attempt.rendezvous.configure_backends(override=topology.machines == 1)
    if topology.torchrun_rank is None:  # torchrun divides the cores between its processes itself.
        torch.set_num_threads(max(1, torch.get_num_threads() // topology.devices))

    peers = Peers(topology, local_rank, attempt.store("ranks"))
    try:
        peers.barrier()  # Only now is every machine's run folder sure to be ready.
        with logging_to(run.log_file, console=attempt.console, rank=peers.rank):
            train_rank(run, attempt.settings, peers, attempt.device_spec, attempt.limits)
        peers.barrier()
        status = 0
    except BaseException as error:
        if _is_from_the_network(error):
            # Most likely another rank has died. Its launcher will say how, and that must come first.
            time.sleep(SECONDS_OF_SILENCE + 5)
        publish(attempt.store("launchers"), _error_outcome(error, peers.rank, run))
        status = 1
    finally:
        sys.stderr.flush()
    os._exit(status)  # Tearing down a process group waits for ranks that may be gone.


def _is_from_the_network(error: BaseException | None) -> bool:
    """Tells whether a collective or the store failed, which usually means that another rank is gone."""
    if error is None or is_out_of_memory(error) or is_out_of_host_memory(error):  # NCCL allocates too.
        return False
    is_network_error = isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error)
    return is_network_error or _is_from_the_network(error.__cause__)


def _error_outcome(error: BaseException, rank: int, run: Run) -> Outcome:
    """Converts a rank's exception into the outcome that it publishes."""
    details = f"On rank {rank}:\n{''.join(traceback.format_exception(error))}"
    if isinstance(error, Refusal):
        return Outcome(kind="refused", message=str(error), problems=list(error.problems))
    if isinstance(error, Stopped):
        return Outcome(kind="stopped", message=str(error))
    if isinstance(error, Failure):
        return Outcome(kind="failed", message=str(error), failure_kind=error.kind)
    if isinstance(error, RestartRequired):
        cause = details if error.__cause__ else ""
        return Outcome(kind="again", message=str(error), limits=error.limits, traceback=cause)
    if _is_from_the_network(error):
        message = f"Rank {rank} timed out waiting for the others: one of them hangs, or the network is down."
        return Outcome(kind="lost", message=message, traceback=details)
    message = f"Rank {rank}: {explain_error(error, run)}"
    return Outcome(kind="failed", message=message, failure_kind=failure_kind(error), traceback=details)
