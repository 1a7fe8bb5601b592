"""A job's life as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterable

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from tinct_core.jobs import ENDED, JobView, SubmittedRun
from tinct_core.tail import Tail
from tinct_web.api.shared import TheRun

router = APIRouter(prefix="/jobs", tags=["jobs"])

POLL_SECONDS = 0.5


class _Watcher:
    def __init__(self, run: SubmittedRun) -> None:
        self._run, self._log, self._metrics = run, Tail(run.log_file), Tail(run.metrics_file)
        self._step = 0
        self._samples: set[str] = set()
        self._view: JobView | None = None
        self.ended = False

    def news(self) -> list[ServerSentEvent]:
        view = self._run.view()  # Read first: if it has ended, the files read below are complete.
        lines, rows = self._log.new_lines(), self._metrics.new_lines()
        events = [ServerSentEvent(event="log", data=line) for line in lines]
        for row in map(json.loads, rows):
            if row["step"] > self._step:  # A resume rewrites the file.
                self._step = row["step"]
                events.append(ServerSentEvent(event="metrics", data=row))
        for sample in self._run.artifacts(("samples",)):
            if sample.path not in self._samples:
                self._samples.add(sample.path)
                events.append(ServerSentEvent(event="sample", data=sample))

        self.ended = view.status in ENDED and not (lines or rows)
        if view != self._view and (self.ended or view.status not in ENDED):
            self._view = view
            events.append(ServerSentEvent(event="status", data=view))
        return events


@router.get("/{id}/events", response_class=EventSourceResponse)
async def events(run: TheRun) -> AsyncIterable[ServerSentEvent]:
    """`log`, `metrics`, `sample` and `status` events, from the job's start. The last one is its final status."""
    watcher = _Watcher(run)
    while not watcher.ended:
        news = await run_in_threadpool(watcher.news)
        for event in news:
            yield event
        if not watcher.ended:
            await asyncio.sleep(0 if len(news) > 100 else POLL_SECONDS)
