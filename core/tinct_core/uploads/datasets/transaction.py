"""Changes many of a data set's files, all or none, and keeps the old ones so that the change can be rolled back.

A transaction is a folder of numbered parts. Each part holds `swap.json`, which lists the files that it changes, and
the old files under their indices in that list. Rolling back only renames and deletes, so it works on a full disk, and
it can be repeated after a crash.
"""

import shutil
from bisect import bisect_left
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tinct_core.data.file_names import within
from tinct_core.system.files import SYNC_THREADS, link_or_copy, sync, write_text
from tinct_core.system.stored import Stored

MAX_PARTS = 2**20

Content = str | Path | None
"""What a file is to hold: a text, or the content of another file. None removes it."""


class Swap(Stored):
    """The record of one part. It is on disk before any of its files is touched."""

    FILE = "swap.json"
    old: list[str]
    """The files that are replaced or removed."""
    new: list[str]
    """The files and folders that are created, each after the folder that holds it."""


class Transaction:
    """Changes the files below `root`, and keeps the old ones in `folder`."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self._root = folder, root

    @property
    def parts(self) -> list[Path]:
        """The parts' folders, oldest first."""
        return sorted(self.folder.glob("[0-9]*"), key=lambda part: int(part.name))

    def count_parts(self) -> int:
        """Counts the parts by bisection, since a captioning adds one for each picture, and asks each time."""
        return bisect_left(range(MAX_PARTS), True, key=lambda number: not (self.folder / str(number)).exists())

    def apply(self, changes: Mapping[Path, Content]) -> None:
        """Makes the changes, as a new part. If this raises, the caller must roll back."""
        if not changes:
            return
        part = self.folder / str(len(self.parts))
        part.mkdir(parents=True)
        contents = {path: content for path, content in changes.items() if content is not None}
        staged = {path: part / f"new-{index}" for index, path in enumerate(contents)}
        with ThreadPoolExecutor(SYNC_THREADS) as pool:
            list(pool.map(_stage, staged.values(), contents.values()))

        old = [path for path in changes if path.exists()]
        parents = {path.parent for path in staged}
        folders = sorted({folder for parent in parents for folder in (parent, *parent.parents) if not folder.exists()})
        new = [*folders, *(staged.keys() - set(old))]
        write_text(part / Swap.FILE, Swap(old=self._names(old), new=self._names(new)).model_dump_json())
        for folder in part.parents[:3]:
            sync(folder)

        for index, path in enumerate(old):
            # A file that is replaced never vanishes, since a job that is being submitted may be reading it.
            _keep(path, part / str(index)) if path in staged else path.rename(part / str(index))
        sync(part)
        for folder in folders:
            folder.mkdir()
        for path, file in staged.items():
            file.replace(path)
        for folder in {path.parent for path in (*old, *new)}:
            sync(folder)

    def roll_back(self) -> None:
        """Puts back all that the parts changed, however far they or an earlier call came, and deletes the folder."""
        for part in reversed(self.parts):
            if (part / Swap.FILE).exists():
                self._restore(part)
                (part / Swap.FILE).unlink()
                sync(part)
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def _restore(self, part: Path) -> None:
        swap = Swap.read_from(part)
        remove_created(self._root, swap.new)
        for index, name in enumerate(swap.old):
            with suppress(FileNotFoundError):
                (part / str(index)).replace(self._root / name)
        for folder in {(self._root / name).parent for name in (*swap.old, *swap.new)}:
            with suppress(FileNotFoundError):
                sync(folder)

    def _names(self, paths: list[Path]) -> list[str]:
        return [within(path, self._root) for path in paths]


def remove_created(root: Path, names: list[str]) -> None:
    """Removes the files and folders that exist of these, which are listed each after the folder that holds it."""
    for path in (root / name for name in reversed(names)):
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif not any(path.iterdir()):
            path.rmdir()


def _stage(file: Path, content: str | Path) -> None:
    file.write_text(content, encoding="utf-8") if isinstance(content, str) else link_or_copy(content, file)
    sync(file)


def _keep(path: Path, kept: Path) -> None:
    try:
        kept.hardlink_to(path)
    except OSError:  # There are no hard links here, and half of a copy would be taken for the old file.
        path.rename(kept)
