"""The run folder, which holds everything about one training run, and the JSON records in it."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, JsonValue

from tinct_core.config.job import Goal, Job
from tinct_core.config.job_file import job_toml, stored_job
from tinct_core.config.values import Precision
from tinct_core.data.listing import RUN_MARK
from tinct_core.data.records import Picture
from tinct_core.runs.job_defaults import resolve_defaults
from tinct_core.runs.likeness import EarlierScores, Likeness
from tinct_core.runs.manifest import Manifest
from tinct_core.system.errors import FailureKind, Lost, Refusal
from tinct_core.system.files import atomic_folder, free_bytes, locked, sha256, size_in_words, size_of, write_text
from tinct_core.system.stored import Stored

Record = TypeVar("Record", bound=Stored)

ATTEMPT = "TINCT_ATTEMPT"
"""The environment variable in which a supervisor gives its engine the token of this attempt at a queued job."""

COARSE_ROUNDING = 0.1
"""The fraction of what training changed above which rounding to `output.dtype` is noticeable."""

# What users may list and download. The rest of the folder is Tinct's own.
ARTIFACT_FOLDERS = ("samples", "checkpoints", "output", "exports", "tensorboard")
ARTIFACTS = ("job.toml", "train.log", "metrics.jsonl", "report.json", *ARTIFACT_FOLDERS)


class Progress(Stored):
    """How far the engine has come. The file's modification time is also its heartbeat."""

    FILE = "progress.json"
    stage: str = "waiting"
    step: int = 0
    seconds_left: float | None = None
    share_done: float | None = None
    """The fraction of the stage that is done, if that is known."""
    preview: str | None = None
    """The artifact path of the first prompt's newest preview."""


class Verification(BaseModel):
    """The result of reloading an export and comparing it with the trained weights. It passed if it has no problems."""

    problems: list[str]
    error: float | None = None
    """How far the exported file's prediction is from the trained weights', as a fraction of `effect`."""
    effect: float | None = None
    """How far training moved the prediction, as a fraction of the prediction."""
    rounding: float | None = None
    """How far `output.dtype` moved the prediction, as a fraction of `effect`."""

    @property
    def caution(self) -> str | None:
        """A warning for the user, if rounding changed the result noticeably."""
        if self.rounding and self.rounding > COARSE_ROUNDING:
            return (
                f"Rounding to output.dtype moved the prediction by {self.rounding:.0%} of what training did. "
                "For the exact weights, export it again in fp32, on the job's page or with `tinct export --dtype fp32`."
            )
        return None


class ExportRecord(Stored):
    """How an export fared in verification. It lies beside the files, since the report starts anew at each resume."""

    FILE = ".verification.json"  # Hidden, so it is not listed, zipped or pushed with the model.
    verification: Verification
    probed: bool = True
    """Whether it was loaded and run. Otherwise its tensors were only read back and compared with the weights."""
    step: int | None = None
    dtype: Precision | None = None


class EarlyStop(BaseModel):
    """Where `samples.patience` ended a run, and the length that the run had then."""

    step: int
    steps: int


class Report(Stored):
    """How the run was executed, and what came of it."""

    FILE = "report.json"
    strategy: str | None = None
    world_size: int | None = None
    offload: bool | None = None
    precision: str | None = None
    device: str | None = None
    micro_batch: int | None = None
    gradient_checkpointing: bool | None = None
    recomputed_blocks: int | None = None
    """The number of blocks under gradient checkpointing."""
    base_on_host: float | None = None
    """The fraction of the denoiser's block weights that was offloaded to host RAM."""
    keeps_packed: bool | None = None
    """Whether a quantized file's weights stayed in the file's own format in memory."""
    fused_backward: bool | None = None
    """Whether the optimizer's step was fused into the backward pass."""
    compile: bool | None = None
    cuda_graphs: bool | None = None
    predicted_memory: int | None = None
    """The peak memory of a step on one device, in bytes, as the planner predicted it."""
    verified: bool = False
    verification: Verification | None = None
    pushed_to: str | None = None
    failed_previews: list[int] = []
    """The steps whose previews could not be generated."""
    likeness: list[Likeness] = []
    likeness_error: str | None = None
    """Why previews are not scored for likeness and bleed."""
    following_error: str | None = None
    """Why previews are not scored for prompt following."""
    goal: Goal = "likeness"
    """The `samples.goal` that `recommended` was chosen for."""
    recommended: int | None = None
    """The step of the best checkpoint, by the scores in `likeness`."""
    scored_with: dict[str, JsonValue] = {}
    """The options of `[samples]` that gave the scores in `likeness`."""
    earlier_scores: list[EarlierScores] = []
    early_stop: EarlyStop | None = None
    finished_steps: list[int] = []
    """The steps at which the run has finished. It has several once it is extended."""
    error_kind: FailureKind | None = None
    error: str | None = None

    @property
    def recommended_earlier(self) -> list[int]:
        """The steps that were recommended before the previews changed. Their checkpoints stay too."""
        return [earlier.recommended for earlier in self.earlier_scores if earlier.recommended]

    def stopped_at(self, newest_checkpoint: int, steps: int) -> int | None:
        """Returns the step at which the run ended early, unless it has gone on or been given another length since."""
        stop = self.early_stop
        return stop.step if stop and stop.steps == steps and newest_checkpoint <= stop.step else None


