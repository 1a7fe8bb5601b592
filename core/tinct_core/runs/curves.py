"""Reads a run's metrics.jsonl, however long: as curves for charts, or from a step on."""

import bisect
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from pydantic_core import from_json

from tinct_core.runs.run import Run
from tinct_core.system.tail import Tail

COLUMNS = ("step", "loss", "validation_loss", "lr", "seconds", "memory")
POINTS = 200
SMOOTHING = 0.05
"""The fraction of the run over which the loss is averaged. One step's loss depends mostly on its random timesteps."""

Curve = list[tuple[int, float]]


class Curves(BaseModel):
    """Each curve is a list of points. A point is a step, and the mean of the values since the point before."""

    loss: Curve
    smoothed_loss: Curve
    validation_loss: Curve
    lr: Curve
    seconds: Curve
    memory: Curve


class _MetricsTable:
    """A metrics file as an array that grows with it, so that each line is parsed only once."""

    def __init__(self, file: Path) -> None:
        self._tail, self._lock = Tail(file), threading.Lock()
        self._columns = np.empty((len(COLUMNS), 0))

    def columns(self) -> np.ndarray:
        """Returns an array of shape (len(COLUMNS), steps), with NaN for a missing value."""
        with self._lock:
            pieces = [self._columns]
            while True:
                restarts, lines = self._tail.restarts, self._tail.new_lines()
                if self._tail.restarts != restarts:  # A resume has rewritten the file.
                    pieces = [self._columns[:, :0]]
                if not lines:
                    break
                rows = _rows(lines)
                pieces.append(np.array([[row.get(name) for row in rows] for name in COLUMNS], dtype=float))
            self._columns = np.ascontiguousarray(np.concatenate(pieces, axis=1)) if pieces[1:] else pieces[0]
            return self._columns


def _rows(lines: list[str]) -> list[dict[str, Any]]:
    """Parses the lines as one array, or else each by itself, since a power cut or a full disk can leave one broken."""
    try:
        return list(from_json(f"[{','.join(lines)}]"))
    except ValueError:
        return [row for line in lines for row in _rows([line])] if lines[1:] else []


_table = lru_cache(maxsize=32)(_MetricsTable)


def curves(run: Run, points: int = POINTS) -> Curves:
    steps, *columns = _table(run.metrics_file).columns()
    named = dict(zip(COLUMNS[1:], columns, strict=True))
    named["smoothed_loss"] = _trailing_mean(named["loss"], max(10, round(SMOOTHING * len(steps))))
    return Curves(**{name: _downsampled(steps, values, points) for name, values in named.items()})


def _trailing_mean(values: np.ndarray, width: int) -> np.ndarray:
    sums = np.cumsum(values)
    first = sums[:width]
    return np.concatenate([first / np.arange(1, len(first) + 1), (sums[width:] - sums[:-width]) / width])


def _downsampled(steps: np.ndarray, values: np.ndarray, points: int) -> Curve:
    if not (is_known := np.isfinite(values)).all():
        steps, values = steps[is_known], values[is_known]
    if not (count := min(points, len(values))):
        return []
    sizes = len(values) // count + (np.arange(count) < len(values) % count)
    ends = np.cumsum(sizes)
    means = np.add.reduceat(values, ends - sizes) / sizes
    return list(zip(steps[ends - 1].astype(int).tolist(), means.tolist(), strict=True))


def metrics_after(run: Run, step: int) -> list[dict[str, Any]]:
    """Returns the rows of the steps after `step`. They are in order, so the first is found by bisection."""
    with suppress(FileNotFoundError), run.metrics_file.open("rb") as file:

        def rows_from(offset: int) -> Iterator[dict[str, Any]]:
            """Yields the rows of the lines that begin at this byte or later."""
            file.seek(max(0, offset - 1))
            if offset:
                file.readline()
            return (row for line in file for row in _rows([line.decode(errors="replace")]))

        offsets = range(os.fstat(file.fileno()).st_size)
        start = bisect.bisect_right(
            offsets, step, key=lambda at: next((row["step"] for row in rows_from(at)), step + 1)
        )
        return [row for row in rows_from(start) if row["step"] > step]
    return []
