"""The list of uploaded data sets, and the page of one, with its gallery."""

import json
from typing import Any
from urllib.parse import urlencode

from tinct_core.config.validation import parsed
from tinct_core.data.folders import are_worth_listing
from tinct_core.data.listing import SWITCHED_OFF
from tinct_core.queue.dataset_deletion import delete_dataset
from tinct_core.queue.task_queue import task_views
from tinct_core.system.files import size_in_words
from tinct_core.system.wording import counted
from tinct_core.uploads.datasets.gallery import GalleryQuery
from tinct_web.ui.page import Notice, Page, Payload, Query, positive_int
from tinct_web.ui.pages.caption_tools import CaptionTools

PER_PAGE = 48
RESOLUTIONS = (512, 768, 1024)
FILTERS = {"warnings": "With warnings", "uncaptioned": "No caption of their own"}
"""The choices of `?show=`. Each is an `only_` field of GalleryQuery."""
TOP_FOLDER = "/"
"""Stands for the top folder in `?folder=`, where an empty value means any."""
NO_UNDO = "On a full disk, neither this nor an earlier edit can be undone."


class DatasetsPage(Page):
    name = "datasets"

    def template_values(self, query: Query) -> dict[str, Any]:
        datasets = self.datasets.all(query.get("search", ""))
        shown = datasets[(query.page - 1) * PER_PAGE : query.page * PER_PAGE]
        return {"datasets": shown, "total": len(datasets), "per_page": PER_PAGE}

    def do_uploaded(self, payload: Payload) -> Notice:
        dataset = self.datasets.summary(payload["id"])
        if notes := payload.get("notes"):  # The page stays, so that they can be read.
            summary = f"Uploaded “{dataset.name}”, with {counted(dataset.pictures, 'picture')}."
            return Notice("\n".join([summary, *notes]), clears=("search",))
        return Notice(go_to=f"/dataset?id={dataset.id}")


class DatasetPage(CaptionTools):
    name = "dataset"

    def template_values(self, query: Query) -> dict[str, Any]:
        dataset, filters = self.datasets.summary(query.id), _filters(query)
        window = {"offset": (query.page - 1) * PER_PAGE, "limit": PER_PAGE}
        gallery = self.datasets.gallery(dataset.id, parsed(GalleryQuery, filters | window))
        with_tiles = (row.folder for row in gallery.folders if row.left_out in (None, SWITCHED_OFF))
        editor = self.datasets.editor(dataset.id)
        ticked, steps = set(query.ticked), editor.history()
        selected = [entry.file for entry in self.datasets.entries(dataset.id) if entry.file in ticked]
        return self.tool_values(query, selected) | {
            "dataset": dataset,
            "gallery": gallery,
            "lists_folders": are_worth_listing(gallery.folders),
            "folders": list(dict.fromkeys(with_tiles)),
            "top_folder": TOP_FOLDER,
            "skipped": self.datasets.skipped(dataset.id),
            "captionings": task_views(self.queue, dataset.id, limit=1),
            "last_edit": next(iter(steps), None),
            "kept_bytes": sum(step.size for step in steps),
            "undo_note": "It can be undone." if editor.has_room() else NO_UNDO,
            "selected": selected,
            "gone": sorted(ticked.difference(selected)),
            "names_query": urlencode(filters | {"with_names": True, "limit": 1}),
            "filters": FILTERS,
            "resolution": filters["resolution"],
            "resolutions": sorted({*RESOLUTIONS, filters["resolution"]}),
            "per_page": PER_PAGE,
        }

    def do_remove(self, payload: Payload) -> Notice:
        removed = self.datasets.editor(payload["id"]).remove_pictures(json.loads(payload["files"]))
        return Notice(f"Removed {counted(removed.changed, 'picture')}." + f" {NO_UNDO}" * removed.for_good)

    def do_clear_history(self, payload: Payload) -> Notice:
        return Notice(f"Freed {size_in_words(self.datasets.editor(payload['id']).clear_history())}.")

    def do_undo(self, payload: Payload) -> Notice:
        step = self.datasets.editor(payload["id"]).undo(payload["step"])
        return Notice(f"Undone, for {counted(step.changed, 'picture')}: {step.description}.")

    def do_uploaded(self, payload: Payload) -> Notice:
        changed = counted(positive_int(payload, "changed", default=0), "picture")
        return Notice("\n".join([f"Added or captioned {changed}.", *payload.get("notes", [])]))

    def do_delete_dataset(self, payload: Payload) -> Notice:
        delete_dataset(self.queue, self.datasets, payload["id"])
        return Notice(go_to="/datasets")


def _filters(query: Query) -> dict[str, Any]:
    """Returns the fields of GalleryQuery that say which pictures match."""
    resolution = positive_int(query, "resolution", default=max(RESOLUTIONS))
    filters = {"resolution": resolution, "search": query.get("search", "")}
    if (show := query.get("show")) in FILTERS:
        filters[f"only_{show}"] = True
    if folder := query.get("folder"):
        filters["folder"] = folder.removeprefix(TOP_FOLDER)
    return filters
