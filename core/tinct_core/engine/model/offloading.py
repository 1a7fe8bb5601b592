"""Copies frozen weights that are kept in host RAM to the GPU, a block ahead of their use.

diffusers' group offloading hooks only the forward pass, and moves the adapters with their block. Here a layer asks for
just its frozen weight, in either direction of the pass, so a checkpointed block's two backward uses share one copy.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import cycle

import torch
from torch import Tensor

PINNED_BUFFERS, PINNED_BYTES = 4, 32 * 2**20
"""The number and the size of the pinned buffers through which all copies go. The weights themselves stay pageable."""


class Prefetcher:
    """Holds two of a model's blocks on the device: the one that computes, and the one that is expected next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers: dict[str, int] = {}
        self._weights: dict[int, list[Tensor]] = {}
        self._copies: dict[int, Future[list[Tensor]]] = {}
        self._previous = self._current = -1
        self._followers: dict[tuple[int, int], int] = {}
        """For two blocks that ran in a row, the one that came after them the last time."""

    def add(self, block: str, parts: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
        """Adds tensors that never change to a block, and returns the function that gives their copies on the device."""
        number = self._numbers.setdefault(block, len(self._numbers))
        weights = self._weights.setdefault(number, [])
        weights += [part.detach() for part in parts]
        return partial(self._fetch, number, slice(len(weights) - len(parts), len(weights)))

    def _fetch(self, block: int, parts: slice) -> tuple[Tensor, ...]:
        if block != self._current or block not in self._copies:
            self._enter(block)
        return tuple(self._copies[block].result()[parts])

    def _enter(self, block: int) -> None:
        """Drops the other blocks, and starts to copy this one and the next unless they are there."""
        self._followers[self._previous, self._current] = block
        self._previous, self._current = self._current, block
        onwards = block + (1 if block > self._previous else -1)
        wanted = (block, self._followers.get((self._previous, block), onwards))
        for unwanted in self._copies.keys() - wanted:
            self._copies.pop(unwanted).exception()  # This waits, so that the next copy can have its memory.
        for number in wanted:
            if number in self._weights and number not in self._copies:
                self._copies[number] = _copier_for(self._device).start(self._weights[number])


class Copier:
    """Copies tensors to a GPU through pinned buffers, with a thread and a CUDA stream of its own."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._thread = device, torch.cuda.Stream(device), ThreadPoolExecutor(1)
        buffers = torch.empty(PINNED_BUFFERS, PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
        self._buffers = cycle([(buffer, torch.cuda.Event(blocking=True)) for buffer in buffers])

    @torch.inference_mode(False)  # A copy that a preview has started may serve the next training step.
    def start(self, tensors: Sequence[Tensor]) -> Future[list[Tensor]]:
        """Returns the future copies. Their memory is the computing stream's, which can reuse it once they are freed."""
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device) for tensor in tensors]
        is_unused = torch.cuda.current_stream(self._device).record_event()
        return self._thread.submit(self._copy, tensors, copies, is_unused)

    def _copy(self, tensors: Sequence[Tensor], copies: list[Tensor], is_unused: torch.cuda.Event) -> list[Tensor]:
        torch.cuda.set_device(self._device)
        self._stream.wait_event(is_unused)
        with torch.cuda.stream(self._stream):
            for tensor, copy in zip(tensors, copies, strict=True):
                for source, target in zip(_chunks(tensor), _chunks(copy), strict=True):
                    buffer, is_sent = next(self._buffers)
                    is_sent.synchronize()
                    target.copy_(buffer[: len(source)].copy_(source), non_blocking=True)
                    is_sent.record(self._stream)
        self._stream.synchronize()
        return copies


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    return torch.split(tensor.contiguous().view(-1).view(torch.uint8), PINNED_BYTES)


_copier_for = cache(Copier)
