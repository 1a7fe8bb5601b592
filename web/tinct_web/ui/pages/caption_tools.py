"""The tools that edit many captions at once, on the page of a data set.

A tool's inputs are in the URL, and its preview is drawn from them. The button under the preview carries those same
inputs and the selected files, so nothing is applied that was not shown.
"""

import json
from collections.abc import Mapping
from typing import Any

from tinct_core.config.validation import parsed
from tinct_core.queue.task_queue import submit_captioning
from tinct_core.system.errors import Refusal
from tinct_core.system.wording import counted
from tinct_core.uploads.datasets.captioning import DEFAULT_MODEL, DEFAULT_TAGGER, THRESHOLDS, Captioning
from tinct_core.uploads.datasets.records import CaptioningPreview, Preview
from tinct_web.ui.page import JobActions, Notice, Payload, Query

TOOLS = {
    "caption": "Caption automatically",
    "replace": "Find and replace",
    "add_trigger": "Add a trigger word",
    "set_caption": "Set one caption",
}
"""The choices of `?tool=`, each of which is also the action that applies it."""


class CaptionTools(JobActions):
    """A page with the tools. They apply to the selected pictures, or to all if none is selected."""

    def tool_values(self, query: Query, selected: list[str]) -> dict[str, Any]:
        """Returns the variables for caption_tools.html."""
        preview, problems = None, []
        try:
            preview = self._preview(query, selected or None)
        except Refusal as refusal:
            problems = list(refusal.problems)
        return {
            "tools": TOOLS,
            "preview": preview,
            "preview_problems": problems,
            "default_model": DEFAULT_MODEL,
            "default_tagger": DEFAULT_TAGGER,
            "thresholds": THRESHOLDS,
            "captioning_help": {name: field.description for name, field in Captioning.model_fields.items()},
        }

    def _preview(self, query: Query, files: list[str] | None) -> Preview | CaptioningPreview | None:
        """Returns what the open tool would do, or None while it lacks an input."""
        editor = self.datasets.editor(query.id)
        match query.get("tool"):
            case "caption":
                return editor.preview_captioning(_captioning(query, files))
            case "replace" if query.get("find"):
                return editor.preview_replace(query["find"], query.get("replacement", ""), files)
            case "add_trigger" if query.get("trigger"):
                return editor.preview_trigger(query["trigger"], files)
            case "set_caption" if files:
                return editor.preview_one_caption(query.get("text", ""), files)
        return None

    def do_caption(self, payload: Payload) -> Notice:
        request = _captioning(payload, _files(payload))
        count = self.datasets.editor(payload["id"]).preview_captioning(request).changed
        submit_captioning(self.queue, self.datasets, payload["id"], request)
        return Notice(f"Queued {counted(count, 'picture')}. The captions appear as they are written.")

    def do_replace(self, payload: Payload) -> Notice:
        editor = self.datasets.editor(payload["id"])
        changed = editor.replace_text(payload["find"], payload["replacement"], _files(payload))
        return _changed_notice(changed, "find", "replacement")

    def do_add_trigger(self, payload: Payload) -> Notice:
        editor = self.datasets.editor(payload["id"])
        return _changed_notice(editor.add_trigger(payload["trigger"], _files(payload)), "trigger")

    def do_set_caption(self, payload: Payload) -> Notice:
        editor = self.datasets.editor(payload["id"])
        return _changed_notice(editor.set_one_caption(payload["text"], _files(payload)))


def _files(payload: Payload) -> list[str] | None:
    return json.loads(payload["files"]) or None


def _captioning(inputs: Mapping[str, str], files: list[str] | None) -> Captioning:
    texts = {"model": inputs.get("model"), "prompt": inputs.get("instruction"), "trigger": inputs.get("start")}
    options: dict[str, Any] = {key: text.strip() for key, text in texts.items() if text and text.strip()}
    for name in THRESHOLDS:
        if text := inputs.get(name, "").strip():
            try:
                options[name] = float(text.replace(",", "."))
            except ValueError:
                raise Refusal.of(name, f"must be a number such as {THRESHOLDS[name]}") from None
    return parsed(Captioning, options | {"overwrite": bool(inputs.get("overwrite")), "files": files})


def _changed_notice(count: int, *used_inputs: str) -> Notice:
    return Notice(f"Changed {counted(count, 'caption')}.", clears=used_inputs)
