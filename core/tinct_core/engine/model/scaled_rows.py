"""Quantizes a weight to int8 or fp8 with a scale for each row, dequantizes it, and multiplies by it.

A weight's value is always its stored value times its scale in fp32, rounded once to the dtype that is asked for.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tinct_core.engine.model.fusing import Fusable

WEIGHTS_IN_CACHE = 2**18
"""How many weights a CPU dequantizes at once, so that the steps in between stay in its cache."""
WEIGHTS_IN_A_TILE = 2**22
"""How many weights a CPU multiplies by at once. A whole layer would have to be faulted in at each use."""
FEWEST_COLUMNS_IN_A_TILE = 1024


def pack_rows(dtype: torch.dtype, largest: float, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes with scales [outputs, 1] that take each row's largest magnitude to `largest`."""
    scales = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / largest
    scaled = weight / scales
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def _dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `values * scales`, for a matrix in int8 or e4m3 and scales [rows, 1]. It makes no whole fp32 copy."""
    if values.device.type != "cpu":  # A GPU's kernels compute in fp32 and cast as they write.
        return values.to(dtype).mul_(scales)  # Each of the dtypes holds the values exactly.
    weight, step = values.new_empty(values.shape, dtype=dtype), max(1, WEIGHTS_IN_CACHE // values.shape[1])
    for rows, factors, results in zip(values.split(step), scales.split(step), weight.split(step), strict=True):
        results.copy_(_in_fp32(rows).mul_(factors))
    return weight


def _in_fp32(values: Tensor) -> Tensor:
    """Widens int8 or e4m3 on a CPU. torch casts fp8 one value at a time, so its bits are moved into an fp16's."""
    if not values.is_floating_point() or values.view(torch.uint8).bitwise_or(0x80).amax() == 0xFF:  # That is a NaN.
        return values.float()
    bits = values.view(torch.int8).to(torch.int16).mul_(128)
    bits.bitwise_and_(~0x4000)  # Widening copied the sign into the exponent's top bit.
    return bits.view(torch.float16).float().mul_(256)  # The exponents' biases differ by 8.


def _trials(matrix: Tensor) -> Iterator[tuple[Any, ...]]:
    yield *pack_rows(torch.int8, 127, matrix), torch.float16
    yield *pack_rows(torch.float8_e4m3fn, 448, matrix), torch.float16


dequantize = Fusable(_dequantize, _trials)


def tiled_product(rows: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    """Returns `rows @ weight.T + bias`, or with `backward` `rows @ weight`, and dequantizes a tile at a time.

    Each tile gives whole columns of the result, so no partial sum is rounded.
    """
    output = rows.new_empty(len(rows), values.shape[backward])
    step = max(FEWEST_COLUMNS_IN_A_TILE, WEIGHTS_IN_A_TILE // rows.shape[1] // 64 * 64)
    for start in range(0, output.shape[1], step):
        span = slice(start, start + step)
        tile = (values[:, span], scales) if backward else (values[span], scales[span])
        weight = dequantize(*tile, rows.dtype)
        output[:, span] = rows @ weight if backward else linear(rows, weight, None if bias is None else bias[span])
    return output
