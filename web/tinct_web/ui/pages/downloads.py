"""The part of a job's page that offers its model files, and says how to use them."""

import re
import textwrap
from typing import Any

from tinct_core.config.validation import parsed
from tinct_core.queue.export_tasks import submit_export
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.task_queue import task_views
from tinct_core.queue.tasks import ExportRequest
from tinct_core.runs.export_storage import delete_export
from tinct_core.runs.exports import kept_checkpoints
from tinct_core.runs.model_files import card_lines
from tinct_core.system.errors import Conflict
from tinct_core.system.files import size_in_words
from tinct_web.ui.page import JobActions, Notice, Payload, positive_int

COMFYUI_FOLDER = re.compile(r"For ComfyUI, .*`models/(\w+)`")
"""The line of a model card that says where its file goes."""


class DownloadActions(JobActions):
    """The values and the buttons of job_downloads.html and job_usage.html."""

    def download_values(self, run: SubmittedRun) -> dict[str, Any]:
        checkpoints = kept_checkpoints(run)
        newest_first = [export for checkpoint in checkpoints for export in checkpoint.exports][::-1]
        files = (file.path for export in newest_first for file in export.files)
        card = next((path for path in files if path.endswith("/README.md")), None)
        card_text = card_lines((run.path / card).parent) if card else []
        tasks = task_views(self.queue, run.id, exports=True)
        return {
            "checkpoints": checkpoints,
            "export_tasks": [task for task in tasks if task.status != "succeeded"],
            "card": card,
            "comfyui_folder": next((match[1] for line in card_text if (match := COMFYUI_FOLDER.match(line))), None),
            # The only indented lines in a model card are its code example.
            "snippet": textwrap.dedent("\n".join(line for line in card_text if line.startswith("    "))),
        }

    def do_export(self, payload: Payload) -> Notice:
        request = parsed(ExportRequest, {"checkpoint": positive_int(payload, "step"), "dtype": payload.get("dtype")})
        task = submit_export(self.queue, self.queue.jobs.get_job(payload["id"]), request.checkpoint, request.dtype)
        if task.state.status == "succeeded":
            return Notice("That file is already there, and verified.")
        return Notice("A worker will export and verify it. Its progress is at the top of the downloads.")

    def do_delete_export(self, payload: Payload) -> Notice:
        freed = delete_export(self.queue.jobs.get_job(payload["id"]), payload["name"])
        return Notice(f"Deleted. That freed {size_in_words(freed)}.")

    def do_dismiss_export(self, payload: Payload) -> None:
        """Deletes an export task that failed or was cancelled. Unlike Delete, it stays on the page."""
        if not self.queue.jobs.get(payload["task"]).is_task:
            raise Conflict(f"{payload['task']} is not an export")
        self.queue.delete(payload["task"])
