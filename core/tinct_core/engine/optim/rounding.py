"""Rounds to bf16 stochastically, so that an update far below bf16's resolution still counts on average.

The random bits are a window of one fixed table, chosen by the seed, the step and the parameter's name. They are
therefore the same on every device and rank, and there is no generator whose state a checkpoint would have to hold.
"""

import hashlib
import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tinct_core.engine.runtime.rng import generator

DROPPED = 2**16
"""How many fp32 numbers lie between two neighbouring bf16 numbers."""
WINDOW = 2**20
"""The length of a window. It repeats over a longer tensor."""
ALIGNMENT = 4
"""A window starts at a multiple of this, since a GPU reads 16 bytes at a time."""


@cache
def _table(device: torch.device) -> Tensor:
    """Returns the table twice over. Each place in a window meets all values equally often, so none is biased."""
    columns = np.tile(np.arange(WINDOW // ALIGNMENT, dtype=np.int32)[:, None] % DROPPED, ALIGNMENT)
    return torch.from_numpy(generator("rounding").permuted(columns, axis=0)).flatten().repeat(2).to(device)


def random_window(seed: int, step: int, name: str, device: torch.device) -> Tensor:
    """Returns the random bits for one parameter in one step: `[WINDOW]` int32, each below `DROPPED`."""
    digest = hashlib.sha256(repr((seed, "rounding", step, name)).encode()).digest()
    start = int.from_bytes(digest) * ALIGNMENT % WINDOW
    return _table(device)[start : start + WINDOW]


def repeated(window: Tensor, length: int) -> Tensor:
    """Returns the random bits for a tensor of so many values."""
    return window.expand((length + WINDOW - 1) // WINDOW, WINDOW).flatten()[:length]


def round_stochastically_(values: Tensor, bits: Tensor) -> Tensor:
    """Moves each finite fp32 value to one of its two bf16 neighbours, the nearer the likelier. It works in place.

    NaN becomes infinity. A GPU's NaN is the largest int32, which the sum would wrap around to a harmless-looking zero.
    """
    values.nan_to_num_(nan=math.inf, posinf=math.inf, neginf=-math.inf)
    values.view(torch.int32).add_(bits.view_as(values)).bitwise_and_(-DROPPED)
    return values
