"""Trains with DeepSpeed ZeRO 1, 2 or 3, with or without optimizer offload.

All use of DeepSpeed is here and in zero_offload.py. Its own checkpoints fit only the layout that wrote them, so moving
state in and out by name touches private attributes. Those are why its version is pinned.
"""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tinct_core.config.job import Job
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.adapters.kinds import adapter_layers
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.optim.optimizers import build_optimizer, restored_step, set_learning_rates
from tinct_core.engine.parallel.adamw8bit import Shard, ShardedMoments, without_moments
from tinct_core.engine.parallel.strategy import Layout
from tinct_core.engine.parallel.zero_offload import keep_one_gradient
from tinct_core.planner.execution_plan import ExecutionPlan

MAX_BUCKET = 50_000_000
"""The most elements that DeepSpeed sends in one collective."""


def _import_deepspeed(device: torch.device) -> Any:
    """Imports DeepSpeed, set up for this device and for the process group that already exists."""
    os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK=str(device.index or 0), DS_ALLOW_DEPRECATED_FP16="1")
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    import deepspeed

    # None of its compiled ops is needed, and looking for them takes a compiler.
    deepspeed.ops.__compatible_ops__ = {}
    if device.type == "cpu":  # torch computes fp16 on any CPU, if slowly.
        accelerator = deepspeed.get_accelerator()
        accelerator.is_fp16_supported = lambda: True
        accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
    return deepspeed


def _config(job: Job, plan: ExecutionPlan, module: TrainingModule) -> dict[str, Any]:
    """Returns DeepSpeed's config for the plan."""
    stage, precision = int(plan.strategy[-1]), module.device.precision
    # DeepSpeed's default buffers are larger than a whole model of this kind.
    weights = sum(parameter.numel() for parameter in module.parameters())
    bucket = min(MAX_BUCKET, weights // 16)
    offload = {"device": "cpu", "pin_memory": module.device.torch_device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # An update is however many passes came before `step`.
        "gradient_clipping": job.train.max_grad_norm,
        # DeepSpeed's autocast mode would clip fp16 gradients while they are still scaled. `backward` sets the scale.
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},
        # Stage 1 would switch to another optimizer class for bf16, so it uses the module's autocast.
        "bf16": {"enabled": precision == "bf16" and stage > 1, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            **({"offload_optimizer": offload} if plan.offload else {}),
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": MAX_BUCKET,
            "sub_group_size": 2 * bucket,
            "stage3_prefetch_bucket_size": bucket // 2,
            "stage3_max_live_parameters": bucket,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": min(10_000, weights // 10_000),
        },
    }


