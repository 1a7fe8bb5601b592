"""Tinct's errors as HTTP answers."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from tinct_core.errors import Conflict, Failure, NotFound, Problem, Refusal
from tinct_core.files import is_disk_full
from tinct_core.job import Job
from tinct_core.options import explain


class FieldProblem(BaseModel):
    field: str
    message: str


class Refused(BaseModel):
    detail: list[FieldProblem]


RESPONSES: dict[int | str, dict[str, Any]] = {422: {"model": Refused, "description": "Refused before any work"}}


def _text(message: object) -> str:
    """A name from the request may hold half of a surrogate pair, which UTF-8 cannot carry."""
    return str(message).encode(errors="backslashreplace").decode()


def _plain(message: object, status: HTTPStatus) -> JSONResponse:
    return JSONResponse({"detail": _text(message)}, status)


def _refused(problems: tuple[Problem, ...] | list[Problem]) -> JSONResponse:
    detail = [{"field": _text(field), "message": _text(message)} for field, message in problems]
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
        return _plain(error, HTTPStatus.NOT_FOUND)

    @app.exception_handler(Conflict)
    def conflict(request: Request, error: Conflict) -> JSONResponse:
        return _plain(error, HTTPStatus.CONFLICT)

    @app.exception_handler(Failure)
    def failure(request: Request, error: Failure) -> JSONResponse:
        return _plain(error, HTTPStatus.INTERNAL_SERVER_ERROR)

    @app.exception_handler(OSError)
    def disk(request: Request, error: OSError) -> JSONResponse:
        if not is_disk_full(error):
            raise error
        return _plain("the server's disk is full; make room, as with `tinct clean`", HTTPStatus.INSUFFICIENT_STORAGE)
