"""Exports and verifies one checkpoint of a run, for a queued task or for `tinct export`.

It works on the CPU, since the run may be training on the GPU.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinct_core.config.values import Precision
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.export.exporter import export_kept_checkpoint
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.runtime.device import HOST
from tinct_core.engine.runtime.outcome import first_line
from tinct_core.runs.exports import HELD_FOR_EXPORT, hold_checkpoint
from tinct_core.runs.run import Run
from tinct_core.system.errors import Failure, NotFound, Refusal
from tinct_core.system.files import is_disk_full, locked
from tinct_core.system.settings import Settings

log = logging.getLogger(__name__)


def export_checkpoint(
    run: Run, step: int, dtype: Precision | None, held: Path, settings: Settings, reporter: Reporter
) -> Path:
    """Exports the checkpoint, and returns the export's folder.

    `held` is the folder to work in, which may hold the checkpoint already. It is removed, also after a failure.
    """
    with _explaining_errors(run, step), _removing(held):
        for leftover in held.glob(".*"):
            shutil.rmtree(leftover)
        checkpoint = Checkpoint(next(held.glob("step-*"), None) or hold_checkpoint(run, step, held))
        reporter.stage("downloading")
        model = ModelFiles.fetch(run.manifest.base, run.job.model, settings.folder("cache"))
        return export_kept_checkpoint(run, checkpoint, model, HOST, dtype=dtype, reporter=reporter, scratch=held)


def export_here(run: Run, step: int, dtype: Precision | None, settings: Settings) -> Path:
    """Exports the checkpoint with no queue, and returns the export's folder."""
    # One at a time, since each loads a whole model into the host's memory.
    with _explaining_errors(run, step), locked(settings.folder("cache") / ".exports.lock", wait=True):
        shutil.rmtree(held := run.exports / HELD_FOR_EXPORT, ignore_errors=True)
        return export_checkpoint(run, step, dtype, held, settings, Reporter(run, silent=True))


@contextmanager
def _removing(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _explaining_errors(run: Run, step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not run.manifest_file.exists():
            raise Failure(f"The run was deleted while step {step} was exported.", "unusable") from None
        if is_disk_full(error):
            cause = f"The disk is full, so step {step} was not exported; make room, and export it again."
            raise Failure(cause, "disk_full") from None
        if isinstance(error, NotFound):
            cause = f"The checkpoint of step {step} has been deleted since this export was asked for."
            raise Failure(cause, "unusable") from None
        if isinstance(error, Failure | Refusal):
            raise
        log.exception("The export failed.", extra={"console": False})
        raise Failure(f"Step {step} was not exported. {type(error).__name__}: {first_line(error)}") from None
