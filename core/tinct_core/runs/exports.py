"""Lists a run's checkpoints with their exports, and holds a checkpoint while it is exported or tried."""

import errno
import os
import re
import shutil
from pathlib import Path

from pydantic import BaseModel

from tinct_core.runs.model_files import Export, exports_of
from tinct_core.runs.run import Artifact, Report, Run
from tinct_core.system.errors import Failure, NotFound
from tinct_core.system.files import atomic_folder, is_disk_full, link_or_copy

HELD_FOR_EXPORT = ".checkpoint"
"""The folder in `exports/` in which `tinct export` works."""


def download_name(artifact: str) -> str:
    """Returns the name to save an artifact under. An export gets its step, since all of a run's have the same name."""
    match = re.fullmatch(r"exports/(step-\d[^/]*)/([^/]+?)((\.diffusers)?\.safetensors)", artifact)
    return f"{match[2]}-{short_name(match[1])}{match[3]}" if match else artifact.rpartition("/")[2]


def short_name(export: str) -> str:
    """Returns an export's name without the zeros that pad its step, such as `step-400-fp32`."""
    return re.sub(r"^step-0+(?=\d)", "step-", export)


class KeptCheckpoint(BaseModel):
    """A step for which the run has a checkpoint, an export, or both."""

    step: int
    recommended: bool
    has_checkpoint: bool
    """Whether its checkpoint is still there, so that it can be tried, verified or exported again."""
    files: list[Artifact]
    """The files of its first export, if it has one."""
    verified: bool
    """Whether those files passed the full verification."""
    exports: list[Export]


def kept_checkpoints(run: Run) -> list[KeptCheckpoint]:
    """Lists the steps that have a checkpoint or an export, oldest first."""
    checkpoints, recommended = run.checkpoint_folders(), run.read_or_default(Report).recommended
    by_step: dict[int, list[Export]] = {step: [] for step in checkpoints}
    for export in exports_of(run):
        by_step.setdefault(export.step, []).append(export)
    return [
        KeptCheckpoint(
            step=step,
            recommended=step == recommended,
            has_checkpoint=step in checkpoints,
            files=exports[0].files if exports else [],
            verified=bool(exports) and exports[0].check == "verified",
            exports=exports,
        )
        for step, exports in sorted(by_step.items())
    ]


def hold_checkpoint(run: Run, step: int, held: Path) -> Path:
    """Hard-links a checkpoint into `held`, since training may prune it at any moment. Returns the new folder."""
    folder = checkpoint_folder(run, step)
    try:
        with atomic_folder(held / folder.name, held) as copy:
            shutil.copytree(folder, copy, copy_function=link_or_copy, dirs_exist_ok=True)
    except (FileNotFoundError, shutil.Error) as error:
        if is_disk_full(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        checkpoint_folder(run, step)  # This raises NotFound if it was pruned or deleted meanwhile.
        raise Failure(f"The checkpoint of step {step} could not be held: {error}") from None
    return held / folder.name


def checkpoint_folder(run: Run, step: int) -> Path:
    """Returns the folder of a checkpoint, or raises NotFound."""
    if step not in (folders := run.checkpoint_folders()):
        raise NotFound(f"there is no checkpoint of step {step}; the run has {list(folders) or 'none'}")
    return folders[step]
