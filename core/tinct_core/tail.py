"""Following the log and the metrics of a run while they grow."""

import os
from pathlib import Path

CHUNK = 2**20


class Tail:
    """Gives each whole line of a file once. When the file is replaced, it starts again."""

    def __init__(self, path: Path) -> None:
        self.path, self._inode, self._offset = path, -1, 0

    def new_lines(self) -> list[str]:
        """At most a megabyte of them."""
        try:
            with self.path.open("rb") as file:
                if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                    self._inode, self._offset = inode, 0
                file.seek(self._offset)
                lines = [line for line in file.readlines(CHUNK) if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
        self._offset += sum(map(len, lines))
        return [line.decode(errors="replace").rstrip("\n") for line in lines]


def last_lines(path: Path, count: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 256 * count))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-count:])
    except FileNotFoundError:
        return ""
