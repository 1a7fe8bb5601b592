"""The panel that follows one job."""

import math
from contextlib import suppress
from typing import Any

import gradio as gr
import pandas

from tinct_core.errors import Conflict, Failure, NotFound
from tinct_core.exports import export_checkpoint
from tinct_core.jobs import SubmittedRun
from tinct_core.queue import JobQueue
from tinct_core.scheduling.state import ENDED
from tinct_core.tail import last_lines
from tinct_web.ui import markup

REFRESH_SECONDS = 1.5
JOBS_LISTED = 50
POINTS_PLOTTED = 200  # Thousands would keep the browser busy, and the means are easier to read.
LOG_LINES = 200
NO_JOB = "<p>No jobs yet. Add photos, say what they show, and press <b>Start training</b>.</p>"
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}


class JobPanel:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self._picker = gr.Dropdown(label="Job", visible=False, allow_custom_value=True)
        self._status = gr.HTML(elem_id="status")
        self._cancel = gr.Button("Cancel job", variant="stop", size="sm", visible=False)
        self._downloads = gr.HTML(elem_id="downloads")
        with gr.Row(equal_height=True):
            self._checkpoint = gr.Dropdown(label="Checkpoint", visible=False, allow_custom_value=True, scale=2)
            self._export = gr.Button("Make a model file", visible=False)
        self._exported = gr.HTML(elem_id="exported")
        self._previews = gr.HTML(elem_id="previews")
        self._loss = gr.LinePlot(x="step", y="loss", label="Loss", height=240, visible=False, elem_id="loss")
        self._log = gr.Textbox(label="Log", lines=8, max_lines=8, interactive=False, visible=False, elem_id="log")
        self._shown = gr.State({})
        self._optional = [self._cancel, self._checkpoint, self._export, self._log, self._loss]

    def follow(self, page: gr.Blocks, started: gr.State) -> None:
        page.load(self._on_load, outputs=self._picker, **QUIET)
        started.change(self._choices, started, self._picker, **QUIET)
        self._cancel.click(self._on_cancel, self._picker, **QUIET)
        self._export.click(self._on_export, [self._picker, self._checkpoint], self._exported, api_visibility="private")
        self._picker.change(lambda: "", outputs=self._exported, **QUIET)
        self._picker.change(None, self._picker, js="id => { if (id) history.replaceState(null, '', '?job=' + id) }")
        gr.on(
            [gr.Timer(REFRESH_SECONDS).tick, self._picker.change, page.load],
            self._refresh,
            [self._picker, self._shown],
            [self._status, self._downloads, self._previews, self._shown, *self._optional],
            concurrency_limit=None,
            **QUIET,
        )

    def _on_load(self, request: gr.Request) -> gr.Dropdown:
        return self._choices(dict(request.query_params).get("job"))

    def _choices(self, wanted: str | None) -> gr.Dropdown:
        runs = self._queue.jobs.all()[:JOBS_LISTED]
        choices = [(f"{run.state.name} ({run.state.created:%Y-%m-%d %H:%M} UTC)", run.id) for run in runs]
        return gr.Dropdown(choices, value=wanted or (runs[0].id if runs else None), visible=bool(runs))

    def _on_cancel(self, id: str) -> None:
        with suppress(Conflict, NotFound):  # It ended first, and the next refresh shows how.
            self._queue.stop(id, "cancel")

    def _on_export(self, id: str, step: str | None) -> str:
        if not (step and step.isdecimal()):
            return markup.error("Choose a checkpoint from the list.")
        try:
            run = self._queue.jobs.get(id)
            return markup.exports(export_checkpoint(run, int(step), self._queue.settings), run)
        except (NotFound, Failure) as error:
            return markup.error(str(error))

    def _refresh(self, id: str | None, shown: dict[int, Any]) -> dict[Any, Any]:
        """Sends only what changed, so that previews do not flicker and the log keeps its scroll position."""
        try:
            run = self._queue.jobs.get(id or "")
            job, log = self._queue.view(run), last_lines(run.log_file, LOG_LINES)
            kept = [(f"Step {step}", str(step)) for step in reversed(run.checkpoint_folders())]
            now: dict[Any, Any] = {
                self._status: markup.status(job),
                self._cancel: gr.update(visible=job.status not in ENDED),
                self._downloads: markup.downloads(run, job),
                self._checkpoint: gr.update(choices=kept, value=kept[0][1] if kept else None, visible=bool(kept)),
                self._export: gr.update(visible=bool(kept)),
                self._previews: markup.previews(run),
                self._log: gr.update(value=log, visible=bool(log)),
                self._loss: gr.update(visible=job.step > 0, key=(run.id, job.step)),
            }
        except (NotFound, FileNotFoundError):
            now = {
                self._status: markup.error("There is no such job.") if id else NO_JOB,
                **dict.fromkeys([self._downloads, self._previews], ""),
                **{part: gr.update(visible=False) for part in self._optional},
            }

        seen = {part._id: hash(repr(update)) for part, update in now.items()}
        changes = {part: update for part, update in now.items() if seen[part._id] != shown.get(part._id)}
        if changes.get(self._loss, {}).pop("key", None):
            changes[self._loss]["value"] = _curve(run)  # Costly, so made only when the step has moved.
        return {**changes, self._shown: seen}


def _curve(run: SubmittedRun) -> pandas.DataFrame:
    rows = pandas.DataFrame(run.metrics(), columns=["step", "loss"])
    width = max(1, math.ceil(len(rows) / POINTS_PLOTTED))
    return rows.groupby(rows.index // width).agg({"step": "max", "loss": "mean"})
