"""Describes how an attempt at training ended, in a form that can be sent between processes and machines."""

import textwrap
from typing import Literal

from pydantic import BaseModel

from tinct_core.config.dotted_names import option_named
from tinct_core.engine.runtime.out_of_memory import is_out_of_host_memory, is_out_of_memory
from tinct_core.runs.run import Run
from tinct_core.submission.resume import is_fixed
from tinct_core.system.errors import Failure, FailureKind, Lost, Problem, Refusal, Stopped
from tinct_core.system.files import is_disk_full


class FallbackLimits(BaseModel):
    """What the next execution plan must stay within, so that it does not fail as an earlier one did."""

    memory_limit: int | None = None
    """The most bytes of VRAM that the plan may need."""
    host_memory_limit: int | None = None
    """The most bytes of host RAM that the plan may need."""
    without: list[str] = []
    """The fast paths that failed and must stay off: "compile", "cuda_graphs" or both."""
    previews: bool = True
    preview_fallbacks: int = 0
    """How many ways of generating previews have run out of memory."""


class RestartRequired(Exception):
    """Raised when a rank cannot go on with its plan, but all can restart from the last checkpoint within `limits`."""

    def __init__(self, message: str, limits: FallbackLimits, *, can_save: bool = False) -> None:
        """`can_save` says that the state is still as the last step left it, so a checkpoint may be saved first."""
        super().__init__(message)
        self.limits, self.can_save = limits, can_save


class Outcome(BaseModel):
    """Why the ranks ended before the last step. With the kind "again", they restart within `limits`."""

    kind: Literal["failed", "lost", "refused", "stopped", "again"]
    message: str
    failure_kind: FailureKind | None = None
    problems: list[Problem] = []
    limits: FallbackLimits | None = None
    traceback: str = ""

    def error(self) -> Exception:
        """Returns the exception that the launcher raises for this outcome."""
        if self.kind == "refused":
            return Refusal(*self.problems)
        if self.kind == "failed":
            return Failure(self.message, self.failure_kind)
        if self.kind == "stopped":
            return Stopped(self.message)
        return Lost(self.message) if self.kind == "lost" else Failure(self.message)


def failure_kind(error: BaseException) -> FailureKind | None:
    """Returns the kind of an error that ends a job or a task, or None if it is of no known kind."""
    if isinstance(error, Failure):
        return error.kind
    if isinstance(error, Refusal):
        return _refusal_kind(error.problems[0].field)
    if is_out_of_memory(error):
        return "gpu_memory"
    if is_disk_full(error):
        return "disk_full"
    return "host_memory" if is_out_of_host_memory(error) else None


def _refusal_kind(field: str) -> FailureKind | None:
    table = field.partition(".")[0]
    if table == "hardware":
        return "hardware"
    if table == "model" and field != "model.prediction":
        return "model_files"
    is_learned = table in ("model", "method", "train", "output") and option_named(field) and is_fixed(field)
    return "unusable" if is_learned else None


def explain_error(error: BaseException, run: Run) -> str:
    """Returns a message for the user about an unexpected error, with a remedy where one is known."""
    if is_out_of_memory(error):
        return (
            "The GPU ran out of memory with the smallest plan that the job allows. Leave [hardware] at auto, "
            "use more devices, or train a new run with model.quantize or a lower train.resolution."
        )
    if is_out_of_host_memory(error):
        return (
            "The host ran out of memory (RAM), and no plan that fits the device needs less of it. Stop other programs, "
            "or train a new run with model.quantize, or with an adapter in place of a full fine-tune."
        )
    if is_disk_full(error):
        return run.disk_full_message()
    remedy = "train.log has the details; resume the run once that is mended"
    return f"{type(error).__name__}: {first_line(error)} ({remedy})"


def first_line(error: BaseException) -> str:
    return textwrap.shorten(str(error).strip().partition("\n")[0], 300)
