"""The web app: REST under /api/v1, the page at /, and the token in front of both."""

import os
from http import HTTPStatus
from importlib.metadata import version

import gradio
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from tinct_core.data.archive import MAX_UNPACKED_BYTES
from tinct_core.datasets import Datasets
from tinct_core.errors import Refusal
from tinct_core.queue import JobQueue
from tinct_core.settings import Settings
from tinct_web.api import artifacts, datasets, errors, events, jobs
from tinct_web.api.shared import PREFIX
from tinct_web.auth import HEALTH, RequireToken
from tinct_web.ui.page import STYLE, THEME, build_page


def create_app(settings: Settings, token: str) -> FastAPI:
    app = FastAPI(title="Tinct", version=version("tinct"), redoc_url=None)
    queue = app.state.queue = JobQueue(settings)
    app.state.datasets = Datasets(settings)
    for module in (datasets, jobs, events, artifacts):
        app.include_router(module.router, prefix=PREFIX, responses=errors.RESPONSES)
    errors.install(app)

    @app.get(HEALTH, tags=["health"])
    def health() -> JSONResponse:
        try:
            queue.require_redis()
        except Refusal:
            return JSONResponse({"status": "Redis does not answer"}, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse({"status": "ok"})

    @app.api_route("/api/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False)
    def unknown_route() -> JSONResponse:
        """Gradio would answer with its page."""
        return JSONResponse({"detail": "no such route; /docs lists them"}, HTTPStatus.NOT_FOUND)

    # Gradio's own default is a folder in /tmp that other users can read.
    os.environ["GRADIO_TEMP_DIR"] = str(settings.folder("uploads"))
    gradio.mount_gradio_app(
        app,
        build_page(queue, app.state.datasets),
        "/",
        theme=THEME,
        css=STYLE,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_UNPACKED_BYTES)
    app.add_middleware(RequireToken, token=token)
    return app
