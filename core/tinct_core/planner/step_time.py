"""Predicts the time of a training step, well enough to rank execution plans.

The rates are a device's own where `tinct doctor` has measured them, and are otherwise assumed.
"""

import math
from functools import partial

from tinct_core.config.optimizers import float_tensors, has_update_kernel, needs_norm_first
from tinct_core.config.values import Precision
from tinct_core.planner.adapters import HOST_COST, added_flops, fuses_adapters
from tinct_core.planner.devices import BF16_GAIN_ON_A_CPU, DeviceSpec
from tinct_core.planner.execution_plan import ExecutionPlan
from tinct_core.planner.memory import MemoryModel
from tinct_core.planner.workload import Workload

SHARDING_OVERHEAD = 1.05
"""How much longer a step computes under ZeRO and FSDP, for their hooks and flat copies."""
GPU_SECONDS_A_LAYER = 55e-6
"""What a layer's many small kernels take in a forward and a backward pass, whatever its size. Measured on an H200."""
SECONDS_TO_RECORD = 3
"""The time to record one CUDA graph. Each bucket has its own."""
FP32_SLOWDOWN_ON_A_GPU = 4
BYTES_TO_ROUND = 32
"""The bytes that are moved to copy one bf16 value to fp32, and to round it back stochastically."""
BYTES_TO_DEQUANTIZE = {"none": 10, "fp8": 3, "int8": 3, "nf4": 3, "w8a8": 0}
"""The bytes that are moved for a weight, by `model.quantize`. `none` is for one that stays in its file's format."""
GAIN_OF_UNFUSED_INT8 = 0.3
"""What `w8a8` gains without its kernels, which GPUs without bf16 cannot run."""
ATTENTION_PASSES = 3.5
"""The same for attention, whose backward pass computes the scores again."""


def assumed_share_of_rate(device_spec: DeviceSpec) -> float:
    """Returns the share of its peak FLOP/s that a device is taken to reach in training, until that is measured."""
    return 0.4 if device_spec.is_gpu else 0.6


