"""Tells a fast path which dtype to compute in."""

import torch
from torch import Tensor


def compute_dtype(input: Tensor) -> torch.dtype:
    """Returns the dtype in which a matrix product with this input is computed: autocast's, or else its own."""
    device_type = input.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else input.dtype
