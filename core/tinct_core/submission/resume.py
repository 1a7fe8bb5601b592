"""Opens the run folder of `tinct train`, and decides whether a changed job may resume a run."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tinct_core.config.dotted_names import differences, marks_of, options_of
from tinct_core.config.job import Job
from tinct_core.config.job_file import job_fields
from tinct_core.config.options import MutableOnResume
from tinct_core.config.overrides import LENGTH_OPTIONS, changed_job
from tinct_core.config.paths import JobPath, is_copied_path, relocated
from tinct_core.data.archive import kohya_folder
from tinct_core.runs.job_defaults import resolve_defaults
from tinct_core.runs.manifest import Manifest
from tinct_core.runs.model_files import exports_of, without_files
from tinct_core.runs.previews import previews_by_step
from tinct_core.runs.recommendation import Ranking
from tinct_core.runs.run import ARTIFACTS, Progress, Report, Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.checks import check_options, warnings_about
from tinct_core.submission.prepare import prepare_job
from tinct_core.system.caches import using_cache
from tinct_core.system.errors import Problem, Refusal, refuse_if_any


@contextmanager
def open_run(request: Job, path: Path, access: FileAccess) -> Iterator[tuple[Run, list[str]]]:
    """Yields the run, locked and ready to train, and warnings for the user."""
    run = Run(path)
    if not run.lock_file.exists() and not run.manifest_file.exists():
        for name in (*ARTIFACTS, run.pictures.name):
            if (path / name).exists():
                raise Refusal.of("--output", f"{path} is not a run, and its {name} would be lost; choose a new folder")

    with ExitStack() as stack:
        stack.enter_context(using_cache(access.settings))
        prepared = None if _resumes(request, run) else prepare_job(request, access)
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(run.lock())
            # Checked again under the lock, in case another command trained the run meanwhile.
            if prepared and not _resumes(request, run):
                run.initialize(prepared.job, prepared.manifest, prepared.paths)
                warnings = prepared.warnings
            else:
                job = job_for_resume(request, run, access)
                warnings = [*schedule_warnings(job, run), *warnings_about(job, run.manifest)]
                save_for_resume(job, run)
        except BlockingIOError:
            raise Refusal.of("--output", f"another process is training {path}; stop it first") from None
        except OSError as error:
            raise Refusal.of("--output", f"{path} cannot be written: {error.strerror}") from None
        yield run, warnings


def _resumes(request: Job, run: Run) -> bool:
    """Says whether the request resumes the run, and does not replace it.

    A run with no checkpoint and no model is replaced, with any job and today's data, unless given its own job.toml.
    """
    if not run.manifest_file.exists():
        return False
    has_learned = run.output.exists() or bool(run.checkpoint_folders() or exports_of(run))
    return has_learned or job_fields(request) == job_fields(run.written_job())


def job_for_resume(request: Job, run: Run, access: FileAccess) -> Job:
    """Returns the job with which the run resumes. Refuses a change to what is learned, other than its length."""
    if request.train.weights == "auto":  # It was resolved when the run began, and limits the hardware options.
        request = changed_job(request, {"train": {"weights": run.job.train.weights}})
    check_options(request, run.manifest.base)
    job = resolve_defaults(request, run.manifest)
    # These were resolved when the run began, for the devices of that day.
    if request.model.quantize == "auto":
        job.model.quantize = run.job.model.quantize
    if "every" not in request.samples.model_fields_set and run.manifest.format >= 3:
        for key in {"every", "steps", "size", "strengths"} - request.samples.model_fields_set:
            setattr(job.samples, key, getattr(run.job.samples, key))
    job = _with_stored_links(job, run.job)
    changed = {name: pair for name, pair in differences([run.job, job], set_only=False).items() if is_fixed(name)}
    only_moved = changed and all(map(is_copied_path, changed))
    if only_moved and _has_same_inputs(run, job, prepare_job(job, access).manifest):
        changed = {}

    way_out = f"To continue, restore it or train {run.job_file}; to start over, choose another --output"
    problems = [Problem(key, f"was {old!r} in this run, now {new!r}. {way_out}") for key, (old, new) in changed.items()]
    if (steps := run.manifest.steps(job)) < (done := run.newest_checkpoint()):
        field = "train.epochs" if job.train.epochs else "train.steps"
        problems.append(Problem(field, f"would end the run at step {steps}, but {done} steps are done. {way_out}"))
    refuse_if_any([*problems, *_goal_problems(job, run)])
    return job


def _goal_problems(job: Job, run: Run) -> Iterator[Problem]:
    """Refuses another `samples.goal` if it would recommend a step whose checkpoint was pruned under the old one."""
    if (old := run.job.samples.goal) == job.samples.goal:
        return
    done = run.newest_checkpoint()
    best = Ranking([at for at in run.read_or_default(Report).likeness if at.step <= done], job.samples.goal).best
    if best and best.step not in run.checkpoint_folders():
        yield Problem("samples.goal", f"would recommend step {best.step}, whose checkpoint is gone; keep {old!r}")


def schedule_warnings(job: Job, run: Run) -> Iterator[str]:
    """Says what the job's length does to a decaying learning rate, if the run has trained under another length."""
    schedule, steps, done = job.train.schedule, run.manifest.steps(job), run.newest_checkpoint()
    if schedule == "constant" or steps == run.steps or done <= job.train.warmup_steps:
        return
    result = "The result differs from that of a job that had this length from the start."
    if steps > done:
        yield f"The {schedule} schedule follows the new length: the learning rate jumps after step {done:,}. {result}"
    elif without_files(run.output).step != done:  # Otherwise an extension is taken back before its first checkpoint.
        yield f"The run ends before its {schedule} schedule has brought the learning rate down. {result}"


