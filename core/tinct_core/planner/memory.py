"""Predicts the peak memory of a training step, in VRAM and in host RAM."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from tinct_core.config.optimizers import OPTIMIZERS, PIECE_WEIGHTS, bytes_per_weight, computes_on_bf16, float_tensors
from tinct_core.config.values import Precision
from tinct_core.models.profile import Block, InputSize, Layer, Mode
from tinct_core.planner.adapters import fuses_adapters, saved_values, saved_weights
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.execution_plan import ExecutionPlan, Footprint
from tinct_core.planner.workload import Workload
from tinct_core.system.settings import GIB

CUDA_OVERHEAD = int(0.6 * GIB)
"""The VRAM that CUDA's context takes."""
CPU_OVERHEAD = GIB
"""The RAM that Python and the libraries take."""
HOST_OVERHEAD = 2 * GIB
"""The host RAM of each rank that drives a GPU."""
ALLOCATOR_SLACK = 1.05
"""What an allocator holds, as a multiple of the tensors' bytes."""
QUANTIZED_BITS = {"fp8": 8, "int8": 8, "w8a8": 8, "nf4": 4.5}
"""The bits that a weight takes in each format. NF4 has an fp32 scale for every 64 weights."""


class _PerWeight(NamedTuple):
    """The bytes that one rank holds for each weight that trains."""

    resident: float
    """On the device, all the time."""
    gradient: float = 0
    """On the device, from the backward pass until the update."""
    on_host: float = 0


