"""`tinct train`."""

import logging
import sys
from pathlib import Path

from tqdm import tqdm

from tinct_core.errors import Failure
from tinct_core.jobfile import load_job
from tinct_core.plan import Access
from tinct_core.resume import open_run
from tinct_core.settings import Settings


class _Console(logging.Handler):
    """The engine's messages, above the progress bar. Tracebacks stay in train.log."""

    def emit(self, record: logging.LogRecord) -> None:
        # `main` prints the error that ends the run, and the bar shows the progress on a terminal.
        if not hasattr(record, "ends_run") and not (hasattr(record, "progress") and sys.stderr.isatty()):
            tqdm.write(record.getMessage(), file=sys.stderr)


def train_job(settings: Settings, job_file: Path, output: Path) -> None:
    with open_run(load_job(job_file), output.absolute(), Access(settings, submitted=False)) as (run, warnings):
        for warning in warnings:
            print(f"Warning: {warning}", file=sys.stderr)

        # Imported once the job is accepted, since torch takes seconds to load.
        from tinct_core.engine.stages import execute
        from tinct_core.engine.train import Stopped

        logging.getLogger("tinct_core").addHandler(_Console())
        try:
            execute(run, settings)
        except (Stopped, KeyboardInterrupt):
            raise Failure("Run the same command again to continue from the last checkpoint.") from None
    print(run.output)
