"""Routes for downloading a job's files."""

from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, Response, StreamingResponse
from zipstream import ZipStream

from tinct_core.errors import NotFound
from tinct_core.exports import export_checkpoint
from tinct_core.runs import Artifact
from tinct_core.scheduling.state import ACTIVE
from tinct_core.tail import chunks
from tinct_web.api.shared import TheQueue, TheRun

router = APIRouter(prefix="/jobs", tags=["artifacts"])

BYTES = "application/octet-stream"


@router.get("/{id}/artifacts")
def list_artifacts(run: TheRun) -> list[Artifact]:
    return run.artifacts()


@router.get("/{id}/artifacts/{path:path}", response_class=FileResponse)
def download_artifact(path: str, run: TheRun, request: Request) -> Response:
    """One file, with Range."""
    if not (file := run.artifact_file(path)):
        raise NotFound(f"job {run.id} has no such artifact")
    if file.suffix == ".png":
        return FileResponse(file)
    if file in (run.log_file, run.metrics_file) and run.state.status in ACTIVE and "range" not in request.headers:
        # It may grow while it is sent, past any length that was declared.
        return StreamingResponse(chunks(file), media_type=BYTES, headers=_attachment(file.name))
    response = FileResponse(file, media_type=BYTES, filename=file.name)
    response.chunk_size = 2**20
    return response


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name, safe='')}"}


@router.post("/{id}/checkpoints/{step}/export")
def export_step(step: int, run: TheRun, queue: TheQueue) -> list[Artifact]:
    """Turns a kept checkpoint into a verified model, and answers with its files. That can take minutes."""
    return export_checkpoint(run, step, queue.settings)


@router.get("/{id}/output.zip", response_class=Response)
def download_output(run: TheRun) -> StreamingResponse:
    """All of `output/` in one file, which suits a full fine-tune's many."""
    if not run.output.is_dir():
        raise NotFound(f"job {run.id} has no output yet")
    name = run.state.name
    stream = ZipStream.from_path(run.output, arcname=name)
    headers = {"Content-Length": str(len(stream)), **_attachment(f"{name}.zip")}
    return StreamingResponse(iter(stream), media_type="application/zip", headers=headers)
