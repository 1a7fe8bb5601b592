"""From the last checkpoint to the files that users download."""

import logging

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.card import model_card
from tinct_core.engine.export.formats import format_for
from tinct_core.engine.export.verification import verify
from tinct_core.engine.hardware import Device, release_memory
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.progress import Reporter
from tinct_core.errors import Failure
from tinct_core.files import atomic_folder
from tinct_core.runs import Run

log = logging.getLogger(__name__)


def export(run: Run, model: ModelFiles, checkpoint: Checkpoint, device: Device, reporter: Reporter) -> None:
    """Writes `output/` and verifies it. A file that fails stays there, and its card says so."""
    exported = format_for(run, model, device)
    with atomic_folder(run.output, run.scratch) as folder:
        reporter.stage("exporting")
        exported.write(checkpoint, folder / exported.name)
        release_memory()
        reporter.stage("verifying")
        verification = verify(exported, checkpoint, folder / exported.name)
        (folder / "README.md").write_text(model_card(run, exported.name, verification), encoding="utf-8")

    reporter.report(verified=not verification.problems, verification=verification)
    if verification.problems:
        raise Failure(f"output/{exported.name} was saved but failed verification: {'; '.join(verification.problems)}.")
    log.info("Verified output/%s with the stock diffusers loader.", exported.name)
    if verification.caution:
        log.warning("%s", verification.caution)
