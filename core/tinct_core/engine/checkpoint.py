"""Checkpoints: the whole state by parameter name. One is complete on disk before any older one goes."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tinct_core.errors import Failure
from tinct_core.files import atomic_folder, remove_folder, sync
from tinct_core.runs import Run

log = logging.getLogger(__name__)

WEIGHTS, OPTIMIZER, COUNTERS = "weights.safetensors", "optimizer.safetensors", "counters.json"


class Counters(BaseModel):
    """The state of training that is not a tensor."""

    format: int = 1
    loss_scale: float = 2.0**16
    steps_at_scale: int = 0
    parts_with_gradient: list[str] = []


@dataclass(frozen=True)
class TrainingState:
    step: int
    counters: Counters
    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def counters(self) -> Counters:
        return Counters.model_validate_json((self.path / COUNTERS).read_bytes())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._tensors(WEIGHTS)

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        """The parameter's name, the optimizer's name for the value, and the value."""
        for label, tensor in self._tensors(OPTIMIZER):
            name, _, key = label.rpartition(":")
            yield name, key, tensor

    def _tensors(self, name: str) -> Iterator[tuple[str, Tensor]]:
        with safe_open(self.path / name, "pt") as file:
            for label in file.keys():  # noqa: SIM118 (not a dict)
                yield label, file.get_tensor(label)

    def is_whole(self) -> bool:
        try:
            next(self.weights(), None), next(self.optimizer_state(), None), self.counters
        except (OSError, SafetensorError, ValueError) as error:
            log.warning("Passing over the damaged checkpoint %s: %s", self.path.name, error)
            return False
        return True


def _stored(run: Run) -> list[Checkpoint]:
    """Oldest first."""
    paths = (path for path in run.checkpoints.glob("step-*") if path.name.removeprefix("step-").isdecimal())
    return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)


def latest_checkpoint(run: Run) -> Checkpoint | None:
    return next(filter(Checkpoint.is_whole, reversed(_stored(run))), None)


def save_checkpoint(run: Run, state: TrainingState) -> Checkpoint:
    if broken := next((name for name, tensor in state.weights.items() if not tensor.isfinite().all()), None):
        raise Failure(f"Step {state.step} made {broken} NaN or infinite, so it was not saved. Lower the learning rate.")

    sync(run.metrics_file)  # After a power cut, the metrics must reach at least as far as the checkpoint.
    path = run.checkpoints / f"step-{state.step:06d}"
    with atomic_folder(path, run.scratch) as folder:
        save_file(dict(state.weights), folder / WEIGHTS)
        labelled = {f"{name}:{key}": value for name, values in state.optimizer.items() for key, value in values.items()}
        save_file(labelled, folder / OPTIMIZER)
        (folder / COUNTERS).write_text(state.counters.model_dump_json())

    # One with a later step is a damaged one that was passed over. It must not push this one out.
    earlier = [checkpoint for checkpoint in _stored(run) if checkpoint.step <= state.step]
    for checkpoint in earlier[: -run.job.train.keep_checkpoints]:
        remove_folder(checkpoint.path, run.scratch)
    return Checkpoint(path)
