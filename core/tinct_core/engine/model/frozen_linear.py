"""A linear layer with a frozen weight, which autograd and the compiler see only as two products.

Either would otherwise keep each dequantized or fetched weight for the backward pass. The compiler is not even told how
a layer stores its weight or where, so like blocks share a compilation when they differ in that.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

_layers: WeakValueDictionary[int, "FrozenLinear"] = WeakValueDictionary()
_numbers = itertools.count()


class FrozenLinear(nn.Linear):
    """Stands in for `layer`, with its sizes and bias. A subclass holds the weight and gives the `product`."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._dtype = dtype
        _layers[number := next(_numbers)] = self
        self._number = torch.tensor(number, device="cpu")  # An int would be compiled in, for one block alone.

    def product(self, rows: Tensor, bias: Tensor | None, *, backward: bool) -> Tensor:
        """Returns `rows @ weight.T + bias`, or with `backward` `rows @ weight`, as a new contiguous matrix."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features).to(self._dtype)
        bias = None if self.bias is None else self.bias.to(self._dtype)
        output: Tensor
        if torch.compiler.is_compiling():
            output = _product(rows, self._number, bias, self.out_features, False)
        else:  # An operator costs the host several times as much to call.
            output = _Product.apply(rows, self, bias)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)


class _Product(torch.autograd.Function):
    """The layer's two products, in eager code."""

    @staticmethod
    def forward(context: Any, rows: Tensor, layer: FrozenLinear, bias: Tensor | None) -> Tensor:
        context.layer = layer
        return layer.product(rows, bias, backward=False)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.layer.product(gradients[0], None, backward=True), None, None


@torch.library.custom_op("tinct::frozen_product", mutates_args=())
def _product(rows: Tensor, number: Tensor, bias: Tensor | None, width: int, backward: bool) -> Tensor:
    """Either product of the layer with this number, in compiled code. The result has `width` columns."""
    return _layers[int(number)].product(rows, bias, backward=backward)


def _note_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.width = inputs[0].shape[1]
    ctx.save_for_backward(inputs[1])


def _input_gradient(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _product(gradient, context.saved_tensors[0], None, context.width, True), None, None, None, None


_product.register_fake(lambda rows, number, bias, width, backward: rows.new_empty(rows.shape[0], width))
_product.register_autograd(_input_gradient, setup_context=_note_layer)
