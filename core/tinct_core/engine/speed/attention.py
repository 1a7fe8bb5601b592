"""Computes bf16 attention on a CPU as plain matrix products, in chunks of queries whose scores fit the cache.

Without AMX, torch's own attention kernel runs at less than half the FLOP rate of its matrix products.
Queries, keys and values are [batch, heads, tokens, width].
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinct_core.engine.speed.precision import compute_dtype

ThreeTensors = tuple[Tensor, Tensor, Tensor]

STOCK = functional.scaled_dot_product_attention
SCORES_AT_ONCE = 4 * 2**20
FEWEST_KEYS = 512
"""With fewer keys than this, the Python loop costs more than it saves."""


@contextmanager
def attention_by(function: Callable[..., Tensor]) -> Iterator[None]:
    """Patches torch's `scaled_dot_product_attention` within the block, which all families' processors call."""
    functional.scaled_dot_product_attention = function
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = STOCK


def attend(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Tensor:
    """Stands in for `scaled_dot_product_attention`. All but long, unmasked bf16 attention is left to torch."""
    dtype = compute_dtype(query)
    is_plain = not others and all(not isinstance(option, Tensor) and not option for option in options.values())
    if not (is_plain and dtype == torch.bfloat16 and key.shape == value.shape and key.shape[-2] >= FEWEST_KEYS):
        return STOCK(query, key, value, *others, **options)
    output: Tensor = _forward(query.to(dtype), key.to(dtype), value.to(dtype))[0]
    return output


def _with_column(matrices: Tensor, column: Tensor | float) -> Tensor:
    """Appends `column` and a column of zeros: [batch, heads, tokens, width] -> [batch * heads, tokens, width + 2].

    The zeros keep the width even, since bf16 is multiplied in pairs.
    """
    padded = functional.pad(matrices, (0, 2)).contiguous()
    padded[..., -2] = column
    return padded.flatten(0, -3)


def _query_chunks(query: Tensor, key: Tensor) -> list[slice]:
    rows = max(1, SCORES_AT_ONCE // key.shape[-2])
    return [slice(first, first + rows) for first in range(0, query.shape[-2], rows)]


def _weights(rows: Tensor, keys: Tensor, scale: float, buffer: Tensor) -> Tensor:
    """Returns the softmax's numerators [rows, keys] for a chunk of queries, written into `buffer`."""
    return buffer[: len(rows)].addmm_(rows, keys, beta=0, alpha=scale).exp_()


@torch.library.custom_op("tinct::attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor) -> ThreeTensors:
    """Returns the output, and for each query its largest score and its softmax's denominator, [batch, heads, tokens].

    The extra column of the queries and keys subtracts the largest score within the product, before that is rounded to
    bf16. Subtracting it afterwards would give three times the error of torch's kernel. The values' extra column of ones
    sums the denominator.
    """
    queries, keys, values = _with_column(query, 0), _with_column(key, 1), _with_column(value, 1)
    mixed, chunks, scale = torch.empty_like(queries), _query_chunks(query, key), query.shape[-1] ** -0.5
    buffer = query.new_empty(len(queries[0, chunks[0]]), key.shape[-2])
    for head in range(len(queries)):
        keys_t = keys[head].T.contiguous()
        for chunk in chunks:
            rows = queries[head, chunk]
            rows[:, -2] = -torch.mm(rows, keys_t, out=buffer[: len(rows)]).amax(1)
            torch.mm(_weights(rows, keys_t, scale, buffer), values[head], out=mixed[head, chunk])
    output, largest, sums = _empty_outputs(query, key, value)
    largest.copy_(-queries[..., -2].view_as(largest))
    sums.copy_(mixed[..., -2].view_as(sums))
    return torch.div(mixed[..., :-2].view_as(output), sums[..., None], out=output), largest, sums


def _empty_outputs(query: Tensor, key: Tensor, value: Tensor) -> ThreeTensors:
    """Allocates the results. The output has the query's strides, so that joining the heads again copies nothing."""
    return torch.empty_like(query), query.new_empty(query.shape[:-1]), query.new_empty(query.shape[:-1])


@torch.library.custom_op("tinct::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, largest: Tensor, sums: Tensor
) -> ThreeTensors:
    """Returns the gradients of the query, the key and the value. It recomputes each chunk's softmax."""
    queries, keys, values = _with_column(query, -largest), _with_column(key, 1), _with_column(value, 1)
    gradient = gradient / sums[..., None]
    gradients = _with_column(gradient, -(gradient.float() * output).sum(-1))
    chunks, scale = _query_chunks(query, key), query.shape[-1] ** -0.5
    buffer, second_buffer = query.new_empty(2, len(queries[0, chunks[0]]), key.shape[-2])
    query_grads = torch.empty_like(queries)
    key_grads, value_grads = torch.zeros(2, *keys.mT.shape, dtype=torch.float32)
    for head in range(len(queries)):
        keys_t, values_t = keys[head].T.contiguous(), values[head].T.contiguous()
        for chunk in chunks:
            rows, incoming = queries[head, chunk], gradients[head, chunk]
            weights = _weights(rows, keys_t, scale, buffer)
            score_grads = torch.mm(incoming, values_t, out=second_buffer[: len(rows)]).mul_(weights)
            query_grads[head, chunk].addmm_(score_grads, keys[head], beta=0, alpha=scale)
            key_grads[head].add_(rows.T.contiguous() @ score_grads, alpha=scale)
            value_grads[head].add_(incoming.T.contiguous() @ weights)
    results = _empty_gradients(gradient, query, key, value)
    for result, padded in zip(results, (query_grads, key_grads.mT, value_grads.mT), strict=True):
        result.copy_(padded[..., :-2].view_as(result))
    return results


def _empty_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> ThreeTensors:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


# The passes are custom operators, so that torch.compile does not unroll their loops.
_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(
    lambda context, gradient, *_: _backward(gradient, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)