class StepTimeModel:
    """Predicts how long a workload's execution plans take on one kind of device."""

    def __init__(self, workload: Workload, device_spec: DeviceSpec, memory: MemoryModel) -> None:
        self._workload, self._device_spec, self._memory = workload, device_spec, memory
        self._rates = rates = device_spec.rates
        share = rates.share_of_rate if workload.family.flow else rates.unet_share_of_rate
        self._flops_per_second = device_spec.rate * (share or assumed_share_of_rate(device_spec))
        size = workload.size
        self._forward_flops = workload.block_sum(lambda block: block.layer_flops(size) + block.attention_flops(size))
        attention = workload.block_sum(lambda block: block.attention_flops(size)).total
        layers = self._forward_flops.total - attention
        added = partial(added_flops, workload.job.method, fused=fuses_adapters(device_spec))
        adapters = workload.block_sum(
            lambda block: sum(added(layer) * layer.tokens.at(size) for layer in workload.adapted(block))
        )
        layer_passes = 3 if workload.is_full_fine_tune else 2  # A frozen weight needs no gradient.
        self.flops = layer_passes * layers + adapters.total + ATTENTION_PASSES * attention
        """The FLOPs of one example's forward and backward pass, without gradient checkpointing."""
        gain = GAIN_OF_UNFUSED_INT8 if device_spec.is_gpu and not device_spec.has_bf16 else rates.gain_of_int8
        in_int8 = 2 * layers / self.flops * (workload.job.model.quantize == "w8a8")  # As if no layer had outliers.
        self._int8_factor = 1 - in_int8 + in_int8 / gain

    def step_seconds(self, plan: ExecutionPlan) -> float:
        workload, checkpointed = self._workload, plan.recomputed_blocks
        micro_batches, runs = math.ceil(workload.examples_per_device / plan.micro_batch), workload.runs_per_example
        flops = runs * (self.flops + self._forward_flops.first[checkpointed]) + (runs - 1) * self._forward_flops.total
        flops *= workload.examples_per_device * self._int8_factor
        passes, base_passes = runs * micro_batches, (runs - 1) * micro_batches
        if self._device_spec.is_gpu:
            recomputing = passes * checkpointed / len(workload.checkpointable_blocks)
            computing = self._gpu_seconds(plan, flops, 2 * passes + base_passes, recomputing)
        else:  # The ranks share the cores.
            computing = self.compute_seconds(flops * workload.job.hardware.devices, plan.precision)
            computing += (passes + base_passes / 2) * workload.layers * self._rates.host_seconds_a_layer
        if plan.fused_backward and needs_norm_first(workload.job.train, plan.precision):
            computing *= 2
        computing += self._rounding_seconds(plan)
        overhead = 1 if plan.strategy in ("single", "ddp") else SHARDING_OVERHEAD
        return overhead * computing + self._communication_seconds(plan, passes, base_passes)

    def _rounding_seconds(self, plan: ExecutionPlan) -> float:
        """Predicts what bf16 weights add to a step on a GPU: their fp32 copies, which a compiled AdamW does without."""
        job, bandwidth = self._workload.job, self._rates.device_bytes_a_second
        if job.train.weights != "bf16" or not self._device_spec.is_gpu or (plan.compile and has_update_kernel(job)):
            return 0
        return self._workload.trained_weights * BYTES_TO_ROUND * float_tensors(job.train) / bandwidth

    def inference_seconds(self, plan: ExecutionPlan, batch_size: int, passes: int = 1) -> float:
        """Predicts so many forward passes without gradients."""
        flops = passes * batch_size * self._forward_flops.total * self._int8_factor
        if self._device_spec.is_gpu:
            return self._gpu_seconds(plan.model_copy(update={"compile": False, "cuda_graphs": False}), flops, passes)
        launching = passes / 2 * self._workload.layers * self._rates.host_seconds_a_layer
        return self.compute_seconds(flops, plan.precision) + launching

    def compute_seconds(self, flops: float, precision: Precision) -> float:
        """Predicts the arithmetic alone."""
        if self._device_spec.is_gpu:
            slowdown = FP32_SLOWDOWN_ON_A_GPU if precision == "fp32" else 1
        else:
            slowdown = BF16_GAIN_ON_A_CPU if self._device_spec.has_bf16 and precision != "bf16" else 1
        return flops * slowdown / self._flops_per_second

    def compile_seconds(self, plan: ExecutionPlan) -> float:
        """Predicts compiling, and the recording of CUDA graphs."""
        workload, several = self._workload, plan.micro_batch > 1
        # Dynamo makes a version for passes of one example and one for several, and another of either with a mask.
        # A UNet masks a long caption even when it is alone.
        sizes = 1 + (several and (workload.buckets > 1 or workload.examples_per_device % plan.micro_batch > 0))
        masked = (several if workload.family.reads_mask else sizes) * workload.pads_captions
        compilations = plan.compile * (sizes + masked)
        graphs = plan.cuda_graphs * workload.buckets * workload.runs_per_example
        return compilations * self._rates.seconds_to_compile + graphs * SECONDS_TO_RECORD

    def total_seconds(self, plan: ExecutionPlan) -> float:
        """Predicts compiling and all the steps. Plans are ranked by this."""
        return self.compile_seconds(plan) + self._workload.steps * self.step_seconds(plan)

    def _gpu_seconds(self, plan: ExecutionPlan, flops: float, sweeps: int, recomputing: float = 0) -> float:
        """Predicts work on a GPU, as the slowest of the GPU, the host that launches its kernels, and their link.

        `sweeps` counts forward and backward passes, each of which reads all weights and copies the offloaded ones.
        `recomputing` counts the forward passes of gradient checkpointing, which use the backward pass's copies.
        """
        workload, rates, weight_reads = self._workload, self._rates, sweeps + recomputing
        gain = rates.gain_of_compiling if plan.compile else 1
        dequantized = workload.quantizable_weights * workload.dequantizes(plan)
        dequantizing = dequantized * BYTES_TO_DEQUANTIZE.get(workload.job.model.quantize, 0)
        device = self.compute_seconds(flops, plan.precision) / gain
        device += weight_reads * (2 * workload.weights + dequantizing) / rates.device_bytes_a_second
        device += weight_reads / 2 * workload.layers * GPU_SECONDS_A_LAYER
        host = 0 if plan.cuda_graphs else weight_reads / 2 * workload.layers * rates.host_seconds_a_layer / gain
        host *= 1 if plan.compile else HOST_COST.get(workload.job.method.kind, 1)
        link = sweeps * self._memory.frozen_bytes(plan)[0] * plan.base_on_host / rates.link_bytes_a_second
        return max(device, host, link) + link / 10  # Some of each copy is always waited for.

    def _communication_seconds(self, plan: ExecutionPlan, passes: int, base_passes: int) -> float:
        """Predicts a step's exchanges between ranks, and its offloaded update. `base_passes` only go forward."""
        workload, rates, ranks = self._workload, self._rates, self._workload.job.hardware.world_size
        trained = workload.trained_weights
        if plan.shards_weights:
            sent = passes * (8 * trained + 6 * workload.weights) + base_passes * 2 * workload.weights
        else:
            sent = trained * {"single": 0, "ddp": 8, "zero1": 10, "zero2": 6 + 4 * passes}[plan.strategy]
        offloaded = trained / ranks * plan.offload
        sent = sent * (ranks - 1) / ranks + offloaded * (2 + 4 * passes)
        return sent / rates.link_bytes_a_second + offloaded / rates.host_updates_a_second
