"""Quantizes a weight to int8 or fp8 with a scale for each row, dequantizes it, and multiplies by it.

A weight's value is always its stored value times its scale in fp32, rounded once to the dtype that is asked for.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from tinct_core.engine.model.packed import Parts

WEIGHTS_IN_CACHE = 2**17
"""How many weights a CPU dequantizes at once, so that the steps in between stay in its cache."""
WEIGHTS_IN_A_TILE = 2**21
"""How many weights a CPU multiplies by at once. A whole layer would have to be faulted in at each use."""
FEWEST_COLUMNS_IN_A_TILE = 512


def pack_rows(dtype: torch.dtype, largest: float, weight: Tensor) -> Parts:
    """Quantizes with scales [outputs, 1] that take each row's largest magnitude to `largest`."""
    scales = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / largest
    scaled = weight / scales
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def unpack_rows(packed: Parts, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Dequantizes the weight, with no fp32 copy of the whole."""
    values, scales = packed
    if values.device.type != "cpu":  # A GPU's kernels compute in fp32 and cast as they write.
        if values.is_floating_point():  # fp8 takes no part in arithmetic, and every wider float holds it exactly.
            return values.to(dtype).mul_(scales)
        return torch.mul(values, scales, out=torch.empty_like(values, dtype=dtype))
    weight, step = values.new_empty(shape, dtype=dtype), max(1, WEIGHTS_IN_CACHE // shape[1])
    if values.is_floating_point():
        scales = scales * 256  # This undoes `_fp8_as_fp16`'s factor.
    for rows, factors, results in zip(values.split(step), scales.split(step), weight.split(step), strict=True):
        results.copy_((_fp8_as_fp16(rows) if rows.is_floating_point() else rows).float().mul_(factors))
    return weight


def _fp8_as_fp16(values: Tensor) -> Tensor:
    """Returns e4m3 values over 256, by moving their bits. On a CPU, torch's own cast takes one value at a time."""
    bits = values.view(torch.int8).to(torch.int16).mul_(128)
    return bits.bitwise_and_(~0x4000).view(torch.float16)  # Widening copied the sign into the exponent's top bit.


def tiled_product(rows: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, *, backward: bool) -> Tensor:
    """Returns `rows @ weight.T + bias`, or with `backward` `rows @ weight`, and dequantizes a tile at a time.

    Each tile gives whole columns of the result, so no partial sum is rounded.
    """
    output = rows.new_empty(len(rows), values.shape[backward])
    step = max(FEWEST_COLUMNS_IN_A_TILE, WEIGHTS_IN_A_TILE // rows.shape[1] // 64 * 64)
    for start in range(0, output.shape[1], step):
        span = slice(start, start + step)
        tile = (values[:, span], scales) if backward else (values[span], scales[span])
        weight = unpack_rows(tile, tile[0].shape, rows.dtype)
        output[:, span] = rows @ weight if backward else linear(rows, weight, None if bias is None else bias[span])
    return output
