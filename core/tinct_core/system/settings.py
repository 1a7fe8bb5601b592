"""Reads Tinct's environment variables, and makes the folders under its home."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tinct_core.system.errors import Refusal

GIB = 2**30


@dataclass(frozen=True)
class Settings:
    """The values of the TINCT_* environment variables."""

    home: Path
    allowed_paths: tuple[Path, ...] = ()
    """The folders that a job sent to the server may read."""
    model_folders: tuple[Path, ...] = ()
    """ComfyUI's or A1111's folders of models, which are only read."""
    redis_url: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    cache_bytes: int = 100 * GIB
    upload_bytes: int = 50 * GIB
    stall_seconds: float = 600
    """How long an engine may go without a heartbeat before its supervisor ends it."""
    warm_start: bool = True
    """Whether a worker keeps an engine with its libraries imported."""

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(
            home=Path(os.environ.get("TINCT_HOME") or "~/.tinct").expanduser().resolve(),
            allowed_paths=_paths("TINCT_ALLOWED_PATHS"),
            model_folders=_paths("TINCT_MODELS"),
            redis_url=os.environ.get("TINCT_REDIS_URL") or None,
            token=os.environ.get("TINCT_TOKEN", "").strip() or None,
            cache_bytes=int(_number("TINCT_CACHE_GIB", cls.cache_bytes / GIB) * GIB),
            upload_bytes=int(_number("TINCT_UPLOAD_GIB", cls.upload_bytes / GIB) * GIB),
            stall_seconds=_number("TINCT_STALL_SECONDS", cls.stall_seconds),
            warm_start=_switch("TINCT_WARM_START", cls.warm_start),
        )

    def folder(self, name: str) -> Path:
        """Creates and returns a folder under the home. A new home is closed to other users, since it holds photos."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.home / name
        path.mkdir(mode=0o700, exist_ok=True)
        return path

    @property
    def token_file(self) -> Path:
        return self.home / "secrets" / "token"


def _paths(name: str) -> tuple[Path, ...]:
    value = os.environ.get(name, "")
    if re.search(r"(^|[:;])[A-Za-z]:\\", value):  # The colon would cut it in two.
        raise Refusal.of(name, r"holds a Windows path; under WSL2, write D:\ComfyUI as /mnt/d/ComfyUI")
    return tuple(Path(path).expanduser().resolve() for path in value.split(os.pathsep) if path)


def _switch(name: str, default: bool) -> bool:
    if (value := os.environ.get(name, "")) not in ("", "0", "1"):
        raise Refusal.of(name, "must be 0 or 1")
    return value == "1" if value else default


def _number(name: str, default: float) -> float:
    try:
        number = float(os.environ.get(name) or default)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e9:
        raise Refusal.of(name, f"must be a number above 0, such as {default:g}")
    return number
