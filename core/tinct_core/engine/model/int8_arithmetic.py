"""Multiplies by an int8 weight in int8, for `model.quantize = "w8a8"`.

Each token has a scale of its own, so an example does not depend on the others in its micro-batch. The sums are whole
numbers, so every device gets the same ones.

torchao's int8 training keeps the weight in bf16 and quantizes it at each use, so it saves no memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tinct_core.engine.model.fusing import Fusable
from tinct_core.planner.devices import cpu_flags

SMALLEST_SCALE = 1e-32
"""The scale of a token that is all zeros. Its reciprocal is still finite."""
VALUES_AT_ONCE = {"cpu": 2**22, "cuda": 2**26}
"""The size of a chunk of tokens. On a CPU, a larger one would leave the heap and be faulted in page by page."""
FEWEST_ROWS_ON_CUDA = 32


class Tokens(NamedTuple):
    """Rows in int8, with their fp32 scales [rows, 1]."""

    values: Tensor
    scales: Tensor


def quantize_tokens(rows: Tensor, factors: Tensor | None = None) -> Tokens:
    """Quantizes `rows * factors`. A row that is not finite gets such a scale, so that fp16's overflows still show."""
    exact = rows.to(torch.float32, copy=True)
    if factors is not None:
        exact.mul_(factors.view(-1))
    largest = torch.maximum(exact.amax(1, keepdim=True), -exact.amin(1, keepdim=True))
    scales = (largest * (1 / 127)).clamp_(min=SMALLEST_SCALE)
    return Tokens(exact.mul_(scales.reciprocal()).round_().to(torch.int8), scales)


def _int8_product(rows: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    """Returns `rows @ weight.T + bias`, or with `backward` `rows @ weight`, where `weight` is `values * scales`.

    The backward product sums over the weight's rows, so their scales go into the gradient before it is quantized.
    """
    weight = values if backward else values.T
    output = rows.new_empty(len(rows), weight.shape[1])
    step = max(1, VALUES_AT_ONCE[rows.device.type] // max(weight.shape))
    for chunk, results in zip(rows.split(step), output.split(step), strict=True):
        tokens = quantize_tokens(chunk, scales if backward else None)
        sums = _sums(tokens.values, weight).mul_(tokens.scales)
        if not backward:
            sums.mul_(scales.view(-1))
        results.copy_(sums if bias is None else sums.add_(bias.float()))
    return output


def _sums(left: Tensor, right: Tensor) -> Tensor:
    """Returns the product of two int8 matrices in fp32. Where `_int_mm` is slow or refuses, fp32 gives the same."""
    # On a CPU, `_int_mm` misreads a single row or column unless it has the usual strides. `contiguous` would keep any.
    count, left = len(left), left.flatten().view(left.shape)
    if left.device.type == "cpu" and "avx512_vnni" in cpu_flags() and 1 not in right.shape:
        return torch._int_mm(left, right).float()
    if left.device.type == "cuda" and not any(size % 8 for size in right.shape):
        # cuBLASLt needs enough rows, and has int8 kernels only for operands whose summed axis is contiguous.
        return torch._int_mm(pad(left, (0, 0, 0, -count % FEWEST_ROWS_ON_CUDA)), right.T.contiguous().T)[:count].float()
    with torch.autocast(left.device.type, enabled=False):
        return left.float() @ right.float()


def _trials(matrix: Tensor) -> Iterator[tuple[Any, ...]]:
    values, scales = quantize_tokens(matrix.T.contiguous())
    yield matrix, values, scales, matrix[0], False
    yield matrix, values, scales, None, True


int8_product = Fusable(_int8_product, _trials)
