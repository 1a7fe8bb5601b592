"""Prints a job's log from the server, once or until the job ends (`--follow`)."""

import sys
import time
from typing import BinaryIO

import httpx2

from tinct_cli.client import ensure_success, job_route, json_body
from tinct_core.queue.names import ENDED
from tinct_core.system.errors import Failure

POLL_SECONDS = 0.5
MAX_OUTAGE_SECONDS = 120


class LogPrinter:
    """Copies a job's log to `output`, and remembers how far it has got."""

    def __init__(self, client: httpx2.Client, id: str, output: BinaryIO, tail: int | None = None) -> None:
        self._client, self._id, self._output = client, id, output
        self._params = {"offset": 0} if tail is None else {"tail": tail}

    def print_new_lines(self) -> None:
        with self._client.stream("GET", job_route(self._id, "logs"), params=self._params) as response:
            self._params = {"offset": int(ensure_success(response).headers["Log-Offset"])}
            for chunk in response.iter_bytes():
                self._output.write(chunk)
                self._params["offset"] += len(chunk)
        self._output.flush()

    def follow(self) -> None:
        """Prints the log until the job ends, and raises Failure unless it succeeds. It survives a server restart."""
        last_contact, last_notice = time.monotonic(), None
        while True:
            try:
                # The status is read first, because the log of a job that has ended is complete.
                job = json_body(self._client.get(job_route(self._id)))
                self.print_new_lines()
            except httpx2.TransportError:
                if time.monotonic() - last_contact > MAX_OUTAGE_SECONDS:
                    raise Failure(f"The connection to the server was lost. Job {self._id} is still there.") from None
            else:
                last_contact = time.monotonic()
                if job["status"] in ENDED:
                    break
                waiting = job["waiting_for"] and f"Waiting for {job['waiting_for']}."
                notice = "Paused." if job["status"] == "paused" else waiting
                if notice and notice != last_notice:
                    print(notice, file=sys.stderr)
                last_notice = notice
            time.sleep(POLL_SECONDS)
        if job["status"] != "succeeded":
            raise Failure(job["error"] or f"Job {self._id} was cancelled.")
