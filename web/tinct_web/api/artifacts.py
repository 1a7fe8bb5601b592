"""Routes for listing, downloading and deleting a job's files."""

from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.names import ACTIVE
from tinct_core.runs.export_storage import delete_export
from tinct_core.runs.exports import KeptCheckpoint, download_name, kept_checkpoints, short_name
from tinct_core.runs.model_files import exports_of, folder_of
from tinct_core.runs.previews import thumbnail
from tinct_core.runs.run import Artifact
from tinct_core.system.errors import NotFound
from tinct_core.system.tail import chunks
from tinct_web.api.dependencies import Count, RunDep
from tinct_web.api.downloads import attachment, zipped

router = APIRouter(prefix="/jobs", tags=["artifacts"])

BYTES = "application/octet-stream"


@router.get("/{id}/artifacts")
def list_artifacts(run: RunDep) -> list[Artifact]:
    """Lists the job's files that can be downloaded, with their sizes."""
    return run.artifacts()


@router.get("/{id}/artifacts/{path:path}", response_class=FileResponse)
def download_artifact(path: str, run: RunDep, request: Request) -> Response:
    """Downloads one of the job's files. Range requests are supported."""
    if not (file := run.artifact_file(path)):
        raise NotFound(f"job {run.id} has no such artifact")
    if file.suffix == ".png":
        return FileResponse(file)
    if file in (run.log_file, run.metrics_file) and run.state.status in ACTIVE and "range" not in request.headers:
        # The file may grow while it is sent, so no length can be declared.
        return StreamingResponse(chunks(file), media_type=BYTES, headers=attachment(file.name))
    response = FileResponse(file, media_type=BYTES, filename=download_name(path))
    response.chunk_size = 2**20
    return response


@router.get("/{id}/thumbnails/samples/{name}", response_class=Response)
def download_thumbnail(name: str, run: RunDep) -> Response:
    """Returns a preview as a small JPEG."""
    if not (file := run.artifact_file(f"samples/{name}")):
        raise NotFound(f"job {run.id} has no such preview")
    return Response(thumbnail(file), media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


@router.get("/{id}/checkpoints")
def list_checkpoints(run: RunDep) -> list[KeptCheckpoint]:
    """Lists the steps that have a checkpoint or model files, with those files and the check that they have had."""
    return kept_checkpoints(run)


@router.get("/{id}/output.zip", response_class=Response)
def download_output(run: RunDep) -> StreamingResponse:
    """Downloads all of `output/` as one zip. That suits a full fine-tune, which has many files."""
    return _zipped(run, run.output)


@router.get("/{id}/checkpoints/{step}/export.zip", response_class=Response)
def download_step(step: Count, run: RunDep) -> StreamingResponse:
    """Downloads a step's first export as one zip."""
    if not (export := next((export for export in exports_of(run) if export.step == step), None)):
        raise NotFound(f"job {run.id} has no export of step {step} yet")
    return _zipped(run, folder_of(run, export.name))


@router.get("/{id}/exports/{name}.zip", response_class=Response)
def download_export(name: str, run: RunDep) -> StreamingResponse:
    """Downloads the export with this `name` as one zip."""
    return _zipped(run, folder_of(run, name))


@router.delete("/{id}/exports/{name}", status_code=HTTPStatus.NO_CONTENT)
def remove_export(name: str, run: RunDep) -> None:
    """Deletes the export with this `name`. `output` is deleted only with its job."""
    delete_export(run, name)


def _zipped(run: SubmittedRun, folder: Path) -> StreamingResponse:
    relative = folder.relative_to(run.path)
    if not (files := run.artifacts((relative.as_posix(),))):
        raise NotFound(f"job {run.id} has no {relative} yet")
    paths = [run.path / file.path for file in files]
    try:
        name = run.state.name if folder == run.output else f"{run.state.name}-{short_name(folder.name)}"
        return zipped({f"{name}/{path.relative_to(folder)}": path for path in paths}, f"{name}.zip")
    except FileNotFoundError:
        raise NotFound(f"{relative} of job {run.id} has just been deleted or replaced") from None
