"""`tinct export` and `tinct exports`, which work on a run folder here or on a job of the server."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tinct_cli.remote import LOCAL, AsJson, Server, call, print_listing
from tinct_core.queue.names import ID
from tinct_core.system.errors import Conflict, NotFound, Refusal
from tinct_core.system.files import size_in_words
from tinct_core.system.settings import Settings

if TYPE_CHECKING:
    from tinct_core.queue.tasks import ExportRequest
    from tinct_core.runs.run import Run

app = typer.Typer()

RunOrId = Annotated[str, typer.Argument(metavar="RUN|ID", help="A run folder, or the id of a job on the server.")]


@app.command()
def export(
    run: RunOrId,
    step: Annotated[int | None, typer.Option(metavar="N", help="The checkpoint's step. Default: the newest.")] = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. Default: the job's output.dtype.")] = None,
    server: Server = LOCAL,
) -> None:
    """Turn a checkpoint into a verified model file. The run may still be training, and keeps its other files."""
    from tinct_core.config.validation import parsed
    from tinct_core.queue.tasks import ExportRequest

    try:
        request = parsed(ExportRequest, {"checkpoint": step, "dtype": dtype})
    except Refusal as refusal:
        field, message = refusal.problems[0]
        raise Refusal.of("--dtype" if field == "dtype" else "--step", message) from None
    if is_job_id(run):
        _export_on_server(run, request, server)
    else:
        _export_here(Path(run), request)


@app.command()
def exports(
    run: RunOrId,
    delete: Annotated[str | None, typer.Option(metavar="NAME", help="First delete this export.")] = None,
    as_json: AsJson = False,
    server: Server = LOCAL,
) -> None:
    """List a run's model files, with the check that each has had."""
    if is_job_id(run):
        if delete is not None:
            call(server, "DELETE", "jobs", run, "exports", delete)
        listing = call(server, "GET", "jobs", run, "exports")
    else:
        listing = _exports_here(Path(run), delete)
    rows = (
        [item["name"], str(item["step"]), item["dtype"] or "", _size(item), item["check"]] for item in listing["items"]
    )
    print_listing(listing, as_json, ["NAME", "STEP", "DTYPE", "SIZE", "CHECK"], rows)


def _size(export: dict[str, Any]) -> str:
    return size_in_words(sum(file["size"] for file in export["files"]))


def is_job_id(argument: str) -> bool:
    return bool(ID.fullmatch(argument)) and not Path(argument).is_dir()


def _export_on_server(id: str, request: "ExportRequest", server: str) -> None:
    """Queues the export and prints its log until it ends. Then it prints the paths that `tinct download` takes."""
    from tinct_cli.client import connected
    from tinct_cli.following import LogPrinter

    task = call(server, "POST", "jobs", id, "exports", json=request.model_dump())
    with connected(Settings.from_environment(), server) as client:
        LogPrinter(client, task["id"], sys.stderr.buffer).follow()
    route = ("jobs", id, "checkpoints", str(task["export"]["checkpoint"]), "export")
    _print_entries(Path(), [file["path"] for file in call(server, "POST", *route, json={"dtype": request.dtype})])


def _export_here(folder: Path, request: "ExportRequest") -> None:
    from tinct_core.runs.exports import checkpoint_folder
    from tinct_core.runs.model_files import describe
    from tinct_core.runs.run import Run

    run = Run(folder.absolute())
    if not (step := request.checkpoint or run.newest_checkpoint()) or not run.manifest_file.exists():
        raise Refusal.of("RUN", f"{folder} holds no checkpoint; give the folder that was `tinct train`'s --output")
    try:
        checkpoint_folder(run, step)
    except NotFound as error:
        raise Refusal.of("--step", str(error)) from None

    # Imported once the request is accepted, since torch takes seconds to load.
    from tinct_core.engine.tasks.export_checkpoint import export_here

    export = describe(run, export_here(run, step, request.dtype, Settings.from_environment()))
    if export.caution:
        print(f"Warning: {export.caution}", file=sys.stderr)
    _print_entries(folder, [file.path for file in export.files])


def _print_entries(folder: Path, artifacts: list[str]) -> None:
    """Prints an export's files, and a diffusers folder as one line."""
    print(*dict.fromkeys(folder.joinpath(*Path(path).parts[:3]) for path in artifacts), sep="\n")


def run_here(folder: Path) -> "Run":
    from tinct_core.runs.run import Run

    if not (run := Run(folder)).manifest_file.exists():
        raise Refusal.of("RUN", f"{folder} is not a run; give the folder that was `tinct train`'s --output")
    return run


def _exports_here(folder: Path, delete: str | None) -> dict[str, Any]:
    from tinct_core.runs.export_storage import delete_export
    from tinct_core.runs.model_files import exports_of

    run = run_here(folder)
    try:
        if delete is not None:
            delete_export(run, delete)
    except (NotFound, Conflict) as error:
        raise Refusal.of("--delete", str(error)) from None
    return {"items": [export.model_dump() for export in exports_of(run)]}
