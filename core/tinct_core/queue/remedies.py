"""Tells from the kind of a job's failure which actions can help it."""

from typing import Literal

from tinct_core.system.errors import FailureKind

Remedy = Literal["resume", "hardware", "extend", "clone", "delete"]
"""`hardware` is to resume with another `[hardware]` table."""

REMEDIES: dict[FailureKind | None, list[Remedy]] = {
    None: ["resume"],
    "nan": ["clone"],
    "nan_in_fp16": ["clone", "hardware"],
    "hardware": ["hardware", "resume"],
    "gpu_memory": ["hardware", "resume", "clone"],
    "host_memory": ["resume", "clone"],
    "disk_full": ["resume"],
    "model_files": ["resume", "clone"],
    "no_effect": ["extend", "clone"],
    "unusable": ["clone"],
}
"""Resuming repeats the very same steps, so it is left out where the job itself is at fault."""


def remedies_for(kind: FailureKind | None, *, is_task: bool) -> list[Remedy]:
    """Returns the actions that can help, the likeliest first. A task cannot be changed, so it has only two."""
    if is_task:
        return ["resume" if "resume" in REMEDIES[kind] else "delete"]
    return REMEDIES[kind]
