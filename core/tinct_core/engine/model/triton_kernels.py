"""Triton kernels for 8-bit layers. Each public function rounds at every step as its plain namesake does.

torch's `_int_mm` writes int32 sums that must be read again to be scaled, and its casts take a pass each. Nothing is
autotuned: whole numbers sum alike in any order, so the tiles decide only the speed.
"""

# Triton reads a kernel's annotations as its own, and ships no types.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from tinct_core.engine.model.int8_arithmetic import SMALLEST_SCALE

TILE = {"tile_m": 128, "tile_n": 128, "tile_k": 128, "num_warps": 8, "num_stages": 3}
"""Its stages fit the 99 KB of shared memory that GeForce cards have."""
CHANNELS_AT_ONCE = 1024
TRANSPOSED_AT_ONCE = 128


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    weight, (count, width) = values.new_empty(values.shape, dtype=dtype), values.shape
    operands = (values.contiguous().view(torch.int8), scales.contiguous(), weight)
    _dequantize[count, triton.cdiv(width, CHANNELS_AT_ONCE)](
        *operands, width, values.is_floating_point(), CHANNELS_AT_ONCE
    )
    return weight


def int8_product(rows: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    # Tensor cores want the summed axis contiguous. Without that, the product takes six times as long.
    rows, weight = rows.contiguous(), _transposed(values.contiguous()) if backward else values.contiguous()
    count, (width, depth) = len(rows), weight.shape
    tokens, token_scales = torch.empty_like(rows, dtype=torch.int8), scales.new_empty(count)
    operands = (rows, scales if backward else None, tokens, token_scales)
    _quantize[(count,)](*operands, depth, SMALLEST_SCALE, CHANNELS_AT_ONCE, enable_fp_fusion=False)
    output = rows.new_empty(count, width)
    tiles = triton.cdiv(count, TILE["tile_m"]) * triton.cdiv(width, TILE["tile_n"])
    factors = (tokens, token_scales, weight, None if backward else scales, bias)
    _multiply[(tiles,)](*factors, output, count, width, depth, enable_fp_fusion=False, **TILE)
    return output


def _transposed(matrix: Tensor) -> Tensor:
    transposed = matrix.new_empty(matrix.shape[::-1])
    tiles = tuple(triton.cdiv(size, TRANSPOSED_AT_ONCE) for size in matrix.shape)
    _transpose[tiles](matrix, transposed, *matrix.shape, TRANSPOSED_AT_ONCE, num_warps=8)
    return transposed


@triton.jit
def _dequantize(values, scales, weight, width, is_fp8: tl.constexpr, step: tl.constexpr):
    """Dequantizes a part of one row. fp8 is read by its bits, since Triton has no such type before Ada."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * step + tl.arange(0, step)
    stored = tl.load(values + row * width + columns, columns < width, 0).to(tl.int32)
    if is_fp8:
        exact = ((stored << 7) & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        exact = tl.where((stored & 0x7F) == 0x7F, float("nan"), exact)
    else:
        exact = stored.to(tl.float32)
    tl.store(weight + row * width + columns, exact * tl.load(scales + row), columns < width)


@triton.jit
def _transpose(matrix, transposed, height, width, side: tl.constexpr):
    rows = (tl.program_id(0) * side + tl.arange(0, side))[:, None]
    columns = (tl.program_id(1) * side + tl.arange(0, side))[None, :]
    is_inside = (rows < height) & (columns < width)
    tl.store(transposed + columns * height + rows, tl.load(matrix + rows * width + columns, is_inside), is_inside)


@triton.jit
def _channels(row, factors, channels, depth):
    """Loads some of a token's channels in fp32, times their factors if there are any."""
    exact = tl.load(row + channels, channels < depth, 0.0).to(tl.float32)
    if factors is not None:
        exact *= tl.load(factors + channels, channels < depth, 0.0)
    return exact


@triton.jit
def _quantize(rows, factors, tokens, scales, depth, smallest: tl.constexpr, step: tl.constexpr):
    """Quantizes one token. It is read twice, the second time from the cache."""
    token = tl.program_id(0).to(tl.int64)
    largest, nan_or_zero = tl.zeros([step], tl.float32), tl.zeros([step], tl.float32)
    for start in range(0, depth, step):
        exact = _channels(rows + token * depth, factors, start + tl.arange(0, step), depth)
        largest = tl.maximum(largest, tl.abs(exact))
        nan_or_zero += exact * 0.0  # `maximum` passes over a NaN.
    scale = tl.maximum(tl.max(largest) * (1 / 127), smallest) + tl.sum(nan_or_zero)
    tl.store(scales + token, scale)
    reciprocal = tl.div_rn(1.0, scale)
    for start in range(0, depth, step):
        channels = start + tl.arange(0, step)
        scaled = _channels(rows + token * depth, factors, channels, depth) * reciprocal
        rounded = (scaled + 12582912.0) - 12582912.0  # At 1.5 * 2**23, fp32 has only whole numbers.
        tl.store(tokens + token * depth + channels, rounded.to(tl.int8), channels < depth)


@triton.jit(do_not_specialize=["count"])
def _multiply(
    tokens,
    token_scales,
    weight,
    column_scales,
    bias,
    output,
    count,
    width,
    depth,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
):
    """Computes one tile of the output. Tiles run in groups that share their operands in the cache."""
    down, across = tl.cdiv(count, tile_m), tl.cdiv(width, tile_n)
    top, left = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    m, n, k = top * tile_m + tl.arange(0, tile_m), left * tile_n + tl.arange(0, tile_n), tl.arange(0, tile_k)
    is_row, is_column, rows = m[:, None] < count, n[None, :] < width, m[:, None].to(tl.int64)
    lefts = tokens + rows * depth + k[None, :]
    rights = weight + n[None, :] * depth + k[:, None]
    sums = tl.zeros((tile_m, tile_n), tl.int32)
    for start in range(0, depth, tile_k):
        left_tile = tl.load(lefts, is_row & (k[None, :] < depth - start), 0)
        right_tile = tl.load(rights, is_column & (k[:, None] < depth - start), 0)
        sums = tl.dot(left_tile, right_tile, sums, out_dtype=tl.int32)
        lefts += tile_k
        rights += tile_k
    result = sums.to(tl.float32) * tl.load(token_scales + m, m < count)[:, None]
    if column_scales is not None:
        result *= tl.load(column_scales + n, n < width)[None, :]
    if bias is not None:
        result += tl.load(bias + n, n < width).to(tl.float32)[None, :]
    tl.store(output + rows * width + n[None, :], result, is_row & is_column)