class GeneratedClassImages(Stored):
    """The class pictures that the base model generated. The run keeps them, so that every resume uses the same."""

    FILE = "drawn.json"
    pictures: list[Picture] = []


class BaseFingerprint(Stored):
    """The base model's fingerprint when training began."""

    FILE = "basis.json"
    fingerprint: str | None = None


class Artifact(BaseModel):
    """A file that users may download, with its path within the run and its size in bytes."""

    path: str
    size: int


def _by_step(folder: Path) -> dict[int, Path]:
    """Returns the `step-N` folders by step, oldest first. A user's own copy, such as `step-000400.old`, is skipped."""
    numbers = ((path.name.removeprefix("step-"), path) for path in folder.glob("step-*"))
    return dict(sorted((int(number), path) for number, path in numbers if number.isdecimal()))


class Run:
    """The paths within one run folder, and the reading and writing of its files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_file = path / "job.toml"
        self.manifest_file = path / Manifest.FILE
        self.log_file = path / "train.log"
        self.metrics_file = path / "metrics.jsonl"
        self.lock_file = path / RUN_MARK
        self.pictures = path / "pictures"
        self.samples = path / "samples"
        self.checkpoints = path / "checkpoints"
        self.output = path / "output"
        self.exports = path / "exports"
        self.tensorboard = path / "tensorboard"
        self.scratch = path / ".scratch"

    @property
    def is_task(self) -> bool:
        """Whether it is the folder of a queued task, which has a log, a report and samples, but no job."""
        return (self.path / "task.json").exists()

    def lock(self) -> AbstractContextManager[int]:
        """Takes the lock that the training process holds. Raises BlockingIOError if another process has it."""
        return locked(self.lock_file, wait=False)

    def exit_if_superseded(self) -> None:
        """Exits if another attempt owns the run. It skips clean-up, which would write to the run.

        The lock normally keeps two attempts apart. But a network file system frees the locks of a machine that it no
        longer hears from, and that machine may come back.
        """
        if (token := os.environ.get(ATTEMPT)) and not self.is_owned_by(token):
            os._exit(Lost.EXIT_STATUS)

    def is_owned_by(self, token: str) -> bool:
        """Tells whether the queue's current attempt at the run is the one with this token."""
        try:
            attempt = json.loads((self.path / "state.json").read_bytes())["attempt"]
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return self.is_owned_by(token)  # Another machine replaced the file just now.
        return bool(attempt) and attempt["token"] == token

    def initialize(self, job: Job, manifest: Manifest, files: Mapping[str, Path]) -> None:
        """Writes a new run into the folder, and copies in `files`, which are given by their SHA-256.

        With its own copies, no later edit of the user's reaches the run. The manifest is written last, so a folder
        that has one is complete.
        """
        self.manifest_file.unlink(missing_ok=True)
        for leftover in (self.pictures, self.samples, self.tensorboard):
            shutil.rmtree(leftover, ignore_errors=True)
        for kind in (GeneratedClassImages, BaseFingerprint, Report):
            self.record_file(kind).unlink(missing_ok=True)
        with atomic_folder(self.pictures, self.scratch) as folder:
            for digest, source in files.items():
                try:
                    is_same = sha256(shutil.copyfile(source, folder / digest)) == digest
                except FileNotFoundError:
                    is_same = False
                if not is_same:
                    raise Refusal.of(source.name, "was changed or removed while it was being read; try again")
        self.save_job(job)
        self.manifest = manifest
        write_text(self.manifest_file, manifest.model_dump_json())

    def written_job(self) -> Job:
        """Reads job.toml as it is, without resolving any default."""
        return stored_job(self.job_file)

    @cached_property
    def job(self) -> Job:
        """The stored job. Its defaults are resolved again, for the options that were added after it was written."""
        return resolve_defaults(self.written_job(), self.manifest)

    def save_job(self, job: Job) -> None:
        write_text(self.job_file, job_toml(job))
        self.job = job

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read_from(self.path)

    @property
    def steps(self) -> int:
        return self.manifest.steps(self.job)

    def checkpoint_folders(self) -> dict[int, Path]:
        return _by_step(self.checkpoints)

    def newest_checkpoint(self) -> int:
        """Returns the step of the newest checkpoint, or 0 if there is none."""
        return max(self.checkpoint_folders(), default=0)

    def disk_full_message(self) -> str:
        """Returns the error message for a run that has filled its disk."""
        free = size_in_words(free_bytes(self.path))
        if not (step := self.newest_checkpoint()):
            return f"The disk is full, with {free} free; make room and resume the run."
        needed = size_in_words(size_of(self.checkpoint_folders()[step]))
        return (
            f"The disk is full: {free} are free and a checkpoint takes {needed}; "
            f"make room and resume the run, whose checkpoint of step {step} is whole."
        )

    @property
    def start_file(self) -> Path | None:
        """The run's own copy of `method.start_from`."""
        return self.pictures / self.manifest.start.sha256 if self.manifest.start else None

    def picture_file(self, picture: Picture) -> Path:
        return self.pictures / picture.sha256

    def read(self, kind: type[Record]) -> Record:
        """Reads a record, such as the Report in report.json. One that is not yet written has its defaults."""
        try:
            return kind.read_from(self.path)
        except FileNotFoundError:
            return kind()

    def read_or_default(self, kind: type[Record]) -> Record:
        """Reads a record, or returns its defaults if it is damaged. Use it for records that training writes anew."""
        try:
            return self.read(kind)
        except (OSError, ValueError, Refusal):
            return kind()

    def write(self, record: Stored) -> None:
        """Writes a record atomically. An engine whose attempt was superseded exits here instead."""
        self.exit_if_superseded()
        write_text(self.record_file(type(record)), record.model_dump_json(indent=2) + "\n")

    def heartbeat(self) -> None:
        """Touches progress.json during long work with no progress to report, or the supervisor would end the engine."""
        with suppress(FileNotFoundError):
            os.utime(self.record_file(Progress))

    def record_file(self, kind: type[Stored]) -> Path:
        return self.path / kind.FILE

    def metrics(self) -> Iterator[dict[str, Any]]:
        """Yields the rows of metrics.jsonl."""
        with suppress(FileNotFoundError), self.metrics_file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # The line is being written, or a power cut or a full disk broke it.
                    yield json.loads(line)

    def artifact_file(self, path: str) -> Path | None:
        """Returns the file at an artifact path, or None if there is none that users may download."""
        names = path.split("/")
        if names[0] not in ARTIFACTS or any(not name or name.startswith(".") for name in names):
            return None
        return self.path / path if os.path.isfile(self.path / path) else None  # noqa: PTH113 (`Path.is_file` can raise.)

    def artifacts(self, under: tuple[str, ...] = ARTIFACTS) -> list[Artifact]:
        """Lists the files that users may download, within these entries of the run folder."""
        artifacts = []
        for name in under:
            for path in sorted([self.path / name, *(self.path / name).rglob("*")]):
                with suppress(FileNotFoundError):  # A checkpoint may be pruned meanwhile.
                    if self.artifact_file(relative := path.relative_to(self.path).as_posix()):
                        artifacts.append(Artifact(path=relative, size=path.stat().st_size))
        return artifacts
