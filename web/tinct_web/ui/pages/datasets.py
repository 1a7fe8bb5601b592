"""The uploaded data sets."""

from typing import Any

from starlette.datastructures import QueryParams

from tinct_web.ui.page import Asked, Notice, Page, number_in

PER_PAGE = 48


class DatasetsPage(Page):
    name = "datasets"

    def facts(self, query: QueryParams) -> dict[str, Any]:
        found, page = self.datasets.all(), number_in(query, "page", 1)
        shown = found[(page - 1) * PER_PAGE : page * PER_PAGE]
        return {"datasets": shown, "total": len(found), "page": page, "per_page": PER_PAGE}

    def do_uploaded(self, query: QueryParams, asked: Asked) -> Notice:
        return Notice(go_to=f"/dataset?id={self.datasets.summary(asked['id']).id}")
