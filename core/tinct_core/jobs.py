"""Submitted jobs: a run folder each under the home, with a state. The folders are the truth, not Redis."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tinct_core.errors import NotFound
from tinct_core.files import locked
from tinct_core.plan import Plan
from tinct_core.runs import Progress, Report, Run
from tinct_core.settings import Settings

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ENDED = ("succeeded", "failed", "cancelled")
ID = re.compile(r"\d{8}-\d{6}-\d{6}[0-9a-f]{4}")


class State(BaseModel):
    format: int = 1
    name: str
    steps: int
    created: datetime
    status: Status = "queued"
    error: str | None = None
    cancel_requested: bool = False
    interruptions: int = 0


class JobView(BaseModel):
    id: str
    name: str
    status: Status
    stage: str | None
    step: int
    steps: int
    seconds_left: float | None
    verified: bool
    error: str | None
    created: datetime


class SubmittedRun(Run):
    @property
    def id(self) -> str:
        return self.path.name

    @property
    def state(self) -> State:
        return self.read(State)

    @contextmanager
    def changing_state(self) -> Iterator[State]:
        """Yields the state to edit, and saves it. The web app and the workers take turns."""
        with locked(self.path / ".state.lock", wait=True):
            state = self.state
            before = state.model_copy()
            yield state
            if state != before:
                self.write(state)

    def view(self) -> JobView:
        state, progress = self.state, self.read(Progress)
        running = state.status == "running"
        return JobView(
            **state.model_dump(include={"name", "status", "steps", "error", "created"}),
            id=self.id,
            stage=("cancelling" if state.cancel_requested else progress.stage) if running else None,
            step=progress.step,
            seconds_left=progress.seconds_left if running else None,
            verified=self.read(Report).verified,
        )


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.folder("runs")

    def create(self, plan: Plan) -> SubmittedRun:
        now = datetime.now(UTC)
        run = SubmittedRun(self.root / f"{now:%Y%m%d-%H%M%S-%f}{secrets.token_hex(2)}")
        run.path.mkdir()
        try:
            run.freeze(plan)
            run.write(State(name=plan.job.name, steps=plan.manifest.steps(plan.job), created=now))
        except BaseException:
            shutil.rmtree(run.path)
            raise
        return run

    def get(self, id: str) -> SubmittedRun:
        if not (ID.fullmatch(id) and _is_submitted(self.root / id)):
            raise NotFound(f"there is no job {id}")
        return SubmittedRun(self.root / id)

    def all(self) -> list[SubmittedRun]:
        """Newest first."""
        paths = sorted(self.root.iterdir(), reverse=True)
        return [SubmittedRun(path) for path in paths if ID.fullmatch(path.name) and _is_submitted(path)]


def _is_submitted(path: Path) -> bool:
    return (path / "state.json").exists()
