"""`tinct train`: trains a job in this process, with no server or queue."""

import sys
from contextlib import ExitStack
from pathlib import Path

from tinct_core.config.job_file import load_job
from tinct_core.config.topology import Topology
from tinct_core.models.profile_store import tracing_in_this_process
from tinct_core.runs.run import Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.errors import Failure, Stopped
from tinct_core.system.settings import Settings


def train_job(settings: Settings, job_file: Path, output: Path, machine: int | None, rendezvous: str | None) -> None:
    job = load_job(job_file)
    topology = Topology.from_torchrun(job) or Topology.of(job.hardware, machine, rendezvous)
    # The other machines store only their copy of the data. Each has a folder of its own, in case the disk is shared.
    is_machine_0 = topology.machine == 0
    path = output if is_machine_0 else output / f"machine-{topology.machine}"
    with ExitStack() as stack:
        run = Run(path)
        if not topology.torchrun_rank:  # Under torchrun, each machine's first process opens the run for the others.
            with tracing_in_this_process():
                run, warnings = stack.enter_context(open_run(job, path, FileAccess(settings, submitted=False)))
            for warning in warnings:
                print(f"Warning: {warning}", file=sys.stderr)

        # Imported once the job is accepted, since torch takes seconds to load.
        from tinct_core.engine.tasks.train import execute

        try:
            execute(run, settings, topology, console=True)
        except (Stopped, KeyboardInterrupt):
            raise Failure("Run the same command again to continue from the last checkpoint.") from None
    if not topology.torchrun_rank:
        print(run.output if is_machine_0 else "Training is done. Machine 0 exports and verifies the model.")