def save_for_resume(job: Job, run: Run) -> None:
    """Stores the job from `job_for_resume`, and forgets steps past its end that were trained but never saved."""
    run.save_job(job)
    for step, paths in previews_by_step(run).items():
        for path in paths.values() if step > run.steps else ():
            (run.path / path).unlink(missing_ok=True)
    if run.read_or_default(Progress).step > run.steps:
        run.write(Progress(step=run.newest_checkpoint()))


def is_fixed(option: str) -> bool:
    """Says whether the option decides what is learned, so that a resumed run must keep it."""
    return option not in LENGTH_OPTIONS and MutableOnResume() not in marks_of(option)


def _has_same_inputs(run: Run, job: Job, manifest: Manifest) -> bool:
    """Says whether the job, whose paths have moved, reads what the run did.

    Earlier releases took no repeats or caption from a name such as `10_sks dog.zip`. A run of theirs goes on with its
    own copy, so of such a zip only the pictures and masks are compared.
    """
    zips = {
        index
        for index, (old, new) in enumerate(zip(run.job.data, job.data, strict=True))
        if old.path.lower().endswith(".zip") and (folder := kohya_folder(old.path)) and folder == kohya_folder(new.path)
    }
    unnamed = zips & {picture.source or 0 for picture in run.manifest.pictures if not picture.concept}

    def inputs(manifest: Manifest) -> object:
        pictures = [*manifest.pictures, *manifest.held_out]
        loose = Counter((picture.sha256, picture.mask) for picture in pictures if (picture.source or 0) in unnamed)
        exact = [picture.content for picture in pictures if (picture.source or 0) not in unnamed]
        return loose, manifest.contents() | {"data": exact}

    return inputs(manifest) == inputs(run.manifest)


def _with_stored_links(job: Job, stored: Job) -> Job:
    """Spells each model path as the stored job does, where links lead both to the same file."""
    stored_options = options_of(stored)

    def locate(path: JobPath) -> str:
        old = stored_options.get(path.option)
        if path.mark.copied or not (isinstance(old, str) and Path(old).is_absolute()):
            return path.location
        return old if os.path.realpath(path.location) == os.path.realpath(old) else path.location

    return relocated(job, locate)
