"""Trains on one device with the optimizer's step fused into the backward pass, so that gradients take no memory.

Each weight is updated as soon as its gradient is whole, and the gradient is freed. Clipping needs the norm of the
whole gradient before that, and so does fp16, to know of an overflow. Such a step runs twice: once for the norm alone.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tinct_core.config.job import Job
from tinct_core.config.optimizers import needs_norm_first
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.optim.optimizers import set_learning_rates
from tinct_core.engine.parallel.single import SingleDevice, unused_error
from tinct_core.system.errors import Failure

ORDER_STEPS = 2**32
"""Each graph's nodes are numbered evenly over this range, which is longer than any graph."""


class FusedBackward(SingleDevice):
    """The "single" strategy with `fused_backward`. It gives the same update.

    The backward pass that updates runs in `step`, so `backward` changes no weight and can still be repeated.
    """

    def __init__(self, training_module: TrainingModule, job: Job, checkpoint: Checkpoint | None) -> None:
        super().__init__(training_module, job, checkpoint)
        self._runs_twice = needs_norm_first(job.train, training_module.device.precision)
        self._batches: list[Batch] = []
        self._losses: list[Tensor] = []
        """The scaled losses of the step's micro-batches, whose graphs await their backward pass."""
        self._measured_norm: Tensor | None = None
        self._has_last = False

    def backward(self, batch: Batch, scale: float, *, last: bool) -> Tensor:
        # After an error, here or before `step`, the step starts again with nothing left over.
        if self._has_last:
            self._batches, self._losses = [], []
        self._has_last = last
        batches, scaled, self._batches, self._losses = [*self._batches, batch], self._losses, [], []
        losses: Tensor = self._module(batch)
        scaled.append(losses.sum() * scale)
        if len(batches) == 1 and not last and not batch.weights.any():  # It adds nothing, and only tries the memory.
            self._backward_together(scaled, self._discard)
        elif last and self._runs_twice:
            self._measured_norm, self._batches = self._backward_together(scaled, self._discard), batches
        else:
            self._batches, self._losses = batches, scaled
        return losses.detach()

    def step(self, learning_rates: Mapping[str, float], scale: float) -> Tensor:
        batches, scaled, self._batches, self._losses = self._batches, self._losses, [], []
        factor = None
        if self._measured_norm is not None:
            norm = self._measured_norm / scale
            if self._has_overflowed(norm):
                return norm
            factor = self._gradient_factor(norm, scale)
            scaled = [self._module(batch).sum() * scale for batch in batches]
        set_learning_rates(self.optimizer, learning_rates)
        self._step += 1
        with self.updates.updating(self._step, factor) as update:
            norm = self._backward_together(scaled, update) / scale
        # A GPU's two passes differ in their last digits. The caller would repeat the step, on spoiled weights.
        if self._has_overflowed(norm):
            raise Failure(
                f"The gradient overflowed in fp16 while step {self._step} was updating the weights. "
                "Nothing from that step was saved. Resume the run, which goes on from its last checkpoint."
            )
        return norm

    def _discard(self, name: str) -> None:
        self._parameters[name].grad = None

    def _backward_together(self, losses: Sequence[Tensor], consume: Callable[[str], None]) -> Tensor:
        """Runs one backward pass for all the losses, and hands over each whole gradient by name. Returns their norm."""
        norms: dict[str, Tensor] = {}

        def on_gradient(name: str, parameter: Tensor) -> None:
            (norms[name],) = self._norms([parameter.grad])  # type: ignore[list-item]
            consume(name)

        if len(losses) > 1:
            _interleave(losses)
        with ExitStack() as hooks:
            for name, parameter in self._parameters.items():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(on_gradient, name)))
            torch.autograd.backward(losses)
        assert len(norms) == len(self._parameters), unused_error(min(self._parameters.keys() - norms.keys()))
        return self._total([norms[name] for name in self._parameters])


def _interleave(losses: Sequence[Tensor]) -> None:
    """Makes autograd go through the losses' graphs side by side, so that each gradient is whole soon after it begins.

    It runs the node that was made last first, and so would finish one graph, with a partial gradient for every weight,
    before it began the next. Each node is renumbered by how far along its own forward pass it was made.
    """
    for index, loss in enumerate(reversed(losses)):  # Gradients are summed in the order of the micro-batches.
        nodes: set[Any] = set()
        pending: list[Any] = [loss.grad_fn]
        while pending:
            if (node := pending.pop()) and node not in nodes and not hasattr(node, "variable"):  # Weights come first.
                nodes.add(node)
                pending += (earlier for earlier, _ in node.next_functions)
        for position, node in enumerate(sorted(nodes, key=lambda node: node._sequence_nr())):
            node._set_sequence_nr(position * ORDER_STEPS // len(nodes) * len(losses) + index)
