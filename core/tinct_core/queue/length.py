"""Checks a new length for a submitted job, and finds the options that must follow it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tinct_core.config.overrides import changed_job
from tinct_core.planner.auto_options import resolve_auto_options
from tinct_core.planner.devices import DeviceSpec
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.runs.model_files import exports_of
from tinct_core.runs.run import Progress, Report
from tinct_core.submission.checks import warnings_about
from tinct_core.submission.presets import CHECKPOINTS
from tinct_core.submission.resume import schedule_warnings
from tinct_core.system.errors import Refusal
from tinct_core.system.wording import counted


class LengthChanges(NamedTuple):
    """What a new length changes in a job's `[train]` and `[samples]`, with notes for its log."""

    train: dict[str, int]
    samples: dict[str, Any]
    notes: list[str]


def length_changes(run: SubmittedRun, length: Mapping[str, int], device_specs: Sequence[DeviceSpec]) -> LengthChanges:
    """Returns the changes that give the job this `steps` or `epochs`. It may not end before its newest checkpoint.

    The schedule follows by itself, being a function of the length. The warm-up is a number of steps, and stays.
    """
    job = changed_job(run.job, {"train": length})
    field, steps, done = next(iter(length)), run.manifest.steps(job), run.newest_checkpoint()
    if steps == run.steps == run.state.steps:  # The two differ if a crash or a full disk cut a change short.
        raise Refusal.of(field, f"the job already has {counted(steps, 'step')}; give another length")
    if steps < done:
        cause = f"{done:,} steps are done, so the job cannot end at {steps:,}; give {done:,} or more"
        if any(export.step == steps and export.check != "failed" for export in exports_of(run)):
            cause += f". Its model of step {steps:,} is kept, and can be downloaded as it is"
        raise Refusal.of(field, cause)

    train, notes = dict(length), list(schedule_warnings(job, run))
    if done < steps <= job.train.checkpoint_every < run.steps:  # No checkpoint would come before the last.
        train["checkpoint_every"] = every = max(1, steps // CHECKPOINTS)
        notes.append(f"A checkpoint is now saved every {counted(every, 'step')}.")
    warned = set(warnings_about(run.job, run.manifest))
    notes += [warning for warning in warnings_about(job, run.manifest) if warning not in warned]

    samples = {}
    if not done and run.manifest.format >= 3:  # Later previews must stay as they are, to compare with the earlier.
        kept = {"train": {**train, "weights": run.job.train.weights}, "model": {"quantize": run.job.model.quantize}}
        workload, _ = resolve_auto_options(device_specs, changed_job(run.request(), kept), run.manifest)
        samples = workload.job.samples.model_dump(include={"every", "steps", "size", "strengths"})
    return LengthChanges(train, samples, notes)


def is_delivered(run: SubmittedRun) -> bool:
    """Says whether the run's last attempt finished it at its present length, so that nothing is left to do."""
    progress, report = run.read_or_default(Progress), run.read_or_default(Report)
    # After an early stop, the model is of an earlier step than the last.
    return progress.stage == "done" and progress.step == run.steps and report.verified and not report.early_stop
