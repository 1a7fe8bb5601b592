"""Downloads from the Hugging Face Hub, and turns its errors into plain messages."""

import json
import logging
import re
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from tinct_core.system.errors import Refusal
from tinct_core.system.files import is_disk_full
from tinct_core.system.hub_cache import CachedRepository, Kind
from tinct_core.system.hub_cache import sizes as sizes
from tinct_core.system.hub_client import BRIEF, DOWNLOAD, Unanswered, seconds_to_wait

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 10
HUB_ERRORS = (httpx2.HTTPError, json.JSONDecodeError, OSError)
"""What huggingface_hub raises if it cannot get something. Being offline is an OSError, as is a file cut short."""
COMMIT = re.compile(r"[0-9a-f]{40}")
SECRETS = re.compile(r"\bhf_\w{20,}|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=\?)\S+=\S+")


@contextmanager
def refusals(field: str, repository: str, kind: Kind = "model") -> Iterator[None]:
    """Turns the errors of the Hub's client into a refusal that says what the Hub answered, and what to do."""
    try:
        yield
    except hub_errors.HFValidationError:
        cause = _not_found(kind)
    except HUB_ERRORS as error:
        if isinstance(error, OSError) and is_disk_full(error):
            raise
        # If the client also looked in its cache, it reports the cache miss, and the Hub's answer is the `__cause__`.
        answer = (error.__cause__ or error) if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
        if isinstance(answer, hub_errors.HfHubHTTPError):
            cause = f"{_advice(answer, kind)} ({describe_answer(answer)})"
        else:
            is_offline = isinstance(answer, hub_errors.OfflineModeIsEnabled)
            why = "HF_HUB_OFFLINE is set" if is_offline else textwrap.shorten(redacted(str(answer)), 200)
            cause = "is not on disk, is not cached, and could not be had from the Hub; check the network and the name"
            cause += f" ({why})"
    else:
        return
    raise Refusal.of(field, f"{repository} {cause}")


def describe_answer(error: hub_errors.HfHubHTTPError) -> str:
    """Returns the HTTP status and the Hub's message, on one line and without secrets."""
    words = textwrap.shorten(redacted(error.server_message or ""), 300) or error.response.reason_phrase
    return f"the Hub said {error.response.status_code}: {words}".removesuffix(": ")


def redacted(text: str) -> str:
    """Hides tokens, which a server or a proxy may quote, and the signatures of download links."""
    if token := huggingface_hub.get_token():
        text = text.replace(token, "***")
    return SECRETS.sub("***", text)


def _not_found(kind: Kind) -> str:
    thing = "model" if kind == "model" else "data set"
    return f"is neither a folder nor a {thing} on the Hub; check the spelling, or set HF_TOKEN if it is private"


def _advice(error: hub_errors.HfHubHTTPError, kind: Kind) -> str:
    status = error.response.status_code
    has_token = "authorization" in error.response.request.headers
    if isinstance(error, hub_errors.GatedRepoError):
        account = "with the account that HF_TOKEN belongs to" if has_token else "and set HF_TOKEN"
        return f"is gated; accept its licence on huggingface.co {account}"
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return _not_found(kind)
    if isinstance(error, hub_errors.DisabledRepoError):
        return "has been disabled on the Hub; use another, or a copy on disk"
    if status == HTTPStatus.TOO_MANY_REQUESTS or isinstance(error, hub_errors.EgressLimitError):
        when = f"in {seconds} s" if (seconds := seconds_to_wait(error.response)) else "later"
        remedy = "" if has_token else ", or set HF_TOKEN to raise it"
        return f"is held back by a rate limit; try again {when}{remedy}"
    if status == HTTPStatus.UNAUTHORIZED and has_token:
        return "was refused, since HF_TOKEN is wrong or has expired; make a new one at huggingface.co/settings/tokens"
    if status == HTTPStatus.FORBIDDEN and has_token:
        return "may not be read with this HF_TOKEN; give it access at huggingface.co/settings/tokens"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "may not be read without a token; set HF_TOKEN, and check that no proxy blocks the Hub"
    return "could not be had from the Hub; " + ("try again later" if status >= 500 else "check the name")


_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_downloads_to(listener: Callable[[float], None]) -> Iterator[None]:
    """Within the block, calls `listener` with the fraction that is done of each download of weights."""
    before = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(before)


class _NoBar(tqdm):  # type: ignore[misc]
    """A progress bar that stays hidden."""

    disabled: bool | None = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": self.disabled, "leave": False})


class _Bar(_NoBar):
    """A progress bar that shows on a terminal, and also writes a line to the log now and then."""

    disabled = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The client keeps three bars: of files, of bytes on the wire, and of bytes on disk.
        self._logs = options.get("unit") == "B" and not options.get("desc", "").startswith("Downloading")
        self._bytes, self._logged = 0.0, time.monotonic()
        self._listener = _listener.get()  # Read now, since updates come from other threads.

    def update(self, n: float | None = 1) -> None:
        super().update(n)
        self._bytes += n or 0
        if self._logs and self._listener and self.total:
            self._listener(min(1, self._bytes / self.total))
        if self._logs and time.monotonic() - self._logged >= SECONDS_BETWEEN_LOG_LINES:
            self._logged = time.monotonic()
            done, total = (tqdm.format_sizeof(size, "B") for size in (self._bytes, self.total or self._bytes))
            log.info("Downloading: %s of %s", done, total, extra={"console": self.disable})


def snapshot(
    field: str, repository: str, patterns: list[str], revision: str | None = None, kind: Kind = "model"
) -> Path:
    """Downloads the files that match `patterns`, and returns their folder. A refusal names the option `field`.

    Without a `revision` it takes the newest commit. If the Hub fails, the cache serves as far as it can.
    """
    with refusals(field, repository, kind):
        cache = CachedRepository(repository, kind)
        try:
            is_cached = not revision and bool(cache.snapshots_with(patterns))
            commit = revision or newest_commit(repository, kind, briefly=is_cached)
            # Weights and pictures, which are fetched by revision, take long enough for a bar, and are worth a wait.
            bar, headers = (_Bar, DOWNLOAD) if revision else (_Bar if _listener.get() else _NoBar, None)
            folder = huggingface_hub.snapshot_download(
                repository, repo_type=kind, revision=commit, allow_patterns=patterns, tqdm_class=bar, headers=headers
            )
        except HUB_ERRORS:
            if cached := cache.snapshots_with(patterns, revision):
                return cache.fullest(cached, patterns)
            raise
        cache.offer_as_main(Path(folder))
    return Path(folder)


def newest_commit(repository: str, kind: Kind = "model", *, briefly: bool = False) -> str:
    """Asks the Hub for the commit of the main branch. `briefly` is for a caller that has a cached one to go on with."""
    # The shared client keeps the endpoint that was set at import.
    client = huggingface_hub.HfApi(headers=BRIEF if briefly else None)
    try:
        commit = client.repo_info(repository, repo_type=kind).sha
    except (KeyError, TypeError):
        commit = None
    if not (isinstance(commit, str) and COMMIT.fullmatch(commit)):
        raise Unanswered("the answer names no commit, and may be a proxy's")
    return commit
