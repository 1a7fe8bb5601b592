"""Runs one training job or task: `python -m tinct_core.engine RUN TOPOLOGY`.

A worker's supervisor starts it, and holds the run's lock. TOPOLOGY is a `Topology` as JSON.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from tinct_core.config.topology import Topology
from tinct_core.engine.runtime.oom_killer import be_killed_first
from tinct_core.engine.tasks.train import execute
from tinct_core.runs.run import Run
from tinct_core.system.errors import Failure, Refusal, Stopped
from tinct_core.system.processes import LISTENER, set_name
from tinct_core.system.settings import Settings


def main(folder: str, topology: str) -> int:
    set_name("tinct-engine")
    run, settings = Run(Path(folder)), Settings.from_environment()
    try:
        if run.is_task:
            from tinct_core.engine.tasks.queued_task import run_task  # A job need not load the captioners.

            be_killed_first()
            run_task(run, settings)
        else:
            listener = int(os.environ[LISTENER]) if os.environ.get(LISTENER) else None
            execute(run, settings, replace(TypeAdapter(Topology).validate_json(topology), listener=listener))
    except (Failure, Refusal, Stopped) as error:
        return getattr(error, "EXIT_STATUS", 1)  # The cause is in the log and the report.
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # A normal exit unloads the libraries, which would keep the GPUs from the next job for a second.
