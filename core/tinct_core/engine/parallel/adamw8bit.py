"""Lets 8-bit AdamW update weights that ZeRO or FSDP has sharded, just as it does in one process.

bitsandbytes quantizes a weight's moments in blocks of 256 values with one scale each, and a shard may end anywhere. So
a rank keeps the moments of every block that its shard touches, whole, and the ranks exchange the gradients of the few
blocks that they share. Each then computes the same moments for those, and keeps its own part of the weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from tinct_core.engine.optim.optimizers import local_shard

BLOCK = 256
STEP = "step"
VALUES_AN_ENTRY = {"state1": 1, "state2": 1, "absmax1": BLOCK, "absmax2": BLOCK}
"""The keys of the state that is sharded, and how many of the weight's values each of its entries is for."""
TABLES = ("qmap1", "qmap2")
"""The keys of the tables that say what each of the 256 codes stands for."""

StateEntry = tuple[str, str, Tensor]


@dataclass(eq=False)
class Shard:
    """The values `start` to `start + length` of a flattened weight, which this rank updates. There may be none."""

    name: str
    shape: torch.Size
    start: int
    length: int
    holder: Tensor
    """The optimizer's parameter that holds them from `offset` on: a flat partition, or the weight's DTensor."""
    offset: int = 0
    state: dict[str, Any] = field(default_factory=dict)
    """bitsandbytes' state for the values in `blocks`."""
    shared_blocks: list[int] = field(default_factory=list)
    """The first value of each of the weight's blocks that lies on several ranks, be this one of them or not."""

    @property
    def blocks(self) -> range:
        """The values of the whole blocks that the shard touches."""
        if not self.length:
            return range(0)
        end = _divide_up(self.start + self.length, BLOCK) * BLOCK
        return range(self.start // BLOCK * BLOCK, min(end, self.shape.numel()))

    def within(self, tensor: Tensor) -> Tensor:
        """Returns a view of the shard's values in its holder, or in the holder's gradient."""
        return local_shard(tensor).view(-1).narrow(0, self.offset, self.length)

    def padded(self, tensor: Tensor) -> Tensor:
        """Returns a copy of those values, with zeros up to the ends of their blocks."""
        return pad(self.within(tensor), (self.start - self.blocks.start, self.blocks.stop - self.start - self.length))


class ShardedMoments:
    """Takes over the updates and the moments of a bitsandbytes `AdamW8bit` whose parameters hold shards.

    The optimizer's own state is left with each holder's step count, and any EMA. Every rank must list the same weights
    in the same order, and `device` is where the ranks exchange tensors.
    """

    def __init__(self, optimizer: Any, shards: Sequence[Shard], device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._shards = {shard.name: shard for shard in shards}
        self._by_holder: dict[Tensor, list[Shard]] = defaultdict(list)
        starts = torch.zeros(dist.get_world_size(), len(shards), dtype=torch.int64, device=device)
        starts[dist.get_rank()] = torch.tensor([shard.start if shard.length else 0 for shard in shards])
        dist.all_reduce(starts)
        for shard, cuts in zip(shards, starts.T.tolist(), strict=True):
            shard.shared_blocks = sorted({cut // BLOCK * BLOCK for cut in cuts if cut % BLOCK})
            self._by_holder[shard.holder].append(shard)
        self._init_state, self._update_step = optimizer.init_state, optimizer.update_step
        optimizer.init_state, optimizer.update_step = self._start, self._update

    def _start(self, group: dict[str, Any], holder: Tensor, *indices: int) -> None:
        """Creates the state from that of each whole weight, since bitsandbytes keeps a small weight's in fp32."""
        self._optimizer.state[holder][STEP] = 0
        for shard in self._by_holder[holder]:
            whole = torch.empty(shard.shape, device=holder.device)
            self._init_state(group, whole, *indices)
            self.load((shard.name, key, value) for key, value in self._optimizer.state.pop(whole).items())

    def _update(self, group: dict[str, Any], holder: Tensor, *indices: int) -> None:
        states, shards = self._optimizer.state, self._by_holder[holder]
        assert holder.grad is not None
        shared = self._shared_gradients(shards, holder.grad)
        for shard in shards:
            if not shard.length:
                continue
            blocks, weights, gradient = shard.blocks, shard.padded(holder), shard.padded(holder.grad)
            for first in shard.shared_blocks:
                if first in blocks:
                    block = gradient[first - blocks.start :][:BLOCK]
                    block.copy_(shared[shard, first][: len(block)])
            weights.grad, states[weights] = gradient, {**shard.state, STEP: states[holder][STEP]}
            self._update_step(group, weights, *indices)
            del states[weights]
            shard.within(holder).copy_(weights[shard.start - blocks.start :][: shard.length])
        states[holder][STEP] += 1

    def _shared_gradients(self, shards: Sequence[Shard], gradient: Tensor) -> dict[tuple[Shard, int], Tensor]:
        """Returns the whole gradient of each block that lies on several ranks. The sum adds only zeros."""
        blocks = [(shard, first) for shard in shards for first in shard.shared_blocks]
        if not blocks:
            return {}
        rows = torch.zeros(len(blocks), BLOCK, device=gradient.device)
        for row, (shard, first) in zip(rows, blocks, strict=True):
            begin, end = max(first, shard.start), min(first + BLOCK, shard.start + shard.length)
            if begin < end:
                row[begin - first : end - first] = shard.within(gradient)[begin - shard.start : end - shard.start]
        rows = rows.to(self._device)
        dist.all_reduce(rows)
        return dict(zip(blocks, rows.to(gradient.device), strict=True))

    def load(self, entries: Iterable[StateEntry]) -> None:
        """Keeps this rank's part of the whole weights' moments, and ignores the other entries."""
        for name, key, whole in entries:
            shard = self._shards[name]
            if size := VALUES_AN_ENTRY.get(key):
                part = whole.flatten()[shard.blocks.start // size : _divide_up(shard.blocks.stop, size)]
                shard.state[key] = part.to(shard.holder.device, copy=True)
            elif key in TABLES:
                shard.state[key] = whole.to(shard.holder.device, copy=True)

    def gathered(self) -> Iterator[StateEntry]:
        """Yields each weight's whole moments as one process has them, gathering one tensor at a time."""
        for name, shard in self._shards.items():
            for key, part in sorted(shard.state.items()):
                yield name, key, part if key in TABLES else self._whole(shard, part, VALUES_AN_ENTRY[key])

    def _whole(self, shard: Shard, part: Tensor, size: int) -> Tensor:
        """Gathers a tensor with an entry for every `size` values. Each comes from the rank that has the first."""
        whole = torch.zeros(_divide_up(shard.shape.numel(), size), dtype=part.dtype, device=self._device)
        begin, end = (_divide_up(index, size) for index in (shard.start, shard.start + shard.length))
        if begin < end:
            whole[begin:end] = part[begin - shard.blocks.start // size :][: end - begin]
        dist.all_reduce(whole)
        return whole.view(shard.shape) if size == 1 else whole


def without_moments(entries: Iterable[StateEntry]) -> Iterator[StateEntry]:
    """Yields the entries of an optimizer's state that `ShardedMoments` leaves to the optimizer."""
    return ((name, key, value) for name, key, value in entries if key not in (*VALUES_AN_ENTRY, *TABLES))


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
