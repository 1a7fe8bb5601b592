"""`tinct submit`."""

import json
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx2

from tinct_cli.packing import PACKED, pack
from tinct_core.access import Access
from tinct_core.errors import Failure, Problem, Refusal
from tinct_core.job import DATASET_PREFIX, Data
from tinct_core.jobfile import job_fields, load_job
from tinct_core.settings import Settings

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def submit_job(settings: Settings, job_file: Path, server: str, *, follow: bool) -> None:
    job = load_job(job_file)
    with _client(settings, server) as client:
        uploaded = []
        try:
            _answer(client.get("jobs", params={"limit": 1}))  # A wrong token is found before a long upload.
            for index, source in enumerate(job.data):
                if Path(source.path).is_absolute() and (id := _upload(client, f"data[{index}]", source, settings)):
                    uploaded.append(id)
                    job.data[index] = source.model_copy(update=PACKED | {"path": DATASET_PREFIX + id})
            if (prior := job.prior) and prior.path and Path(prior.path).is_absolute():
                id = _upload(client, "prior", Data(path=prior.path), settings)
                uploaded += [id] if id else []
                prior.path = id and DATASET_PREFIX + id
            headers = {"Idempotency-Key": secrets.token_hex(16)}
            id = _answer(client.post("jobs", json=job_fields(job), headers=headers))["id"]
        except Refusal:
            for dataset in uploaded:
                client.delete(f"datasets/{dataset}")
            raise
        except httpx2.TransportError as error:
            raise Refusal.of("--server", f"{server} does not answer ({error}); is `tinct up` running?") from None
        print(id, flush=True)
        if follow:
            _follow(client, id)


def _client(settings: Settings, server: str) -> httpx2.Client:
    try:
        url = httpx2.URL(f"{server.rstrip('/')}/api/v1/")
    except httpx2.InvalidURL as error:
        raise Refusal.of("--server", f"{server} is not a URL: {error}") from None
    token = settings.token
    # The token that `tinct up` made here is for this machine, and is never sent to another.
    if token is None and url.host in LOOPBACK and settings.token_file.exists():
        token = settings.token_file.read_text().strip()
    if not token:
        raise Refusal.of("TINCT_TOKEN", f"is not set; set it to the token of {server}")
    headers = {"Authorization": f"Bearer {token}"}
    return httpx2.Client(base_url=url, headers=headers, timeout=httpx2.Timeout(None, connect=10))


def _upload(client: httpx2.Client, table: str, source: Data, settings: Settings) -> str | None:
    """Sends the pictures with their captions and masks, and nothing else that lies in the folder."""
    listing = Access(settings, submitted=False).list_source(table, source, class_pictures=table == "prior")
    if not listing.pictures:
        if table == "prior":
            return None
        raise Refusal.of(f"{table}.path", f"{source.path} holds no pictures; check the path")
    with tempfile.TemporaryFile() as archive:
        for note in pack(f"{table}.path", source, listing, archive):
            print(note, file=sys.stderr)
        name = Path(source.path).name[:200]
        response = client.post("datasets", files={"files": ("data.zip", archive)}, data={"name": name})
    return str(_answer(response)["id"])


def _answer(response: httpx2.Response) -> Any:
    if response.status_code == httpx2.codes.UNAUTHORIZED:
        raise Refusal.of("TINCT_TOKEN", "the server does not accept this token")
    if response.status_code == httpx2.codes.UNPROCESSABLE_ENTITY:
        raise Refusal(*(Problem(**problem) for problem in response.json()["detail"]))
    if not response.is_success or "json" not in response.headers.get("content-type", ""):
        raise Failure(f"{response.url} answered {response.status_code}, and not as Tinct does: {response.text[:200]}")
    return response.json()


def _follow(client: httpx2.Client, id: str) -> None:
    job: dict[str, Any] = {}
    try:
        with client.sse(f"jobs/{id}/events") as events:
            for event in events:
                if event.event == "log":
                    print(json.loads(event.data), file=sys.stderr)
                elif event.event == "status":
                    job = json.loads(event.data)
    except httpx2.TransportError:
        pass  # Reported below.
    if job.get("status") in ("failed", "cancelled"):
        raise Failure(job["error"] or f"Job {id} was cancelled.")
    if job.get("status") != "succeeded":
        raise Failure(f"The connection to the server was lost. Job {id} is still there.")
    print(
        f"Download the model on the page, or with the token from {client.base_url}jobs/{id}/output.zip", file=sys.stderr
    )
