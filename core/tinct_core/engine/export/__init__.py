"""From the last checkpoint to the files that users download."""

import logging

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.adapter import AdapterFile
from tinct_core.engine.export.card import model_card
from tinct_core.engine.export.folder import full_formats
from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.verification import verify
from tinct_core.engine.hardware import Device, release_memory
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.methods import trains_base
from tinct_core.engine.progress import Reporter
from tinct_core.errors import Failure
from tinct_core.files import atomic_folder
from tinct_core.runs import Run

log = logging.getLogger(__name__)


def formats_for(run: Run, model: ModelFiles, device: Device) -> list[Format]:
    return full_formats(run, model, device) if trains_base(run.job) else [AdapterFile(run, model, device)]


def export(run: Run, model: ModelFiles, checkpoint: Checkpoint, device: Device, reporter: Reporter) -> None:
    """Writes `output/` and verifies it. A file that fails stays there, and its card says so."""
    formats = formats_for(run, model, device)
    names = " and ".join(f"output/{each.name}" for each in formats)
    with atomic_folder(run.output, run.scratch) as folder:
        reporter.stage("exporting")
        for each in formats:
            each.write(checkpoint, folder / each.name)
            release_memory()
        reporter.stage("verifying")
        verification = verify(formats, checkpoint, folder)
        (folder / "README.md").write_text(model_card(run, formats[0].name, verification), encoding="utf-8")

    reporter.report(verified=not verification.problems, verification=verification)
    if verification.problems:
        raise Failure(f"{names} was saved but failed verification: {'; '.join(verification.problems)}.")
    log.info("Verified %s with the stock diffusers loader.", names)
    if verification.caution:
        log.warning("%s", verification.caution)
