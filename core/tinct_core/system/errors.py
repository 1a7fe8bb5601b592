"""The errors that are shown to users as they are, without a traceback."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

PROBLEMS_SHOWN = 20

FailureKind = Literal[
    "nan",  # In the loss or the weights.
    "nan_in_fp16",  # In the loss, where another precision may avoid it.
    "hardware",  # A `[hardware]` option does not suit the devices or the model.
    "gpu_memory",
    "host_memory",
    "disk_full",
    "model_files",  # The base or a part of it cannot be had, or has changed.
    "no_effect",  # The model predicts what the base does.
    "unusable",  # What was asked for can never succeed, or its result is wrong.
]
"""What went wrong, for code that acts on it. It is stored in report.json and state.json, so never rename one."""


class Problem(NamedTuple):
    """One thing that is wrong with the input. `field` names the option, argument or file."""

    field: str
    message: str


class Refusal(Exception):
    """Input that Tinct declines before any work. Each problem names the field or file, the cause and the remedy."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    @classmethod
    def of(cls, field: str, message: str) -> "Refusal":
        return cls(Problem(field, message))

    def __str__(self) -> str:
        lines = [f"{field}: {message}" for field, message in self.problems[:PROBLEMS_SHOWN]]
        if len(self.problems) > PROBLEMS_SHOWN:
            lines.append(f"... and {len(self.problems) - PROBLEMS_SHOWN} more")
        return "\n".join(lines)


def refuse_if_any(problems: Iterable[Problem]) -> None:
    if problems := list(problems):
        raise Refusal(*problems)


class Failure(Exception):
    """Work that had begun and cannot go on, for the reason given."""

    def __init__(self, message: str, kind: FailureKind | None = None) -> None:
        super().__init__(message)
        self.kind = kind


class Lost(Failure):
    """A process or a machine vanished. Unlike other failures, this one need not happen again."""

    EXIT_STATUS = 75
    """The status with which the engine exits, to tell its supervisor."""


class Stopped(Exception):
    """Training was asked to stop, and kept what it had learned."""

    EXIT_STATUS = 76


class NotFound(Exception):
    """The job, data set or artifact does not exist."""


class Conflict(Exception):
    """A request that the present state of a job does not allow."""


class Busy(Conflict):
    """A request for which the server has no room just now. Nothing was done, so it can be sent again."""
