"""Steps an optimizer a few parameters at a time, for bf16 weights and for updates within the backward pass.

The libraries' optimizers compute in their parameter's dtype and round to nearest. So they are given fp32 copies of a
few bf16 weights with their state, and the results are rounded back stochastically.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tinct_core.config.optimizers import PIECE_WEIGHTS
from tinct_core.engine.optim.compiled_adamw import CompiledAdamW
from tinct_core.engine.optim.rounding import random_window, repeated, round_stochastically_


def follows_weight(value: Any, parameter: Tensor) -> bool:
    """Tells whether a value of optimizer state has a float for each weight, and so is held as the weights are."""
    return isinstance(value, Tensor) and value.shape == parameter.shape and value.is_floating_point()


class PiecewiseUpdates:
    """Updates each parameter as the optimizer's own `step` would, however they are divided into pieces.

    The optimizer's step hooks are called for each piece, and see only its parameters.
    """

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor], in_bf16: Collection[str], seed: int):
        """`in_bf16` names the parameters whose values are bf16 numbers. fp32 tensors may hold those values."""
        self._optimizer, self._parameters, self._in_bf16, self._seed = optimizer, parameters, in_bf16, seed
        self._groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
        self.compiled: CompiledAdamW | None = None
        """A faster way to update the bf16 parameters."""

    @contextmanager
    def updating(self, step: int, factor: Tensor | float | None) -> Iterator[Callable[[str], None]]:
        """Yields a function to call with each parameter's name once its gradient is whole. It frees the gradients.

        They are multiplied by `factor` first. All named parameters have been updated when the block ends.
        """
        piece: list[str] = []
        size = 0

        def update(name: str) -> None:
            nonlocal size
            parameter = self._parameters[name]
            if self.compiled and name in self._in_bf16:
                window = random_window(self._seed, step, name, parameter.device)
                if self.compiled.update(parameter, self._groups[parameter], factor, window):
                    parameter.grad = None
                    return
            if size + parameter.numel() > PIECE_WEIGHTS:
                self._update(piece, step, factor)
                piece.clear()
                size = 0
            piece.append(name)
            size += parameter.numel()

        yield update
        self._update(piece, step, factor)

    @torch.no_grad()
    def _update(self, names: Collection[str], step: int, factor: Tensor | float | None) -> None:
        if not names:
            return
        optimizer, pieces = self._optimizer, {name: self._in_fp32(self._parameters[name]) for name in names}
        if factor is not None:
            torch._foreach_mul_([copy.grad for copy in pieces.values()], factor)  # type: ignore[misc, arg-type]
        whole = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = [copy for name, copy in pieces.items() if self._groups[self._parameters[name]] is group]
        optimizer.step()
        for group, parameters in zip(optimizer.param_groups, whole, strict=True):
            group["params"] = parameters
        for name, copy in pieces.items():
            copy.grad, state = None, optimizer.state.pop(copy, {})
            if name in self._in_bf16:
                self._round_back(name, step, copy, state)
            optimizer.state[self._parameters[name]] = state

    def _in_fp32(self, parameter: Tensor) -> Tensor:
        """Returns the parameter if it is fp32, and else a copy that takes over its gradient and its state."""
        if parameter.dtype == torch.float32:
            return parameter
        assert parameter.grad is not None
        copy = parameter.detach().float()
        copy.grad, parameter.grad = parameter.grad.float(), None
        state = self._optimizer.state.pop(parameter, {})
        self._optimizer.state[copy] = {
            key: value.float() if follows_weight(value, parameter) else value for key, value in state.items()
        }
        return copy

    def _round_back(self, name: str, step: int, copy: Tensor, state: dict[str, Any]) -> None:
        """Rounds the updated copy into its parameter, and the state likewise, or a slow average would never move."""
        parameter = self._parameters[name]
        bits = repeated(random_window(self._seed, step, name, parameter.device), parameter.numel())
        parameter.copy_(round_stochastically_(copy, bits))
        for key, value in state.items():
            if follows_weight(value, parameter):
                state[key] = round_stochastically_(value, bits).to(parameter.dtype)
