"""Trains with torch's FSDP2: weights, gradients and optimizer state are sharded, and gathered a block at a time."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from tinct_core.config.job import Job
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.optim.optimizers import local_shard
from tinct_core.engine.parallel.adamw8bit import Shard, ShardedMoments, without_moments
from tinct_core.engine.parallel.single import SingleDevice
from tinct_core.engine.parallel.strategy import Layout


class FullySharded(SingleDevice):
    """The "fsdp" strategy. Its parameters, gradients and optimizer state are DTensors."""

    recovers_from_errors = False

    def __init__(self, training_module: TrainingModule, job: Job, checkpoint: Checkpoint | None) -> None:
        super().__init__(training_module, job, checkpoint)
        self._moments = None
        if job.train.optimizer == "adamw8bit":
            shards = [_shard_of(name, parameter) for name, parameter in self._parameters.items()]
            self._moments = ShardedMoments(self.optimizer, shards, training_module.device.torch_device)
            self._moments.load(checkpoint.optimizer_state() if checkpoint else ())

    def _wrap(self) -> nn.Module:
        module = self.training_module
        mesh = init_device_mesh(module.device.torch_device.type, (dist.get_world_size(),))
        # Weights are gathered in the compute dtype, or autocast would save a cast copy of each for the backward pass.
        # Inputs are not cast, since that would round the timesteps and SDXL's size conditions.
        policy = MixedPrecisionPolicy(module.device.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in [*module.blocks(), module]:
            module.to_device(block, skip=lambda parameter: isinstance(parameter, DTensor))
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        return module

    def _stored_state(self, checkpoint: Checkpoint) -> Iterator[tuple[str, str, Tensor]]:
        return without_moments(checkpoint.optimizer_state())

    def _shard_like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        sharded = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        return sharded.clone()  # Without the copy, the shard would keep the whole tensor alive.

    def _gathered(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        squares = torch.nn.utils.get_total_norm(gradients).double().square()
        dist.all_reduce(squares)
        return squares.sqrt().float()

    def backward(self, batch: Batch, scale: float, *, last: bool) -> Tensor:
        return super().backward(batch, scale * dist.get_world_size(), last=last)  # FSDP takes the mean.

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        yield from super().optimizer_state()
        if self._moments:
            yield from self._moments.gathered()

    def observed_layout(self) -> Layout:
        layout = super().observed_layout()
        weights = self._module.parameters()
        sizes = {weight.device_mesh.size() if isinstance(weight, DTensor) else 0 for weight in weights}
        if not isinstance(self._module, FSDPModule) or 0 in sizes:
            return layout
        return layout._replace(strategy="fsdp", world_size=min(sizes))


def _shard_of(name: str, parameter: Tensor) -> Shard:
    """Locates this rank's part of a weight. FSDP gives each rank the same number of rows, until none is left."""
    rows = -(-len(parameter) // dist.get_world_size())
    start = dist.get_rank() * rows * parameter.shape[1:].numel()
    return Shard(name, parameter.shape, start, local_shard(parameter).numel(), parameter)
