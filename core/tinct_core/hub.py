"""Downloads from the Hugging Face Hub, and its errors in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from tinct_core.errors import Refusal


@contextmanager
def refusals(field: str, repository: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        cause = "is gated; accept its licence on huggingface.co and set HF_TOKEN"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        cause = "is neither a folder nor a model on the Hub; check the spelling, or set HF_TOKEN if it is private"
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError):
        cause = "is not a folder, is not cached, and could not be had from the Hub; check the network and the name"
    else:
        return
    raise Refusal.of(field, f"{repository} {cause}")


class _TerminalBar(tqdm):  # type: ignore[misc]
    disabled: bool | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": self.disabled, "leave": False})


class _NoBar(_TerminalBar):
    disabled = True


def snapshot(field: str, repository: str, patterns: list[str], revision: str | None = None) -> Path:
    # Weights, which are fetched by revision, take long enough for a bar. A log file gets none.
    bar = _TerminalBar if revision else _NoBar
    with refusals(field, repository):
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=bar)
        )
