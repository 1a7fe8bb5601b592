"""Runs a function through its Triton kernel on the GPUs where that works, and as it is written everywhere else.

torch.compile would fuse only in jobs that compile, and its int8 product is no faster than bf16's.
"""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tinct_core.engine.runtime.out_of_memory import is_out_of_memory
from tinct_core.engine.runtime.outcome import first_line

log = logging.getLogger(__name__)


class Fusable:
    """A function of tensors that has a namesake in `triton_kernels.py`, which must give the very same results."""

    def __init__(self, plain: Callable[..., Tensor], trials: Callable[[Tensor], Iterable[tuple[Any, ...]]]) -> None:
        """`trials` makes the arguments on which the two are compared, out of a square matrix."""
        self.plain, self._trials = plain, trials
        self.on = cache(self._choose)

    def __call__(self, first: Tensor, *others: Any) -> Tensor:
        return self.on(first.device)(first, *others)

    def _choose(self, device: torch.device) -> Callable[..., Tensor]:
        if device.type != "cuda":
            return self.plain
        try:
            from tinct_core.engine.model import triton_kernels

            fused: Callable[..., Tensor] = getattr(triton_kernels, self.plain.__name__.lstrip("_"))
            for arguments in self._trials(torch.arange(256 * 256, device=device).view(256, 256).sin()):
                torch.testing.assert_close(fused(*arguments), self.plain(*arguments), rtol=0, atol=0)
        except Exception as error:  # Triton needs a C compiler, and has no int8 products for GPUs before Ampere.
            if is_out_of_memory(error):
                raise
            log.warning("8-bit layers run without a fused kernel, and so more slowly (%s).", first_line(error))
            return self.plain
        return fused
