"""Routes that export a job's checkpoints. A worker does that, so the web host never loads a model."""

import asyncio
import errno
import os
import time
from http import HTTPStatus

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from tinct_core.config.options import Section
from tinct_core.config.values import Precision
from tinct_core.queue.export_tasks import submit_export, verified_export
from tinct_core.queue.job_queue import JobQueue
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.names import ACTIVE
from tinct_core.queue.task_queue import TaskView, task_view, task_views
from tinct_core.queue.tasks import ExportRequest
from tinct_core.runs.model_files import Export, exports_of
from tinct_core.runs.run import Artifact
from tinct_core.system.errors import Conflict, Failure, NotFound
from tinct_web.api.dependencies import QueueDep, TrainingRunDep

router = APIRouter(prefix="/jobs", tags=["exports"])

POLL_SECONDS = 0.5
SECONDS_WITHOUT_A_WORKER = 20
"""How long a request waits for an export that nothing can start. A worker that is restarting is back by then."""


class ExportList(BaseModel):
    items: list[Export]
    tasks: list[TaskView]
    """The 50 newest export tasks."""


class Dtype(Section):
    """The options of an export whose step is in the URL."""

    dtype: Precision | None = None
    """The precision of the weights. Default: the job's `output.dtype`."""


@router.get("/{id}/exports")
def list_exports(run: TrainingRunDep, queue: QueueDep) -> ExportList:
    """Lists the job's model files, with the check that each has had, and the tasks that make more."""
    return ExportList(items=exports_of(run), tasks=task_views(queue, run.id, exports=True))


@router.post("/{id}/exports", status_code=HTTPStatus.CREATED)
def queue_export(run: TrainingRunDep, queue: QueueDep, body: ExportRequest | None = None) -> TaskView:
    """Queues a task that exports and verifies a checkpoint. The same request again gives the same task."""
    body = body or ExportRequest()
    return task_view(queue, submit_export(queue, run, body.checkpoint, body.dtype))


@router.post("/{id}/checkpoints/{step}/export")
async def export_step(
    step: int, run: TrainingRunDep, queue: QueueDep, request: Request, body: Dtype | None = None
) -> list[Artifact]:
    """Exports a checkpoint as a verified model, and returns its files. That can take minutes.

    If it cannot be verified, since its checkpoint is pruned or no worker runs, a file that was read back is returned.
    """
    dtype = body.dtype if body else None
    if export := await run_in_threadpool(_existing_export, queue, run, step, dtype):
        return export.files
    waiter = _Waiter(queue, await run_in_threadpool(submit_export, queue, run, step, dtype))
    while not await run_in_threadpool(waiter.is_done):
        if await request.is_disconnected():
            return []  # Nobody reads this. The task goes on.
        await asyncio.sleep(POLL_SECONDS)
    if export := await run_in_threadpool(verified_export, run, step, dtype):
        return export.files
    raise NotFound(f"the export of step {step} was made, and has been deleted since")


def _existing_export(queue: JobQueue, run: SubmittedRun, step: int, dtype: Precision | None) -> Export | None:
    """Returns the export that answers a request without a task, if there is one."""
    can_verify = step in run.checkpoint_folders() and queue.snapshot().machines
    if (export := verified_export(run, step, dtype)) or can_verify:
        return export
    usable = (export for export in exports_of(run) if export.check != "failed")
    return next((export for export in usable if export.step == step and dtype in (None, export.dtype)), None)


class _Waiter:
    """Watches an export task for a request that waits for it."""

    def __init__(self, queue: JobQueue, task: SubmittedRun) -> None:
        self._queue, self._task, self._could_run_at = queue, task, time.monotonic()

    def is_done(self) -> bool:
        """Tells whether the task has succeeded. Raises if it has ended otherwise, or if nothing can start it."""
        try:
            view, snapshot = self._queue.view(self._task), self._queue.snapshot()
        except NotFound:
            raise NotFound("the export, or its job, was deleted meanwhile") from None
        if view.error_kind == "disk_full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if view.status == "failed":
            raise Failure(view.error or "The export failed.")
        if view.status not in (*ACTIVE, "succeeded"):
            raise Conflict(f"the export was {view.status}")
        if not view.waiting_for or (snapshot.machines and not snapshot.obstacle):
            self._could_run_at = time.monotonic()
        elif time.monotonic() - self._could_run_at >= SECONDS_WITHOUT_A_WORKER:
            raise Conflict(f"the export waits for {view.waiting_for}. It stays queued as {view.id}; ask again later")
        return view.status == "succeeded"
