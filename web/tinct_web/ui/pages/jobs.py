"""The page that lists the queue and the history of jobs."""

import math
from typing import Any, get_args

from tinct_core.queue.names import Status
from tinct_core.queue.views import job_page, job_views
from tinct_web.ui.page import JobActions, Query

PER_PAGE = 20
MAX_QUEUED_SHOWN = 100


class JobsPage(JobActions):
    name = "jobs"

    def template_values(self, query: Query) -> dict[str, Any]:
        jobs, snapshot, search = self.queue.jobs, self.queue.snapshot(), query.get("search", "")
        status = next((known for known in get_args(Status) if known == query.get("status")), None)
        is_filtered = bool(search.strip() or status)
        listing, waiting = jobs.index.now(), snapshot.positions
        active = [*(id for id in snapshot.states if id not in waiting), *waiting, *listing.find(status="paused")[::-1]]
        in_queue = set() if is_filtered else set(active)
        ids = [id for id in listing.find(search, status) if id not in in_queue]
        page = min(query.page, math.ceil(len(ids) / PER_PAGE) or 1)
        history = job_page(jobs, snapshot, ids, limit=PER_PAGE, offset=(page - 1) * PER_PAGE)
        return {
            "active": job_views(jobs, snapshot, active[:MAX_QUEUED_SHOWN] if in_queue else []),
            "active_count": len(active),
            "waiting_count": len(waiting),
            "history": history,
            "gone": [id for id in query.ticked if id not in listing.entries],
            "is_filtered": is_filtered,
            "statuses": get_args(Status),
            "per_page": PER_PAGE,
        }