class MemoryModel:
    """Predicts the memory of a workload's execution plans, on one kind of device and in one precision."""

    def __init__(self, workload: Workload, device_spec: DeviceSpec, precision: Precision) -> None:
        self._workload, self._device_spec = workload, device_spec
        self.overhead = CUDA_OVERHEAD if device_spec.is_gpu else CPU_OVERHEAD
        """The device's bytes that hold no tensor."""
        self._itemsize = 4 if precision == "fp32" else 2
        half: Mode = "full half" if workload.is_full_fine_tune else "lora half"
        fp32: Mode = "full fp32" if workload.is_full_fine_tune else "lora fp32"
        self._mode = fp32 if precision == "fp32" else half
        in_bf16 = workload.job.train.weights == "bf16" and computes_on_bf16(precision, is_gpu=device_spec.is_gpu)
        self._bf16_share = self._share_in_bf16() if in_bf16 else 0
        self._casts_weights = precision == "fp16" or (precision == "bf16" and not self._bf16_share)
        self._state_bytes = self._bytes_with_state()
        self._activations = workload.block_sum(self._block_activations)
        self._inputs = workload.block_sum(lambda block: block.inputs[self._mode].at(workload.size))
        self._weight_copies = workload.block_sum(self._block_weight_copies)
        self._largest_block = workload.block_sum(lambda block: block.weights).largest
        self._largest_layer = workload.block_sum(_largest_layer).largest

    def _share_in_bf16(self) -> float:
        """Returns the share of the weights that train which lie in matrices. The others stay in fp32."""
        workload = self._workload
        matrices = workload.block_sum(lambda block: sum(layer.weights for layer in block.layers)).total
        return min(1, matrices / workload.weights) if workload.is_full_fine_tune else 1

    def _bytes_with_state(self) -> float:
        """Returns the mean bytes of a weight that trains, with its optimizer state and its EMA."""
        workload, train = self._workload, self._workload.job.train
        size = bytes_per_weight(train, in_fp32=True) - 2 * float_tensors(train) * self._bf16_share
        if train.optimizer == "adafactor" and workload.is_full_fine_tune:  # This replaces its usual one byte.
            size += 4 * workload.block_sum(_adafactor_factors).total / workload.weights - 1
        return size

    def activations(self, checkpointed: int = 0) -> float:
        """Returns the bytes that one example saves for the backward pass, with so many blocks checkpointed."""
        return self._activations.without(checkpointed) + self._inputs.first[checkpointed]

    def _block_activations(self, block: Block) -> float:
        """Corrects the traced bytes for an adapter that is not the traced one, a LoRA on `all-linear`."""
        workload, size = self._workload, self._workload.size
        saved, adapted = block.activations[self._mode].at(size), workload.adapted(block)
        if not workload.is_full_fine_tune:
            # A frozen linear layer does not save its input. Attention's layers share theirs, so it is always counted.
            frozen = (layer for layer in block.layers if layer.role == "feed-forward" and layer not in adapted)
            added = (layer for layer in adapted if layer.role == "other" and len(layer.shape) == 2)
            saved += self._itemsize * (_input_values(added, size) - _input_values(frozen, size))
        values = partial(saved_values, workload.job.method, fused=fuses_adapters(self._device_spec))
        return saved + self._itemsize * sum(values(layer) * layer.tokens.at(size) for layer in adapted)

    def _block_weight_copies(self, block: Block) -> float:
        """Returns the bytes of the weight-sized matrices that a pass saves: casts, or an adapter multiplied out."""
        if self._workload.is_full_fine_tune:
            return block.weights * 2 * self._casts_weights
        values = partial(saved_weights, self._workload.job.method, fused=fuses_adapters(self._device_spec))
        return self._itemsize * sum(map(values, self._workload.adapted(block)))

    def frozen_bytes(self, plan: ExecutionPlan) -> tuple[float, float]:
        """Returns the bytes of the frozen base under an adapter: those that can be offloaded, and the others."""
        workload = self._workload
        if workload.is_full_fine_tune:
            return 0, 0
        bits = workload.packed_bits if workload.packed_bits and plan.keeps_packed else 8 * self._itemsize
        quantizable = workload.quantizable_weights
        bits = QUANTIZED_BITS.get(workload.job.model.quantize, bits)
        return quantizable * bits / 8, (workload.weights - quantizable) * self._itemsize

    def _per_weight(self, plan: ExecutionPlan) -> _PerWeight:
        optimizer, ranks = self._state_bytes, self._workload.job.hardware.world_size
        gradient = 4 - 2 * self._bf16_share
        if plan.strategy == "single":
            return _PerWeight(optimizer, gradient)
        if plan.strategy == "ddp":
            return _PerWeight(optimizer + gradient)
        if plan.strategy == "fsdp":
            return _PerWeight(optimizer / ranks, 4 / ranks)
        model = {"zero1": 8, "zero2": self._itemsize + 4 / ranks, "zero3": self._itemsize / ranks}[plan.strategy]
        if plan.offload:  # The gradients are summed on the host too.
            on_host = optimizer + 4 + self._update_scratch() * (plan.strategy != "zero3")
            return _PerWeight(self._itemsize if plan.strategy == "zero2" else model, on_host=on_host / ranks)
        return _PerWeight(model + (optimizer + 4 * (plan.strategy != "zero1")) / ranks)

    def _update_scratch(self) -> int:
        """Returns an update's temporary bytes for each weight. ZeRO 1 and 2 step a rank's weights as one tensor."""
        train = self._workload.job.train
        averages = train.ema_decay > 0 or OPTIMIZERS[train.optimizer].averages
        return 8 if train.optimizer == "lion" else 4 * (train.optimizer == "sgd" or averages)

    def _piece_bytes(self) -> float:
        """Returns the temporary bytes of updating one piece of the weights: fp32 copies, and the optimizer's own."""
        train, weights = self._workload.job.train, self._workload.trained_weights
        largest = self._largest_layer if self._workload.is_full_fine_tune else 0
        copies = 4 * (float_tensors(train) + 1) * bool(self._bf16_share)
        scratch = 8 if train.optimizer == "adafactor" else self._update_scratch()
        return min(weights, max(PIECE_WEIGHTS, largest)) * (copies + scratch)

    def _examples_held(self, plan: ExecutionPlan) -> int:
        """Returns how many examples have their activations in memory at once."""
        return self._workload.examples_per_device if plan.fused_backward else plan.micro_batch

    def _working_bytes(self, plan: ExecutionPlan) -> float:
        """Returns the bytes that are in use only while one block runs."""
        workload = self._workload
        # A checkpointed block's activations are all there at once, and its gradients pass through beside them.
        working = self._examples_held(plan) * self._activations.largest * (1.5 if plan.recomputed_blocks else 0.5)
        if plan.base_on_host or workload.dequantizes(plan):  # A layer is being cast, or dequantized.
            working += self._largest_layer * 10
        if plan.base_on_host:  # The offloaded layers of two blocks have been copied in.
            working += 2 * self.frozen_bytes(plan)[0] * plan.base_on_host * self._largest_block / workload.weights
        if plan.shards_weights:  # A few blocks are gathered, and so are one's gradient and the copy that is reduced.
            working += self._largest_block * (3 * self._itemsize + 8 * workload.is_full_fine_tune)
        if plan.strategy.startswith("zero"):  # Gradients are reduced in a bucket, of which there are a few copies.
            working += 14 * min(50e6, workload.trained_weights / 16)
        return working

    def resident_bytes(self, plan: ExecutionPlan) -> float:
        """Returns the bytes of the tensors that stay on the device between steps."""
        workload = self._workload
        offloadable, others = self.frozen_bytes(plan)
        shards = workload.job.hardware.world_size if plan.shards_weights else 1
        # An offloaded or quantized weight is no parameter, so no strategy shards it.
        offloadable_shards = 1 if plan.base_on_host or workload.dequantizes(plan) else shards
        frozen = offloadable * (1 - plan.base_on_host) / offloadable_shards + others / shards
        return frozen + workload.trained_weights * self._per_weight(plan).resident

    def footprint(self, plan: ExecutionPlan) -> Footprint:
        workload, hardware, checkpointed = self._workload, self._workload.job.hardware, plan.recomputed_blocks
        per_weight, trained, resident = self._per_weight(plan), workload.trained_weights, self.resident_bytes(plan)
        offloaded = self.frozen_bytes(plan)[0] * plan.base_on_host

        saved = self._examples_held(plan) * self.activations(checkpointed)
        if not workload.is_full_fine_tune or plan.strategy in ("single", "ddp", "zero1"):
            saved += self._weight_copies.without(checkpointed)
        working, gradients = self._working_bytes(plan), trained * per_weight.gradient
        # In a step of one pass, the activations are freed as the gradients appear.
        examples = workload.examples_per_device
        in_one_pass = plan.micro_batch >= examples and (examples == 1 or workload.buckets == 1)
        in_one_pass = in_one_pass and workload.runs_per_example == 1
        peak = resident + working + (max(saved, gradients) if in_one_pass else saved + gradients)
        if plan.fused_backward:  # Only one block's gradients exist at a time.
            gradients = min(trained, self._largest_block + PIECE_WEIGHTS) * per_weight.gradient
            peak = resident + saved + gradients + working + self._piece_bytes()
        elif workload.job.train.weights == "bf16":
            peak = max(peak, resident + gradients + self._piece_bytes())
        elif OPTIMIZERS[workload.job.train.optimizer].averages and not plan.offload:
            # Its update is not fused, and holds a denominator for each of the rank's weights.
            updated = trained / (1 if plan.strategy in ("single", "ddp") else hardware.world_size)
            peak = max(peak, resident + gradients + 4 * updated)
        if plan.cuda_graphs:  # They hold a pass's memory for good, and a new shape or a preview needs its own.
            peak += max(saved + working + gradients, 3 * GIB)

        device, host = int(self.overhead + ALLOCATOR_SLACK * peak), int(trained * per_weight.on_host)
        # Unless the base is quantized, the ranks of a machine map one copy of it.
        host += int(offloaded) // (hardware.devices if workload.job.model.quantize == "none" else 1)
        if not self._device_spec.is_gpu:
            return Footprint(device=device + host, host=(device + host) * hardware.devices)
        return Footprint(device=device, host=(HOST_OVERHEAD + host) * hardware.devices)


def _largest_layer(block: Block) -> int:
    return max((layer.weights for layer in block.layers), default=0)


def _adafactor_factors(block: Block) -> int:
    """Counts the floats of Adafactor's state. It factors a weight's last two axes, which saves little in a kernel."""
    return sum(math.prod(layer.shape[:-2]) * sum(layer.shape[-2:]) for layer in block.layers)


def _input_values(layers: Iterable[Layer], size: InputSize) -> float:
    return sum(layer.inputs * layer.tokens.at(size) for layer in layers)
