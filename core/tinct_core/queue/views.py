"""Jobs and workers as users see them, over REST and on the pages."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import BaseModel

from tinct_core.queue.going_ahead import can_go_ahead
from tinct_core.queue.job_store import UNREADABLE, JobStore, SubmittedRun, subject_of
from tinct_core.queue.machines import Device, Kind, Machine
from tinct_core.queue.names import TASK, Status
from tinct_core.queue.placement import HardwareFix, hardware_fix
from tinct_core.queue.remedies import Remedy, remedies_for
from tinct_core.queue.snapshot import QueueSnapshot
from tinct_core.runs.run import Progress, Report
from tinct_core.system.errors import FailureKind, NotFound

STOPPING = {"pause": "pausing", "cancel": "cancelling"}


class JobView(BaseModel):
    """A job's status and progress."""

    id: str
    name: str
    status: Status
    stage: str | None = None
    step: int = 0
    steps: int = 0
    seconds_left: float | None = None
    verified: bool = False
    error: str | None = None
    error_kind: FailureKind | None = None
    created: datetime
    position: int | None = None
    waiting_for: str | None = None
    workers: list[str] = []
    share_done: float | None = None
    preview: str | None = None
    recommended: int | None = None
    subject: str | None = None
    """For a task, the id of its job or data set."""
    can_go_ahead: bool = False
    """For a waiting task: whether `go-ahead` would start it sooner."""
    hardware_fix: HardwareFix | None = None
    """For a job that none of the present workers could run: the `hardware` to resume it with, so that they can."""
    remedies: list[Remedy] = []
    """For a failed job: the actions that can help, the likeliest first. `hardware` is to resume with other hardware."""


class JobPage(BaseModel):
    """One page of a list of jobs. `total` counts the jobs on all pages."""

    items: list[JobView]
    total: int


class DeviceView(Device):
    """A worker's device, with the id of the job that is using it."""

    job: str | None
    failed_paths: list[str]
    """The speed-ups, such as `compile`, that failed its self-test. A job uses them only if it asks for them."""


class WorkerView(BaseModel):
    """A worker that is present, with its devices."""

    name: str
    kind: Kind
    devices: list[DeviceView]


def job_view(run: SubmittedRun, snapshot: QueueSnapshot) -> JobView:
    """Describes a job. One whose state cannot be read is shown as failed, so that it can be found and deleted."""
    try:
        state = run.state
    except UNREADABLE as error:
        if not run.path.exists():
            raise NotFound(f"there is no job {run.id}") from None
        cause = f"Its folder cannot be read; restore it from a backup, or delete the job. {error}".partition("\n")[0]
        created = datetime.strptime(run.id.removeprefix(TASK)[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
        return JobView(id=run.id, name=run.id, status="failed", error=cause, created=created, remedies=["delete"])
    running, progress, report = state.status == "running", run.read_or_default(Progress), run.read_or_default(Report)
    is_task, stop = run.id.startswith(TASK), state.request or ("pause" if state.gives_way_to else "")
    return JobView(
        **state.model_dump(include={"name", "status", "steps", "error", "error_kind", "created"}),
        id=run.id,
        stage=STOPPING.get(stop, progress.stage) if running else None,
        step=progress.step,
        seconds_left=progress.seconds_left if running else None,
        verified=report.verified,
        share_done=progress.share_done if running else None,
        preview=progress.preview,
        recommended=report.recommended,
        subject=subject_of(run.path) if is_task else None,
        position=snapshot.positions.get(run.id) if state.is_waiting else None,
        waiting_for=snapshot.waiting_for(run.id, state),
        workers=[allocation.machine for allocation in state.attempt.shares] if state.attempt else [],
        can_go_ahead=is_task and can_go_ahead(run.id, state, snapshot),
        hardware_fix=hardware_fix(state.needs, snapshot.machines) if state.is_waiting and not is_task else None,
        remedies=remedies_for(state.error_kind, is_task=is_task) if state.status == "failed" else [],
    )


def job_views(jobs: JobStore, snapshot: QueueSnapshot, ids: list[str]) -> list[JobView]:
    """Describes the jobs with these ids, leaving out any that was deleted meanwhile."""
    views = []
    for id in ids:
        with suppress(NotFound):
            views.append(job_view(SubmittedRun(jobs.root / id), snapshot))
    return views


def job_page(jobs: JobStore, snapshot: QueueSnapshot, ids: list[str], *, limit: int, offset: int = 0) -> JobPage:
    """Describes one page of the jobs with these ids."""
    return JobPage(items=job_views(jobs, snapshot, ids[offset : offset + limit]), total=len(ids))


def worker_views(snapshot: QueueSnapshot) -> list[WorkerView]:
    def device_views(machine: Machine) -> Iterator[DeviceView]:
        for device in machine.devices:
            spec = machine.device_specs.get(device.id)
            failed_paths: list[str] = sorted(spec.failed_paths) if spec else []
            yield DeviceView(**dict(device), job=snapshot.job_by_device.get(device.id), failed_paths=failed_paths)

    return [
        WorkerView(name=machine.name, kind=machine.kind, devices=list(device_views(machine)))
        for machine in snapshot.machines
    ]
