"""Routes for submitting, reading and controlling jobs."""

from http import HTTPStatus
from typing import Annotated, Any, Self

from fastapi import APIRouter, Body, Header, Query
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import Field, model_validator

from tinct_core.config.job import Job
from tinct_core.config.options import Section
from tinct_core.planner.known_gpus import described_devices
from tinct_core.queue.disk_usage import Freed, clear_checkpoints
from tinct_core.queue.names import Status
from tinct_core.queue.views import JobPage, JobView, job_page
from tinct_core.runs.curves import POINTS, Curves, curves, metrics_after
from tinct_core.runs.scorecard import Scorecard, scorecard
from tinct_core.submission.prepare import JobCheck
from tinct_core.system.tail import chunks, start_of_last_lines
from tinct_web.api.dependencies import Count, QueueDep, RunDep

router = APIRouter(prefix="/jobs", tags=["jobs"])


class Resumption(Section):
    hardware: dict[str, Any] | None = None
    """The options of the job's `hardware` table to change."""


class Extension(Resumption):
    steps: int | None = Field(default=None, ge=1)
    """The new total number of steps."""
    epochs: int | None = Field(default=None, ge=1)
    """The new total number of epochs, in place of `steps`."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("must have either steps or epochs, as the new total")
        return self


class Move(Section):
    position: int = Field(ge=1)
    """The new position. 1 is the front of the queue, and any number past its end means the end."""


@router.post("", status_code=HTTPStatus.CREATED)
def submit(job: Job, queue: QueueDep, idempotency_key: Annotated[str | None, Header(min_length=1)] = None) -> JobView:
    """Checks the job, copies its data and queues it. A repeat with the same Idempotency-Key returns the same job."""
    return queue.view(queue.submit(job, idempotency_key))


@router.post("/check", response_model_exclude_unset=True)
def check(
    job: Job,
    queue: QueueDep,
    gpu: Annotated[str | None, Query(description="Plan for this GPU, such as `RTX 4090`, not the workers.")] = None,
    host_memory: Annotated[float | None, Query(description="With `gpu`: the RAM in GiB. Default: 32.")] = None,
) -> JobCheck:
    """Returns what would be trained and how. Nothing is queued."""
    return queue.prepare(job, described_devices(gpu, host_memory)).check()


@router.get("")
def list_jobs(
    queue: QueueDep,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    offset: Count = 0,
    search: Annotated[str, Query(max_length=200, description="Words that the name or the id must contain.")] = "",
    status: Status | None = None,
) -> JobPage:
    """Lists the jobs, newest first."""
    return job_page(
        queue.jobs, queue.snapshot(), queue.jobs.index.now().find(search, status), limit=limit, offset=offset
    )


@router.get("/{id}")
def read_job(run: RunDep, queue: QueueDep) -> JobView:
    return queue.view(run)


@router.get("/{id}/logs", response_class=PlainTextResponse)
def logs(
    run: RunDep,
    offset: Annotated[Count, Query(description="Start at this byte.")] = 0,
    tail: Annotated[Count | None, Query(description="Return only this many last lines.")] = None,
) -> StreamingResponse:
    """Returns the job's log. The header `Log-Offset` says at which byte of the log the response starts."""
    start = max(offset, start_of_last_lines(run.log_file, tail) if tail is not None else 0)
    return StreamingResponse(chunks(run.log_file, start), media_type="text/plain", headers={"Log-Offset": str(start)})


@router.get("/{id}/metrics")
def metrics(run: RunDep, after: Count = 0) -> list[dict[str, Any]]:
    """Returns a row of metrics for each training step after step `after`."""
    return metrics_after(run, after)


@router.get("/{id}/curves")
def read_curves(run: RunDep, points: Annotated[int, Query(ge=1, le=5000)] = POINTS) -> Curves:
    """Returns each metric as a curve, averaged down to at most `points` points."""
    return curves(run, points)


@router.get("/{id}/scores")
def read_scores(id: str, queue: QueueDep) -> Scorecard:
    """Returns each scored step's scores, the recommended step with its reason, and its pictures at other strengths."""
    run = queue.jobs.get_job(id)
    return scorecard(run, queue.view(run).steps)


@router.post("/{id}/cancel")
def cancel(id: str, queue: QueueDep) -> JobView:
    """Cancels a job and keeps its checkpoints. A running job becomes `cancelled` once its processes have ended."""
    return queue.view(queue.stop(id, "cancel"))


@router.post("/{id}/pause")
def pause(id: str, queue: QueueDep) -> JobView:
    """Pauses a job. A running job finishes its step, saves a checkpoint, frees its devices, and becomes `paused`."""
    return queue.view(queue.stop(id, "pause"))


@router.post("/{id}/resume")
def resume(id: str, queue: QueueDep, options: Resumption | None = None) -> JobView:
    """Queues a paused, failed or cancelled job again. It continues from its last checkpoint.

    `hardware` may also be changed for a job that waits.
    """
    return queue.view(queue.resume(id, options.hardware if options else None))


@router.post("/{id}/extend")
def extend(id: str, options: Extension, queue: QueueDep) -> JobView:
    """Gives a job that is not running another length, no less than the steps that are done, and queues it."""
    length = options.model_dump(include={"steps", "epochs"}, exclude_none=True)
    return queue.view(queue.extend(id, length, options.hardware))


@router.post("/{id}/clone", status_code=HTTPStatus.CREATED)
def clone(id: str, queue: QueueDep, changes: Annotated[dict[str, Any] | None, Body()] = None) -> JobView:
    """Submits a copy of the job. The body holds the options to change, and null removes one."""
    return queue.view(queue.clone(id, changes or {}))


@router.post("/{id}/move")
def move(id: str, options: Move, queue: QueueDep) -> JobView:
    """Moves a waiting job to another position in the queue."""
    return queue.view(queue.move(id, options.position))


@router.post("/{id}/go-ahead")
def go_ahead(id: str, queue: QueueDep) -> JobView:
    """Starts a waiting task next. If it must, a training job stops at a checkpoint for it, and goes on afterwards."""
    return queue.view(queue.go_ahead(id))


@router.delete("/{id}", status_code=HTTPStatus.NO_CONTENT)
def delete_job(id: str, queue: QueueDep) -> None:
    """Removes a job that has ended or is paused, with its checkpoints and its model."""
    queue.delete(id)


@router.delete("/{id}/checkpoints")
def delete_checkpoints(run: RunDep, all: bool = False) -> Freed:
    """Deletes the job's checkpoints except the newest and the recommended one.

    With `all` it deletes those too, and the job can then not be extended.
    """
    return Freed(bytes=clear_checkpoints(run, everything=all))
