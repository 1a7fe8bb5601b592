"""Training on one device, with no wrapper."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tinct_core.engine.batches import Batch
from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.optimizers import build_optimizer
from tinct_core.engine.trainee import Trainee
from tinct_core.job import Train


class SingleDevice:
    name = "single"
    world_size = 1

    def __init__(self, trainee: Trainee, options: Train, checkpoint: Checkpoint | None) -> None:
        self._trainee = trainee.to(trainee.device.place)
        self._parameters = trainee.trainable()
        self._optimizer = build_optimizer(options, self._parameters)
        if checkpoint:
            groups = self._optimizer.state_dict()["param_groups"]
            indices = {name: index for index, name in enumerate(self._parameters)}
            state: dict[int, dict[str, Tensor]] = {}
            for name, key, value in checkpoint.optimizer_state():
                state.setdefault(indices[name], {})[key] = value
            self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def backward(self, batch: Batch, scale: float) -> Tensor:
        """Adds the batch's gradients, times `scale`, and returns each example's loss."""
        losses: Tensor = self._trainee(batch)
        (losses.sum() * scale).backward()
        return losses.detach()

    def gradient_norms(self) -> dict[str, float]:
        return {
            group["part"]: torch.nn.utils.get_total_norm([each.grad for each in group["params"]]).item()
            for group in self._optimizer.param_groups
        }

    def step(self, rates: Mapping[str, float], gradient_factor: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rates[group["part"]]
            torch._foreach_mul_([each.grad for each in group["params"]], gradient_factor)
        self._optimizer.step()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self._parameters.items()}

    def optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        return {name: self._optimizer.state.get(parameter, {}) for name, parameter in self._parameters.items()}
