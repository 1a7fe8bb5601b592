"""Trains on one device with no wrapper. The DDP and FSDP strategies derive from this one."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from tinct_core.config.job import Job
from tinct_core.config.optimizers import computes_on_bf16
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.optim.optimizers import build_optimizer, local_shard, restored_step, set_learning_rates
from tinct_core.engine.optim.piecewise import PiecewiseUpdates, follows_weight
from tinct_core.engine.parallel.strategy import Layout


def unused_error(name: str) -> str:
    return f"{name} does not reach the loss; list it in its family's unused_layers"


class SingleDevice:
    """The "single" strategy. `Strategy` documents the public methods, and subclasses override the private ones."""

    recovers_from_errors = True

    def __init__(self, training_module: TrainingModule, job: Job, checkpoint: Checkpoint | None) -> None:
        self.training_module, self._max_grad_norm = training_module, job.train.max_grad_norm
        self._in_bf16 = training_module.trainable_matrices() if job.train.weights == "bf16" else set()
        self._step = checkpoint.step if checkpoint else 0
        self._module = self._wrap()
        self._parameters = training_module.trainable()  # FSDP replaces the parameters, so wrap first.
        self.optimizer = build_optimizer(job.train, self._parameters)
        self.updates = PiecewiseUpdates(self.optimizer, self._parameters, self._in_bf16, job.seed)
        for name, key, value in self._stored_state(checkpoint) if checkpoint else ():
            parameter = self._parameters[name]
            value = value.to(parameter.dtype) if follows_weight(value, parameter) else value
            self.optimizer.state[parameter][key] = (
                restored_step(self.optimizer, value, parameter) if key == "step" else self._shard_like(parameter, value)
            )

    def _wrap(self) -> nn.Module:
        """Moves the training module to its device, and returns the module that forward passes call."""
        module = self.training_module
        in_bf16 = {parameter for name, parameter in module.trainable().items() if name in self._in_bf16}
        if in_bf16:
            module.to_device(module, torch.bfloat16, skip=lambda parameter: parameter not in in_bf16)
        stays = computes_on_bf16(module.device.precision, is_gpu=module.device.torch_device.type == "cuda")
        module.to_device(module, skip=lambda parameter: stays and parameter in in_bf16)
        return module

    def _stored_state(self, checkpoint: Checkpoint) -> Iterator[tuple[str, str, Tensor]]:
        """Yields the entries of a checkpoint that go into the optimizer's own state."""
        return checkpoint.optimizer_state()

    def _shard_like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """Returns a copy of a whole tensor of optimizer state, placed and sharded as its parameter is."""
        return whole.to(parameter.device, copy=True)

    def _gathered(self, tensor: Tensor) -> Tensor:
        """Returns the whole of a tensor that may be sharded."""
        return tensor

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        """Returns the L2 norm of the whole gradient, given this rank's parts of it."""
        return self._total(self._norms(gradients))

    def _norms(self, gradients: list[Tensor]) -> Sequence[Tensor]:
        """Returns each gradient's L2 norm, in fp32 whatever its dtype."""
        return torch._foreach_norm(gradients, 2, torch.float32)

    def _total(self, norms: Sequence[Tensor]) -> Tensor:
        total: Tensor = torch.linalg.vector_norm(torch.stack(list(norms)))
        return total

    def _has_overflowed(self, norm: Tensor) -> bool:
        """Only fp16 goes on after an overflow, so only there must the host wait for the norm."""
        return self.training_module.device.precision == "fp16" and not norm.isfinite()

    def _gradient_factor(self, norm: Tensor, scale: float) -> Tensor | float | None:
        """Returns what unscales and clips a gradient whose unscaled norm this is, or None if it stays as it is."""
        if self._max_grad_norm:
            return (self._max_grad_norm / (norm + 1e-6)).clamp(max=1) / scale
        return None if scale == 1 else 1 / scale

    def backward(self, batch: Batch, scale: float, *, last: bool) -> Tensor:
        losses: Tensor = self._module(batch)
        (losses.sum() * scale).backward()
        return losses.detach()

    def step(self, learning_rates: Mapping[str, float], scale: float) -> Tensor:
        norm = self._norm(self._gradients()) / scale
        if not self._has_overflowed(norm):
            set_learning_rates(self.optimizer, learning_rates)
            self._step += 1
            self._update(self._gradient_factor(norm, scale))
        self.optimizer.zero_grad()
        return norm

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None, unused_error(name)
            gradients.append(local_shard(parameter.grad))
        return gradients

    def _update(self, factor: Tensor | float | None) -> None:
        """Steps the optimizer on the gradients times `factor`."""
        if self._in_bf16:
            with self.updates.updating(self._step, factor) as update:
                for name in self._parameters:
                    update(name)
            return
        if factor is not None:
            torch._foreach_mul_(self._gradients(), factor)
        self.optimizer.step()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._as_saved(name, parameter.detach())) for name, parameter in self._parameters.items())

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, parameter in self._parameters.items():
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                yield name, key, self._as_saved(name, torch.as_tensor(value))

    def _as_saved(self, name: str, tensor: Tensor) -> Tensor:
        """Returns the whole of a weight or of its state, in a dtype that does not depend on the precision."""
        is_bf16 = name in self._in_bf16 and follows_weight(tensor, self._parameters[name])
        return tensor.bfloat16() if is_bf16 else self._gathered(tensor)

    def refresh(self) -> None:
        """Does nothing, since the optimizer's weights are the model's own."""

    def observed_layout(self) -> Layout:
        return Layout("single", world_size=1, offload=False, precision=self.training_module.observed_precision)
