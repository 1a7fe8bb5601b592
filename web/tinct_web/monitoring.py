"""The monitoring routes: /healthz, and /metrics for Prometheus."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, get_args

from fastapi import APIRouter
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tinct_core.queue.job_queue import JobQueue
from tinct_core.queue.names import Status
from tinct_core.queue.views import job_views, worker_views
from tinct_core.system.errors import Refusal
from tinct_core.system.files import free_bytes
from tinct_web.api.dependencies import QueueDep
from tinct_web.auth import HEALTH

router = APIRouter(tags=["monitoring"])


def _redis_answers(queue: JobQueue) -> bool:
    try:
        queue.require_redis()
    except Refusal:
        return False
    return True


@router.head(HEALTH, include_in_schema=False)
@router.get(HEALTH)
def health(queue: QueueDep) -> JSONResponse:
    """Answers 200 if Redis is reachable, and 503 if not. It needs no token."""
    if _redis_answers(queue):
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "Redis does not answer"}, HTTPStatus.SERVICE_UNAVAILABLE)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(queue: QueueDep) -> Response:
    """Returns gauges of the jobs, devices and disk, in Prometheus' text format."""
    return Response(generate_latest(_Gauges(queue)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class _Gauges(Collector):
    queue: JobQueue

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs, snapshot = self.queue.jobs, self.queue.snapshot()
        yield GaugeMetricFamily("tinct_redis_up", "Whether Redis answers.", _redis_answers(self.queue))
        yield GaugeMetricFamily("tinct_disk_free_bytes", "Free disk space.", free_bytes(self.queue.settings.home))
        yield GaugeMetricFamily("tinct_workers", "Workers that are online.", len(snapshot.machines))
        counts = jobs.index.now().counts
        yield _gauge("jobs", "Jobs by status.", ["status"], {(status,): counts[status] for status in get_args(Status)})

        running = job_views(jobs, snapshot, [id for id, state in snapshot.states.items() if state.status == "running"])
        for name, description in (
            ("step", "Steps done."),
            ("steps", "Total steps."),
            ("seconds_left", "Seconds left in the current stage."),
        ):
            yield _gauge(f"job_{name}", description, ["id"], {(job.id,): getattr(job, name) for job in running})
        interruptions = {(id,): state.interruptions for id, state in snapshot.states.items()}
        yield _gauge("job_interruptions", "Interruptions since the last new checkpoint.", ["id"], interruptions)

        devices = {(worker.name, device.id): device for worker in worker_views(snapshot) for device in worker.devices}
        for name, description, value in (
            ("busy", "Whether a job is using the device.", lambda device: bool(device.job)),
            ("load_ratio", "The device's utilization, from 0 to 1.", lambda device: device.load),
            ("memory_bytes", "The device's total memory.", lambda device: device.memory),
            ("memory_used_bytes", "The device's memory in use by any program.", lambda device: device.memory_used),
        ):
            values = {labels: value(device) for labels, device in devices.items()}
            yield _gauge(f"device_{name}", description, ["worker", "device"], values)


def _gauge(name: str, description: str, labels: list[str], values: Mapping[Any, float | None]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"tinct_{name}", description, labels=labels)
    for key, value in values.items():
        if value is not None:
            gauge.add_metric(key, value)
    return gauge
