"""Routes for downloading a job's files."""

from urllib.parse import quote

from fastapi import APIRouter
from fastapi.responses import FileResponse, Response, StreamingResponse
from zipstream import ZipStream

from tinct_core.errors import NotFound
from tinct_core.exports import export_checkpoint
from tinct_core.runs import ARTIFACTS, Artifact
from tinct_web.api.shared import TheQueue, TheRun

router = APIRouter(prefix="/jobs", tags=["artifacts"])

NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


@router.get("/{id}/artifacts")
def list_artifacts(run: TheRun) -> list[Artifact]:
    return run.artifacts()


@router.get("/{id}/artifacts/{path:path}", response_class=FileResponse)
def download_artifact(path: str, run: TheRun) -> FileResponse:
    """One file, with Range."""
    top = tuple(name for name in ARTIFACTS if name == path.partition("/")[0])
    if path not in (artifact.path for artifact in run.artifacts(top)):
        raise NotFound(f"job {run.id} has no such artifact")
    file = run.path / path
    if file.suffix == ".png":
        return FileResponse(file, headers=NO_SNIFFING)
    return FileResponse(file, media_type="application/octet-stream", filename=file.name, headers=NO_SNIFFING)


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
    headers = {
        "Content-Length": str(len(stream)),
        "Content-Disposition": f"attachment; filename*=utf-8''{quote(name, safe='')}.zip",
    }
    return StreamingResponse(iter(stream), media_type="application/zip", headers=headers)
