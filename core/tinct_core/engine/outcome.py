"""How an attempt at training can end, in a form that crosses processes and machines."""

import textwrap
from typing import Literal

import torch
from pydantic import BaseModel

from tinct_core.errors import Failure, Lost, Problem, Refusal, Stopped
from tinct_core.files import is_disk_full
from tinct_core.runs import Run


class Retreat(BaseModel):
    """What an attempt gives up, so as not to end as the one before did."""

    memory_steps: int = 0
    previews: bool = True


class StartAgain(Exception):
    """One rank cannot go on in step with the others, but all can from the last checkpoint, with `retreat`."""

    def __init__(self, message: str, retreat: Retreat) -> None:
        super().__init__(message)
        self.retreat = retreat


class Outcome(BaseModel):
    kind: Literal["failed", "lost", "refused", "stopped", "again"]
    message: str
    problems: list[Problem] = []
    retreat: Retreat | None = None
    traceback: str = ""

    def error(self) -> Exception:
        if self.kind == "refused":
            return Refusal(*self.problems)
        return {"stopped": Stopped, "lost": Lost}.get(self.kind, Failure)(self.message)


def explain(error: BaseException, run: Run) -> str:
    """An unexpected error, in one sentence."""
    if isinstance(error, torch.OutOfMemoryError):
        return (
            "The GPU ran out of memory. Leave hardware.micro_batch and hardware.gradient_checkpointing at auto, "
            "set hardware.offload, or lower train.resolution."
        )
    if is_disk_full(error):
        return run.disk_is_full()
    first_line = textwrap.shorten(str(error).strip().partition("\n")[0], 300)
    return f"{type(error).__name__}: {first_line} (train.log has the details; resume the run once that is mended)"
