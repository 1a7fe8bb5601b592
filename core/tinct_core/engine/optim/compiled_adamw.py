"""Updates a bf16 weight by AdamW in one compiled kernel, which moves a sixth of the bytes that fp32 copies do."""

import logging
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tinct_core.engine.optim.rounding import repeated, round_stochastically_

log = logging.getLogger(__name__)

BACKEND = "inductor"


def _adamw(tensors: list[Tensor], count: Tensor, settings: Tensor, factor: Tensor, window: Tensor) -> None:
    """Does what torch's AdamW does, on flat tensors: a weight, its two moments and its gradient."""
    weight, mean, square, gradient = (tensor.float() for tensor in tensors)
    lr, beta1, beta2, rest1, rest2, eps, weight_decay = settings.unbind()
    gradient = gradient * factor
    mean = mean + rest1 * (gradient - mean)
    square = square + rest2 * (gradient * gradient - square)
    correction1, correction2 = (1 - beta ** count.add(1) for beta in (beta1, beta2))
    weight = weight - lr * (weight_decay * weight + mean / correction1 / ((square / correction2).sqrt() + eps))
    bits = repeated(window, weight.numel())
    for tensor, values in zip(tensors[:3], (weight, mean, square), strict=True):
        tensor.copy_(round_stochastically_(values, bits))


@lru_cache(maxsize=8)
def _on_device(values: float | tuple[float, ...], device: torch.device) -> Tensor:
    """Returns the numbers as a tensor. The compiler would take plain numbers for constants."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)


class CompiledAdamW:
    """Stands in for the `step` of torch's AdamW, on its state. It does not call the optimizer's step hooks."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._has_failed = optimizer, False
        self._kernel = torch.compile(_adamw, backend=BACKEND, dynamic=True, fullgraph=True)

    @torch.no_grad()
    def update(self, parameter: Tensor, group: dict[str, Any], factor: Tensor | float | None, window: Tensor) -> bool:
        """Updates the parameter. Returns false instead if torch has yet to make its state, or if compiling failed."""
        if self._has_failed or not (state := self._optimizer.state.get(parameter)):
            return False
        assert parameter.grad is not None
        beta1, beta2 = group["betas"]
        numbers = (group["lr"], beta1, beta2, 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"])
        if not isinstance(factor, Tensor):
            factor = _on_device(factor or 1.0, parameter.device)
        # `.data` hides that they are views, or there would be a version for each number of axes that they had.
        tensors = [each.view(-1).data for each in (parameter, state["exp_avg"], state["exp_avg_sq"], parameter.grad)]
        try:
            self._kernel(tensors, state["step"], _on_device(numbers, parameter.device), factor, window.data)
        except torch._dynamo.exc.TorchDynamoException:
            log.info("The optimizer's kernel did not compile, so it runs without one.", exc_info=True)
            self._has_failed = True
            return False
        state["step"] += 1
        return True
