"""Downloads from the Hugging Face Hub, and its errors in plain words."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from tinct_core.errors import Refusal

log = logging.getLogger(__name__)

Kind = Literal["model", "dataset"]

SECONDS_BETWEEN_LOG_LINES = 10


@contextmanager
def refusals(field: str, repository: str, kind: Kind = "model") -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        cause = "is gated; accept its licence on huggingface.co and set HF_TOKEN"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        thing = "model" if kind == "model" else "data set"
        cause = f"is neither a folder nor a {thing} on the Hub; check the spelling, or set HF_TOKEN if it is private"
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError):
        cause = "is not a folder, is not cached, and could not be had from the Hub; check the network and the name"
    except httpx2.TransportError as error:
        cause = f"broke off while downloading ({error}); check the network and try again"
    else:
        return
    raise Refusal.of(field, f"{repository} {cause}")


_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(listener: Callable[[float], None]) -> Iterator[None]:
    """Within the block, `listener` hears what share of a download of weights is done."""
    before = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(before)


class _NoBar(tqdm):  # type: ignore[misc]
    disabled: bool | None = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": self.disabled, "leave": False})


class _Bar(_NoBar):
    """A bar on a terminal, and a line in the log now and then."""

    disabled = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The client keeps three bars: of files, of bytes on the wire, and of bytes on disk.
        self._logs = options.get("unit") == "B" and not options.get("desc", "").startswith("Downloading")
        self._bytes, self._logged = 0.0, time.monotonic()
        self._listener = _listener.get()  # Updates come from other threads.

    def update(self, n: float | None = 1) -> None:
        super().update(n)
        self._bytes += n or 0
        if self._logs and self._listener and self.total:
            self._listener(min(1, self._bytes / self.total))
        if self._logs and time.monotonic() - self._logged >= SECONDS_BETWEEN_LOG_LINES:
            self._logged = time.monotonic()
            done, total = (tqdm.format_sizeof(each, "B") for each in (self._bytes, self.total or self._bytes))
            log.info("Downloading: %s of %s", done, total, extra={"console": self.disable})


def snapshot(
    field: str, repository: str, patterns: list[str], revision: str | None = None, kind: Kind = "model"
) -> Path:
    # Weights and pictures, which are fetched by revision, take long enough for a bar.
    bar = _Bar if revision else _NoBar
    with refusals(field, repository, kind):
        return Path(
            huggingface_hub.snapshot_download(
                repository, repo_type=kind, revision=revision, allow_patterns=patterns, tqdm_class=bar
            )
        )


def sizes(repository: str, folder: Path, kind: Kind = "model") -> dict[str, int]:
    """Every file of the snapshot in `folder`, downloaded or not."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(repository, repo_type=kind, revision=folder.name)
        return {file.path: file.size for file in tree}
    except hub_errors.CachedRepoTreeNotFoundError:  # Offline, with a cache that an older client wrote.
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
