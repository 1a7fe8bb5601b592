"""The ids and statuses of jobs. This imports nothing of Tinct's, so that commands which need only these start fast."""

import re
from typing import Literal

TASK = "task-"
"""The prefix of a task's id."""
ID = re.compile(rf"({TASK})?\d{{8}}-\d{{6}}-\d{{6}}[0-9a-f]{{4}}")

Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
ACTIVE = ("queued", "running")
ENDED = ("succeeded", "failed", "cancelled")
