"""Tinct's errors as HTTP answers."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from tinct_core.errors import Conflict, Failure, NotFound, Problem, Refusal
from tinct_core.job import Job
from tinct_core.options import explain


class FieldProblem(BaseModel):
    field: str
    message: str


class Refused(BaseModel):
    detail: list[FieldProblem]


RESPONSES: dict[int | str, dict[str, Any]] = {422: {"model": Refused, "description": "Refused before any work"}}


def _refused(problems: tuple[Problem, ...] | list[Problem]) -> JSONResponse:
    # A name from the request may hold half of a surrogate pair, which UTF-8 cannot carry.
    detail = [
        {key: text.encode(errors="backslashreplace").decode() for key, text in problem._asdict().items()}
        for problem in problems
    ]
    return JSONResponse({"detail": detail}, HTTPStatus.UNPROCESSABLE_ENTITY)


def install(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    def refusal(request: Request, error: Refusal) -> JSONResponse:
        return _refused(error.problems)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        takes_job = request.method == "POST" and request.url.path.endswith(("/jobs", "/jobs/check"))
        of_job, others = [], []
        for each in error.errors():
            source, *location = each["loc"]
            if takes_job and source == "body":
                of_job.append({**each, "loc": location})
            else:
                others.append(Problem(".".join(map(str, location)) or source, each["msg"]))
        return _refused([*explain(of_job, Job), *others])

    @app.exception_handler(NotFound)
    def not_found(request: Request, error: NotFound) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, HTTPStatus.NOT_FOUND)

    @app.exception_handler(Conflict)
    def conflict(request: Request, error: Conflict) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, HTTPStatus.CONFLICT)

    @app.exception_handler(Failure)
    def failure(request: Request, error: Failure) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, HTTPStatus.INTERNAL_SERVER_ERROR)