class Zero:
    """The "zero1", "zero2" and "zero3" strategies. `Strategy` documents the public methods."""

    recovers_from_errors = False

    def __init__(self, module: TrainingModule, job: Job, plan: ExecutionPlan, checkpoint: Checkpoint | None) -> None:
        self._deepspeed = _import_deepspeed(module.device.torch_device)
        config = _config(job, plan, module)
        self.training_module, self._parameters = module, module.trainable()
        self._stage_3 = plan.shards_weights
        unrounded = {name: parameter.data for name, parameter in self._parameters.items()}

        is_half = config["fp16"]["enabled"] or config["bf16"]["enabled"]
        dtype = module.device.dtype if is_half else torch.float32
        if self._stage_3:
            for _, layer in adapter_layers(module):  # An adapter reads weights outside their owner's forward pass.
                for parameter in layer.parameters():
                    self._deepspeed.zero.register_external_parameter(layer, parameter)
            for parameter in module.parameters():
                parameter._ds_zero_init_dtype = dtype  # type: ignore[attr-defined]
            self._deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=dtype)
        module.to_device(module, dtype, skip=lambda parameter: self._stage_3)

        self.optimizer = build_optimizer(job.train, self._parameters)
        self._engine = self._deepspeed.initialize(model=module, optimizer=self.optimizer, config=config)[0]
        self._zero = self._engine.optimizer
        if plan.offload:
            keep_one_gradient(self._zero, stage_3=self._stage_3)
        if is_half:  # DeepSpeed made its fp32 masters from the rounded weights.
            for name, parameter in self._parameters.items():
                self._set_shard(parameter, key=None, whole=unrounded[name])
        self._moments = None
        if job.train.optimizer == "adamw8bit":
            self._moments = ShardedMoments(self.optimizer, self._shards(), module.device.torch_device)
        if checkpoint:
            self._restore(checkpoint)

    def backward(self, batch: Batch, scale: float, *, last: bool) -> Tensor:
        self._zero.loss_scale = scale
        losses: Tensor = self._engine(batch)
        self._engine.backward(losses.sum() * dist.get_world_size())  # DeepSpeed takes the mean.
        return losses.detach()

    def step(self, learning_rates: Mapping[str, float], scale: float) -> float:
        set_learning_rates(self.optimizer, learning_rates)
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        gather = self._deepspeed.utils.safe_get_full_fp32_param
        return ((name, gather(parameter)) for name, parameter in self._parameters.items())

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        self._link_state()
        sample_state = self.optimizer.state.get(self._partitions()[0], {})
        gather = self._deepspeed.utils.safe_get_full_optimizer_state
        for name, parameter in self._parameters.items():
            for key in sorted(sample_state):
                yield name, key, torch.as_tensor(sample_state[key]) if key == "step" else gather(parameter, key)
        if self._moments:
            yield from self._moments.gathered()

    def refresh(self) -> None:
        self._engine.empty_partition_cache()  # A weight that stage 3 is prefetching cannot be written.
        for name, whole in self.weights():
            parameter = self._parameters[name]
            with self._deepspeed.zero.GatheredParameters(parameter, modifier_rank=0, enabled=self._stage_3):
                parameter.data.copy_(whole)

    def observed_layout(self) -> Layout:
        zero, stage = self._zero, int(self._engine.zero_optimization_stage())
        if zero.optimizer is not self.optimizer:  # DeepSpeed may have replaced the optimizer with its own.
            stage = 0
        offload = bool(zero.offload_optimizer if self._stage_3 else zero.cpu_offload)
        return Layout(f"zero{stage}", self._engine.dp_world_size, offload, self.training_module.observed_precision)

    def _partitions(self) -> list[Tensor]:
        """Returns the flat fp32 tensors that the optimizer really updates on this rank."""
        zero = self._zero
        return list(zero.fp32_partitioned_groups_flat if self._stage_3 else zero.single_partition_of_fp32_groups)

    def _shards(self) -> list[Shard]:
        """Says which values of each weight this rank updates, and where in its partitions they lie."""
        zero, partitions, shards = self._zero, self._partitions(), []
        names = {parameter: name for name, parameter in self._parameters.items()}
        for partition, group in zip(partitions, zero.fp16_groups if self._stage_3 else zero.bit16_groups, strict=True):
            for parameter in group:
                shape, start, length, offset = parameter.shape, 0, 0, 0
                if self._stage_3:  # The last ranks' shares are padded.
                    _, offset, size = zero.grad_position[zero.get_param_id(parameter)]
                    shape, start = parameter.ds_shape, dist.get_rank() * size
                    length = max(0, min(size, shape.numel() - start))
                elif mapping := parameter._hp_mapping:
                    start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                    offset = mapping.hp_fragment_address.start
                shards.append(Shard(names[parameter], shape, start, length, partition, offset))
        return shards

    def _link_state(self) -> None:
        if not self._stage_3:  # Without this, only the first group's state can be found by parameter.
            self._zero._relink_hp_params_optimizer_state()

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Loads the optimizer's state. It is allocated here, since the optimizer does that only at its first step."""
        sample_state = {key: value for _, key, value in without_moments(checkpoint.optimizer_state())}
        for flat in self._partitions():
            for key, value in sample_state.items():
                empty = restored_step(self.optimizer, value, flat) if key == "step" else torch.zeros_like(flat)
                self.optimizer.state[flat][key] = empty
        self._link_state()
        if self._moments:
            self._moments.load(checkpoint.optimizer_state())
        for name, key, value in without_moments(checkpoint.optimizer_state()):
            if key != "step":
                self._set_shard(self._parameters[name], key, value)

    def _set_shard(self, parameter: Any, key: str | None, whole: Tensor) -> None:
        """Writes this rank's shard of the optimizer's state under `key`, or with no key of the master weight."""
        if not self._stage_3:
            parameter.set_full_hp_param(whole, key)
            return
        # Stage 3's own setter fails on a size that the world size does not divide.
        size = parameter.ds_tensor.numel()
        shard = whole.flatten()[dist.get_rank() * size :][:size]
        self._zero.set_local_hp_param(nn.functional.pad(shard, (0, size - len(shard))), parameter, key)
