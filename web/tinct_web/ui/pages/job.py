"""The page of one job: its progress, downloads, previews, curves and log."""

from typing import Any

from tinct_core.config.job import Hardware
from tinct_core.queue.disk_usage import clear_checkpoints
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.runs.curves import curves
from tinct_core.runs.previews import previews_by_step
from tinct_core.runs.run import Report
from tinct_core.runs.scorecard import SCORES, SEEDS, Scorecard, columns, curve, scorecard, shown_scores
from tinct_core.system.files import size_in_words
from tinct_core.system.tail import last_lines
from tinct_core.system.wording import ADAPTER_TITLES
from tinct_web.ui.charts import Chart, Series
from tinct_web.ui.page import Notice, Payload, Query, positive_int
from tinct_web.ui.pages.downloads import DownloadActions

LOG_LINES = 200
STEPS_SHOWN = 7


class JobPage(DownloadActions):
    name = "job"
    after_delete = "/jobs"

    def template_values(self, query: Query) -> dict[str, Any]:
        run = self.queue.jobs.get_job(query.id)
        job = self.queue.view(run)
        report, options = run.read_or_default(Report), run.written_job()
        previews = previews_by_step(run)
        steps = list(previews) if query.get("previews") == "all" else _steps_to_show(list(previews), report.recommended)
        return {
            "job": job,
            "options": options,
            "adapter": ADAPTER_TITLES.get(options.method.kind),
            "revision": run.job_file.stat().st_mtime_ns,  # What is typed into a form is kept until the job changes.
            "tuned": _tuned_options(options.hardware),
            "settings": run.job_file.read_text(encoding="utf-8"),
            "report": report,
            **_score_values(scorecard(run, job.steps), job.steps, shows_all=query.get("previews") == "all"),
            "previews": {step: previews[step] for step in steps},
            "preview_count": len(previews),
            "charts": _charts(run, job.steps),
            "checkpoint_steps": run.checkpoint_folders(),
            **self.download_values(run),
            "log": last_lines(run.log_file, LOG_LINES),
        }

    def do_extend(self, payload: Payload) -> Notice:
        run = self.queue.extend(payload["id"], {"steps": positive_int(payload, "steps")})
        if run.state.status == "succeeded":
            return Notice("The extension is taken back.")
        if run.steps == run.newest_checkpoint():
            return Notice("It trains no further. A worker makes the model from its last checkpoint.")
        return Notice(f"It is queued to train to step {run.steps:,}.")

    def do_resume_on(self, payload: Payload) -> None:
        hardware: dict[str, Any] = {key: positive_int(payload, key) for key in ("devices", "machines")}
        hardware["precision"] = payload.get("precision")
        if payload.get("reset"):
            hardware |= dict.fromkeys(_tuned_options(self.queue.jobs.get_job(payload["id"]).written_job().hardware))
        self.queue.resume(payload["id"], hardware)

    def do_clear_checkpoints(self, payload: Payload) -> Notice:
        return Notice(f"Freed {size_in_words(clear_checkpoints(self.queue.jobs.get(payload['id'])))}.")


def _tuned_options(hardware: Hardware) -> list[str]:
    """Returns the hardware options that are not at auto, apart from those that the form has inputs for."""
    return list(hardware.model_dump(exclude_defaults=True, exclude={"devices", "machines", "precision"}))


def _steps_to_show(steps: list[int], recommended: int | None) -> list[int]:
    """Picks a few steps spread evenly from the first to the last. The recommended one replaces its nearest."""
    if len(steps) <= STEPS_SHOWN:
        return steps
    chosen = [steps[round(index * (len(steps) - 1) / (STEPS_SHOWN - 1))] for index in range(STEPS_SHOWN)]
    if recommended in steps and recommended not in chosen:
        chosen[chosen.index(min(chosen[1:-1], key=lambda step: abs(step - (recommended or 0))))] = recommended
    return chosen


def _score_values(card: Scorecard, steps: int, *, shows_all: bool) -> dict[str, Any]:
    scores = {at.step: at for at in card.steps}
    scored_steps = list(scores) if shows_all else _steps_to_show(list(scores), card.recommended)
    charted = [score for score in shown_scores(card.steps) if score.field not in ("copies", "overall")]
    series = [Series(curve(card.steps, score), score.title, colour) for colour, score in enumerate(charted)]
    return {
        "scorecard": card,
        "scores": scores,
        "scored_steps": scored_steps,
        "score_table": columns([scores[step] for step in scored_steps]),
        "meanings": {score.title: score.meaning for score in (*SCORES, SEEDS)},
        "likeness": Chart("Scores", series, steps, "{:z.2f}".format, from_zero=True, mark=card.recommended),
    }


def _charts(run: SubmittedRun, steps: int) -> list[Chart]:
    metrics = curves(run)
    rate = [(step, 1 / seconds) for step, seconds in metrics.seconds if seconds]
    is_slow = bool(rate) and max(value for _, value in rate) < 1
    speed_title, speed = ("Seconds per step", metrics.seconds) if is_slow else ("Steps per second", rate)
    gigabytes = [(step, size / 1e9) for step, size in metrics.memory]
    charts = [
        Chart("Loss", [Series(metrics.loss, is_faint=True), Series(metrics.smoothed_loss, "Smoothed")], steps),
        Chart("Validation loss", [Series(metrics.validation_loss)], steps),
        Chart("Learning rate", [Series(metrics.lr)], steps, "{:.2g}".format, from_zero=True),
        Chart(speed_title, [Series(speed)], steps, from_zero=True),
        Chart("Device memory, GB", [Series(gigabytes)], steps, from_zero=True),
    ]
    return [chart for chart in charts if chart.series]
