"""`python -m tinct_core.engine.export RUN CHECKPOINT` exports it on the CPU, since the GPU may be training."""

import sys
from pathlib import Path

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export import export_kept
from tinct_core.engine.hardware import HOST
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.logs import hide_loading_bars
from tinct_core.errors import Failure, Refusal
from tinct_core.runs import Run

if __name__ == "__main__":
    hide_loading_bars()
    try:
        run = Run(Path(sys.argv[1]))
        export_kept(run, Checkpoint(Path(sys.argv[2])), ModelFiles.fetch(run.manifest.base, run.job.model), HOST)
    except (Failure, Refusal) as error:
        sys.exit(str(error))
