"""Reads and writes checkpoints: whole tensors by parameter name, so that any layout can resume what another began.

A checkpoint is complete on disk before an older one is removed. Tensors pass through RAM a few at a time.
torch.distributed.checkpoint is not used: it pickles its metadata, needs a disk that all machines share, and cannot
split ZeRO's flat partitions by parameter.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tinct_core.engine.optim.ema import EMA_KEY
from tinct_core.engine.runtime.peers import Peers
from tinct_core.runs.checkpoint_index import CheckpointIndex, Counters, is_whole
from tinct_core.runs.model_files import delivered_steps
from tinct_core.runs.run import Report, Run
from tinct_core.system.errors import Failure
from tinct_core.system.files import atomic_folder, remove_folder, sync

FILE_BYTES = 64 * 2**20
"""The size at which a file of a checkpoint is closed and the next one begun."""


@dataclass(frozen=True)
class TrainingState:
    """What a checkpoint saves. Iterating over the tensors gathers them, so every rank must do it, once."""

    step: int
    counters: Counters
    weights: Iterable[tuple[str, Tensor]]
    optimizer: Iterable[tuple[str, str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, `step-NNNNNN`, for reading."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def index(self) -> CheckpointIndex:
        return CheckpointIndex.read_from(self.path)

    @property
    def counters(self) -> Counters:
        return self.index.counters

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self._tensors(self.index.weights)

    def weights_to_export(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights to export: their EMA if the run keeps one, and else the weights themselves."""
        averages = {name: tensor for name, key, tensor in self.optimizer_state() if key == EMA_KEY}
        return iter(averages.items()) if averages else self.weights()

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields a parameter's name, a key of its optimizer state, and the value."""
        for label, tensor in self._tensors(self.index.optimizer):
            name, _, key = label.rpartition(":")
            yield name, key, tensor

    def _tensors(self, files: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the files' tensors. They are memory-mapped, so the ranks of a machine share their RAM."""
        for name in files:
            with safe_open(self.path / name, "pt") as file:
                for label in file.keys():  # noqa: SIM118 (not a dict)
                    yield label, file.get_tensor(label)

    def is_interim(self) -> bool:
        """Tells whether it was saved by the clock or for a stop, and not because `checkpoint_every` asked for it."""
        try:
            return self.index.interim
        except (OSError, ValueError):
            return False


def latest_checkpoint(run: Run) -> Checkpoint | None:
    """Returns the newest checkpoint that is not damaged."""
    return next(map(Checkpoint, filter(is_whole, reversed(run.checkpoint_folders().values()))), None)


def shared_checkpoint(run: Run, peers: Peers) -> Checkpoint | None:
    """Returns machine 0's latest checkpoint on every rank. A machine with its own run folder gets a copy of it."""
    latest = latest_checkpoint(run) if peers.is_first else None
    listing = peers.broadcast([latest.path.name, CheckpointIndex.FILE, *latest.index.files] if latest else [])
    if not listing:
        return None
    name, *files = listing
    if peers.topology.shared_folder:
        return Checkpoint(run.checkpoints / Path(name).name)
    path = (run.scratch if peers.topology.machine else run.checkpoints) / Path(name).name
    for file in files:
        peers.broadcast_file(path / Path(file).name)
    return Checkpoint(path)


def save_checkpoint(
    run: Run, peers: Peers, state: TrainingState, *, interim: bool, recommended: int | None
) -> Checkpoint:
    """Saves a checkpoint and prunes older ones. All ranks gather; rank 0 writes."""
    path = run.checkpoints / f"step-{state.step:06d}"
    optimizer_state = ((f"{name}:{key}", tensor) for name, key, tensor in state.optimizer)
    with atomic_folder(path, run.scratch) if peers.is_first else nullcontext() as folder:
        index = CheckpointIndex(
            counters=state.counters,
            weights=_write(run, peers, _finite(state), folder, "weights"),
            optimizer=_write(run, peers, optimizer_state, folder, "optimizer"),
            interim=interim,
        )
        if folder:
            sync(run.metrics_file)  # After a power cut, the metrics must reach at least as far as the checkpoint.
            (folder / CheckpointIndex.FILE).write_text(index.model_dump_json())
            run.exit_if_superseded()

    if peers.is_first:
        _prune(run, state.step, recommended)
    peers.barrier()
    return Checkpoint(path)


def _prune(run: Run, newest: int, recommended: int | None) -> None:
    """Keeps the newest, the recommended and the delivered checkpoints, and the last `keep_checkpoints` not interim."""
    # A checkpoint with a later step is a damaged one that was passed over. It must not push the newest out.
    earlier = {step: Checkpoint(folder) for step, folder in run.checkpoint_folders().items() if step <= newest}
    asked_for = [step for step, checkpoint in earlier.items() if not checkpoint.is_interim()]
    kept = {newest, recommended, *delivered_steps(run), *asked_for[-run.job.train.keep_checkpoints :]}
    kept.update(run.read_or_default(Report).recommended_earlier)
    for step in earlier.keys() - kept:
        remove_folder(earlier[step].path, run.scratch)


def _finite(state: TrainingState) -> Iterator[tuple[str, Tensor]]:
    """Yields the state's weights, and raises at one that is not finite."""
    for name, tensor in state.weights:
        if not tensor.isfinite().all():
            remedy = "Train a new run with a lower learning rate."
            raise Failure(f"Step {state.step} made {name} NaN or infinite and was not saved. {remedy}", "nan")
        yield name, tensor


def _write(run: Run, peers: Peers, tensors: Iterable[tuple[str, Tensor]], folder: Path | None, stem: str) -> list[str]:
    """Writes the tensors to numbered files, and returns their names. A rank with no `folder` only helps to gather."""
    files: list[str] = []
    for group in _groups(tensors, keep=folder is not None):
        files.append(f"{stem}-{len(files):04d}.safetensors")
        if folder:
            save_file(group, folder / files[-1])
            run.heartbeat()
        peers.barrier()  # Otherwise a slow disk could time the other ranks out in the next gather.
    return files


def _groups(tensors: Iterable[tuple[str, Tensor]], *, keep: bool) -> Iterator[dict[str, Tensor]]:
    """Yields the tensors in groups of about FILE_BYTES, copied to the host. Without `keep`, the groups are empty."""
    group, size = {}, 0
    for name, tensor in tensors:
        if keep:
            group[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses tensors that share memory.
        size += tensor.nbytes
        if size >= FILE_BYTES:
            yield group
            group, size = {}, 0
    if size:
        yield group
