"""Routes for submitting, reading, cancelling and deleting jobs."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel

from tinct_core.job import Job
from tinct_core.jobs import JobView
from tinct_core.plan import Check
from tinct_core.tail import Tail
from tinct_web.api.shared import TheQueue, TheRun

router = APIRouter(prefix="/jobs", tags=["jobs"])


class JobPage(BaseModel):
    items: list[JobView]
    total: int


@router.post("", status_code=HTTPStatus.CREATED)
def submit(job: Job, queue: TheQueue, idempotency_key: Annotated[str | None, Header(min_length=1)] = None) -> JobView:
    """Checks the job, freezes its data and queues it. Sent again with the same key, it gives the same job."""
    return queue.submit(job, idempotency_key).view()


@router.post("/check", response_model_exclude_unset=True)
def check(job: Job, queue: TheQueue) -> Check:
    """What would be trained and how. Nothing is queued."""
    return queue.plan(job).check()


@router.get("")
def list_jobs(
    queue: TheQueue, limit: Annotated[int, Query(ge=1, le=500)] = 50, offset: Annotated[int, Query(ge=0)] = 0
) -> JobPage:
    """Newest first."""
    runs = queue.jobs.all()
    return JobPage(items=[run.view() for run in runs[offset : offset + limit]], total=len(runs))


@router.get("/{id}")
def read_job(run: TheRun) -> JobView:
    return run.view()


@router.delete("/{id}", status_code=HTTPStatus.NO_CONTENT)
def delete_job(id: str, queue: TheQueue) -> None:
    """Removes a job that has ended, with its checkpoints and its model."""
    queue.delete(id)


@router.post("/{id}/cancel")
def cancel(id: str, queue: TheQueue) -> JobView:
    """A running job turns `cancelled` once its process is gone."""
    return queue.cancel(id).view()


@router.get("/{id}/logs", response_class=PlainTextResponse)
def logs(run: TheRun) -> StreamingResponse:
    def chunks() -> Iterator[str]:
        tail = Tail(run.log_file)
        while lines := tail.new_lines():
            yield "\n".join(lines) + "\n"

    return StreamingResponse(chunks(), media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"})


@router.get("/{id}/metrics")
def metrics(run: TheRun, after: Annotated[int, Query(ge=0)] = 0) -> list[dict[str, Any]]:
    """One row for each update after step `after`."""
    return [row for row in run.metrics() if row["step"] > after]
