"""The buttons that every page with a job on it has."""

from starlette.datastructures import QueryParams

from tinct_web.ui.page import Asked, Notice, Page, number_in


class JobActions(Page):
    def do_pause(self, query: QueryParams, asked: Asked) -> Notice:
        self.queue.stop(asked["id"], "pause")
        return Notice()

    def do_cancel(self, query: QueryParams, asked: Asked) -> Notice:
        self.queue.stop(asked["id"], "cancel")
        return Notice()

    def do_resume(self, query: QueryParams, asked: Asked) -> Notice:
        self.queue.resume(asked["id"])
        return Notice()

    def do_move(self, query: QueryParams, asked: Asked) -> Notice:
        self.queue.move(asked["id"], number_in(asked, "position"))
        return Notice()

    def do_delete(self, query: QueryParams, asked: Asked) -> Notice:
        self.queue.delete(asked["id"])
        return Notice("Deleted.", go_to="/jobs" if query.get("id") == asked["id"] else None)
