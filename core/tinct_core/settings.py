"""The environment variables, and the folders under the home."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    home: Path
    allowed_paths: tuple[Path, ...] = ()
    redis_url: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> "Settings":
        allowed = os.environ.get("TINCT_ALLOWED_PATHS", "").split(os.pathsep)
        return cls(
            home=Path(os.environ.get("TINCT_HOME") or "~/.tinct").expanduser().resolve(),
            allowed_paths=tuple(Path(path).expanduser().resolve() for path in allowed if path),
            redis_url=os.environ.get("TINCT_REDIS_URL") or None,
            token=os.environ.get("TINCT_TOKEN", "").strip() or None,
        )

    def folder(self, name: str) -> Path:
        """A folder under the home. A home made here is closed to other users, since it holds photos."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.home / name
        path.mkdir(mode=0o700, exist_ok=True)
        return path

    @property
    def token_file(self) -> Path:
        return self.home / "secrets" / "token"
