"""Queues the export of a job's checkpoint as a task, once however often it is asked for."""

import errno
import os
from contextlib import suppress

from tinct_core.config.values import Precision
from tinct_core.queue.job_queue import JobQueue
from tinct_core.queue.job_store import UNREADABLE, SubmittedRun
from tinct_core.queue.names import ACTIVE
from tinct_core.queue.tasks import HELD_CHECKPOINT, ExportRequest, Task
from tinct_core.runs.checkpoint_index import CheckpointIndex
from tinct_core.runs.exports import checkpoint_folder, hold_checkpoint
from tinct_core.runs.model_files import Export, describe, folder_for
from tinct_core.runs.run import ExportRecord, Run
from tinct_core.system.errors import Conflict, NotFound
from tinct_core.system.files import MIN_FREE_BYTES, free_bytes, locked, size_of


def submit_export(queue: JobQueue, run: SubmittedRun, step: int | None, dtype: Precision | None) -> SubmittedRun:
    """Queues a task that exports and verifies a checkpoint, unless one is doing that or has done it. Returns the task.

    With no `step`, it is the newest. Raises an OSError if the disk has no room for the files.
    """
    if step is None and not (step := run.newest_checkpoint()):
        raise Conflict(f"job {run.id} has no checkpoint to export")
    try:
        with locked(run.path / ".export-requests.lock", wait=True):
            return _earlier_task(queue, run, step, dtype) or _create(queue, run, step, dtype)
    except FileNotFoundError:
        queue.jobs.get(run.id)  # This raises NotFound if the job was deleted meanwhile.
        raise NotFound(f"the checkpoint of step {step} has just been removed") from None


def verified_export(run: Run, step: int, dtype: Precision | None) -> Export | None:
    """Returns the export if it exists and is verified. An earlier release's does not count: it may list captions."""
    export = describe(run, folder := folder_for(run, step, dtype))
    return export if export.check == "verified" and (folder / ExportRecord.FILE).exists() else None


def _earlier_task(queue: JobQueue, run: SubmittedRun, step: int, dtype: Precision | None) -> SubmittedRun | None:
    """Returns the same task if it is active, or if its files are there. Any other is deleted, to be asked anew."""
    for earlier in queue.jobs.tasks_of(run.id):
        with suppress(NotFound, Conflict, *UNREADABLE):
            if (request := earlier.read(Task).export) and (request.checkpoint, request.dtype) == (step, dtype):
                status = earlier.state.status
                if status in ACTIVE or (status == "succeeded" and verified_export(run, step, dtype)):
                    return earlier
                queue.delete(earlier.id)
    return None


def _create(queue: JobQueue, run: SubmittedRun, step: int, dtype: Precision | None) -> SubmittedRun:
    if free_bytes(run.path) < MIN_FREE_BYTES + _least_bytes(run, step):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    task = Task(subject=run.id, export=ExportRequest(checkpoint=step, dtype=dtype))
    with queue.jobs.creating_task(task, f"Export {run.state.name} at step {step}") as folder:
        hold_checkpoint(run, step, folder.path / HELD_CHECKPOINT)
    queue.wake_workers()
    return folder


def _least_bytes(run: Run, step: int) -> int:
    """Returns the size of the checkpoint's weights in half precision. No export is smaller."""
    folder = checkpoint_folder(run, step)
    try:
        return sum(size_of(folder / name) for name in CheckpointIndex.read_from(folder).weights) // 2
    except UNREADABLE:
        return 0  # The task will say that the checkpoint is damaged.
