"""`tinct submit`."""

import json
import secrets
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import httpx2

from tinct_core.errors import Failure, Problem, Refusal
from tinct_core.job import DATASET_PREFIX
from tinct_core.jobfile import job_fields, load_job
from tinct_core.plan import Access
from tinct_core.settings import Settings

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def submit_job(settings: Settings, job_file: Path, server: str, *, follow: bool) -> None:
    job = load_job(job_file)
    sources = {f"data[{index}].path": source for index, source in enumerate(job.data)} | {"prior.path": job.prior}
    with _client(settings, server) as client:
        uploaded = []
        try:
            _answer(client.get("jobs", params={"limit": 1}))  # A wrong token is found before a long upload.
            for field, source in sources.items():
                if source and source.path and not source.path.startswith(DATASET_PREFIX):
                    if id := _upload(client, field, source.path, settings, optional=source is job.prior):
                        uploaded.append(id)
                        source.path = DATASET_PREFIX + id
                    elif source is job.prior:
                        source.path = None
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


def _upload(client: httpx2.Client, field: str, location: str, settings: Settings, *, optional: bool) -> str | None:
    """Sends the pictures and their captions, and nothing else that lies in the folder."""
    listing = Access(settings, submitted=False).list_data(field, location)
    for path, reason in listing.skipped.items():
        print(f"Skipped {listing.name(path)}: {reason}", file=sys.stderr)
    if not listing.pictures:
        if optional:
            return None
        raise Refusal.of(field, f"{location} holds no pictures; check the path")
    with tempfile.TemporaryFile() as archive:
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
            for path in listing.used_files:
                try:
                    zipped.write(path, listing.name(path))
                except OSError as error:
                    raise Refusal.of(field, f"{listing.name(path)} cannot be read: {error.strerror}") from None
        name = Path(location).name[:200]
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
