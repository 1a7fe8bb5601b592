"""The route that streams a job's log, metrics, previews and status as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.sse import KEEPALIVE_COMMENT
from pydantic_core import to_json

from tinct_core.queue.job_queue import JobQueue
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.names import ENDED
from tinct_core.queue.views import JobView
from tinct_core.system.errors import NotFound
from tinct_core.system.tail import Tail, start_of_last_lines
from tinct_web.api.dependencies import Count, QueueDep, RunDep

router = APIRouter(prefix="/jobs", tags=["jobs"])

POLL_SECONDS = 0.5
PING_SECONDS = 15
"""A stream that has been silent for this long gets a comment, or a proxy would close it."""


class EventStream(StreamingResponse):
    """Server-sent events, many to a write. FastAPI's own response takes 0.1 ms for each, and a log can be long."""

    media_type = "text/event-stream"


def _event(kind: bytes, data: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind, to_json(data, ensure_ascii=True, inf_nan_mode="null"))


class _Watcher:
    """Reads a run's files, and turns what is new in them into events."""

    def __init__(self, queue: JobQueue, run: SubmittedRun, tail: int | None) -> None:
        self._queue, self._run = queue, run
        self._log, self._metrics = (
            Tail(file, 0 if tail is None else start_of_last_lines(file, tail))
            for file in (run.log_file, run.metrics_file)
        )
        self._samples_changed: float | None = None
        self._step = 0
        self._samples: set[str] = set()
        self._view: JobView | None = None
        self.ended = self._is_behind = False

    async def stream(self) -> AsyncIterator[bytes]:
        last_sent = time.monotonic()
        while not self.ended:
            events = await run_in_threadpool(self.new_events)
            if events or time.monotonic() - last_sent > PING_SECONDS:
                yield b"".join(events) or KEEPALIVE_COMMENT
                last_sent = time.monotonic()
            if not (self.ended or self._is_behind):
                await asyncio.sleep(POLL_SECONDS)

    def new_events(self) -> list[bytes]:
        try:
            # The status is read first, because the files of a job that has ended are complete.
            view = self._queue.view(self._run)
        except NotFound:
            self.ended = True
            return []
        lines, rows = self._log.new_lines(), self._metrics.new_lines()
        events = [_event(b"log", line) for line in lines]
        for line in rows:
            with suppress(ValueError):
                # A resume rewrites the file, so rows can come twice.
                if (row := json.loads(line))["step"] > self._step:
                    self._step = row["step"]
                    events.append(_event(b"metrics", row))
        for sample in self._run.artifacts(("samples",)) if self._may_have_new_samples() else ():
            if sample.path not in self._samples:
                self._samples.add(sample.path)
                events.append(_event(b"sample", sample))

        self.ended = view.status in ENDED and not (lines or rows)
        self._is_behind = view.status in ENDED or len(events) > 100
        if view != self._view and (self.ended or view.status not in ENDED):
            self._view = view
            events.append(_event(b"status", view))
        return events

    def _may_have_new_samples(self) -> bool:
        """Returns whether the previews' folder may have changed since the last call.

        It can change twice within one tick of the clock, so its mtime is trusted only once it is 2 s old.
        """
        changed = self._run.samples.stat().st_mtime if self._run.samples.exists() else 0
        known, self._samples_changed = self._samples_changed, changed if time.time() - changed > 2 else None
        return changed != known


@router.get("/{id}/events", response_class=EventStream)
def events(run: RunDep, queue: QueueDep, request: Request, tail: Count | None = None) -> EventStream:
    """Streams `log`, `metrics`, `sample` and `status` events from the job's start. The last is its final status.

    With `tail`, the log and the metrics start with that many of their last lines.
    """
    stream = () if request.method == "HEAD" else _Watcher(queue, run, tail).stream()
    return EventStream(stream, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
