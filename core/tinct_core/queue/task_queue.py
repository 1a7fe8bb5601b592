"""Submits and lists tasks. Once queued, they are placed, watched and cancelled as jobs are."""

from contextlib import suppress

from tinct_core.queue.job_queue import JobQueue
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.tasks import HELD_CHECKPOINT, ExportRequest, SampleRequest, Task
from tinct_core.queue.views import JobView
from tinct_core.runs.exports import hold_checkpoint
from tinct_core.runs.run import Report
from tinct_core.submission.access import FileAccess
from tinct_core.system.errors import Conflict, NotFound, Refusal
from tinct_core.uploads.datasets.captioning import FIELD, Captioning, find_captioner
from tinct_core.uploads.datasets.store import Datasets


class TaskView(JobView):
    """A task as users see it. `trial`, `captioning` or `export` holds its request."""

    trial: SampleRequest | None
    captioning: Captioning | None
    export: ExportRequest | None
    pictures: list[str]
    """The artifact paths of the pictures that it generated. Those of step 0 are the base's."""


def submit_sampling(queue: JobQueue, run: SubmittedRun, trial: SampleRequest) -> SubmittedRun:
    """Queues a task that generates pictures from one of the run's checkpoints."""
    checkpoints, best = run.checkpoint_folders(), run.read_or_default(Report).recommended
    if not checkpoints:
        raise Conflict(f"job {run.id} has no checkpoint to try")
    step = trial.checkpoint or (best if best in checkpoints else None) or max(checkpoints)
    task = Task(subject=run.id, trial=trial.model_copy(update={"checkpoint": step}))
    with queue.jobs.creating_task(task, f"Try {run.state.name} at step {step}") as folder:
        try:
            hold_checkpoint(run, step, folder.path / HELD_CHECKPOINT)
        except NotFound as error:
            raise Refusal.of("checkpoint", str(error)) from None
    queue.wake_workers()
    return folder


def check_captioning(request: Captioning, access: FileAccess) -> None:
    """Refuses a model that is missing, out of bounds or unsafe. Downloads only its configs."""
    access.check_model(FIELD, request.model)
    find_captioner(request)


def submit_captioning(queue: JobQueue, datasets: Datasets, id: str, request: Captioning) -> SubmittedRun:
    name = datasets.summary(id).name
    datasets.editor(id).preview_captioning(request)  # This refuses names that are not the set's pictures.
    check_captioning(request, queue.access)
    with queue.jobs.creating_task(Task(subject=id, captioning=request), f"Caption {name}") as folder:
        pass
    queue.wake_workers()
    return folder


def task_view(queue: JobQueue, folder: SubmittedRun) -> TaskView:
    task, pictures = folder.read(Task), [artifact.path for artifact in folder.artifacts(("samples",))]
    view = dict(queue.view(folder))
    return TaskView(**view, trial=task.trial, captioning=task.captioning, export=task.export, pictures=pictures)


def task_views(queue: JobQueue, subject: str, limit: int = 50, *, exports: bool = False) -> list[TaskView]:
    """Returns a job's tries or a data set's captionings, or with `exports` a job's export tasks, newest first."""
    views: list[TaskView] = []
    for folder in queue.jobs.tasks_of(subject):
        with suppress(NotFound, ValueError):  # Deleted meanwhile.
            if bool(folder.read(Task).export) == exports:
                views.append(task_view(queue, folder))
        if len(views) == limit:
            break
    return views
