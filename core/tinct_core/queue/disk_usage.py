"""Measures the disk space that the home takes, and frees it of old checkpoints and leftovers."""

import os
import shutil
import time
from contextlib import suppress
from functools import lru_cache

from pydantic import BaseModel

from tinct_core.queue.job_store import UNREADABLE, JobStore, SubmittedRun
from tinct_core.queue.names import ACTIVE, ENDED
from tinct_core.runs.checkpoint_index import is_whole
from tinct_core.runs.exports import HELD_FOR_EXPORT
from tinct_core.runs.run import Report
from tinct_core.system.errors import Conflict, NotFound
from tinct_core.system.files import free_bytes, remove_folder, size_of
from tinct_core.system.settings import Settings
from tinct_core.uploads.datasets.store import Datasets
from tinct_core.uploads.models import ModelUploads
from tinct_core.uploads.receiving import remove_abandoned_uploads

DAY = 24 * 3600
SECONDS_TO_SETTLE = 600
"""A run that changed less long ago may still be writing a large file, deep within."""
UNFINISHED = (
    "datasets/.*.partial",
    "models/uploads/.*.partial",
    "runs/*/exports/.*.partial",
    f"runs/*/exports/{HELD_FOR_EXPORT}",
)


class Usage(BaseModel):
    """The disk usage of the home, in bytes."""

    free: int
    cache: int
    cache_limit: int
    datasets: int
    uploaded_models: int
    runs: int
    checkpoints: int
    """The part of `runs` that checkpoints take."""


class Freed(BaseModel):
    """The disk space that a deletion freed."""

    bytes: int


def usage(settings: Settings) -> Usage:
    runs = [_size_of_run(entry.path) for entry in os.scandir(settings.folder("runs"))]
    return Usage(
        free=free_bytes(settings.home),
        cache_limit=settings.cache_bytes,
        uploaded_models=ModelUploads(settings).size(),
        runs=sum(total for total, _ in runs),
        checkpoints=sum(checkpoints for _, checkpoints in runs),
        **{name: size_of(settings.folder(name)) for name in ("cache", "datasets")},
    )


def _size_of_run(folder: str) -> tuple[int, int]:
    """Returns the bytes of a run and of its checkpoints. One that has not changed is not measured again.

    Whatever works on a run replaces its state or its progress, or adds or removes a checkpoint or an export.
    """
    changed = []
    for name in (".", "checkpoints", "exports"):
        with suppress(OSError):
            changed.append(os.stat(f"{folder}/{name}").st_mtime)  # noqa: PTH116 (pathlib takes longer than the call.)
    is_settled = time.time() - max(changed, default=0) > SECONDS_TO_SETTLE
    return (_measure_run if is_settled else _measure_run.__wrapped__)(folder, *changed)


@lru_cache(maxsize=100_000)
def _measure_run(folder: str, *_version: float) -> tuple[int, int]:
    return size_of(folder), size_of(f"{folder}/checkpoints")


def clear_checkpoints(run: SubmittedRun, *, everything: bool = False) -> int:
    """Deletes a job's checkpoints, and returns the bytes that were freed.

    The newest intact one and the recommended one are kept, unless `everything` is set.
    """
    with run.changing_state() as state:
        if state.status in ACTIVE or (everything and state.status not in ENDED):
            raise Conflict(f"job {run.id} is {state.status} and needs its checkpoints; wait until it has ended")
        with run.unused():
            folders = run.checkpoint_folders()
            newest = next((step for step in reversed(folders) if is_whole(folders[step])), max(folders, default=0))
            kept = () if everything else (newest, run.read(Report).recommended)
            old = [folder for step, folder in folders.items() if step not in kept]
            freed = sum(map(size_of, [*old, run.scratch]))
            for folder in old:
                remove_folder(folder, run.path)
            shutil.rmtree(run.scratch, ignore_errors=True)
    return freed


def clear_old_checkpoints(jobs: JobStore) -> int:
    """Clears the checkpoints of every job that neither waits nor runs. Returns the bytes that were freed."""
    freed = 0
    for run in jobs.all():
        with suppress(Conflict, NotFound, *UNREADABLE):
            if len(run.checkpoint_folders()) > 1 or size_of(run.scratch):  # This spares the others their locks.
                freed += clear_checkpoints(run)
    return freed


def remove_leftovers(settings: Settings, jobs: JobStore | None = None) -> None:
    """Deletes what a crash left of uploads and exports, and the tasks whose job or data set is gone."""
    jobs = jobs or JobStore(settings)
    for subject, tasks in jobs.index.now().tasks.items():
        if subject and not any((settings.home / kind / subject).exists() for kind in ("runs", "datasets")):
            for id in tasks:
                with suppress(NotFound, Conflict, *UNREADABLE):
                    if (task := jobs.get(id)).state.status in ENDED:
                        jobs.remove(task)
    remove_abandoned_uploads(settings.folder("datasets"))
    Datasets(settings).trim_histories()
    ModelUploads(settings).remove_leftovers(DAY)
    for folder in [path for pattern in UNFINISHED for path in settings.home.glob(pattern)]:
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > DAY:
                shutil.rmtree(folder, ignore_errors=True)
