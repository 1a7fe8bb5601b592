"""The time of a step, predicted well enough to rank the ways of running it.

The figures for a GPU are assumed. None was measured.
"""

import math

from tinct_core.planning.blocks import Block
from tinct_core.planning.cards import BF16_GAIN_ON_A_CPU, Card
from tinct_core.planning.memory import Memory
from tinct_core.planning.setup import Setup
from tinct_core.planning.workload import Workload

SHARE_OF_RATE = 0.4
SHARE_OF_RATE_ON_A_CPU = 0.6
GAIN_OF_COMPILING = 1.3
COST_OF_SHARDING = 1.05
"""The hooks and flat copies of ZeRO and FSDP."""
SECONDS_TO_COMPILE = 90
"""For one bucket. Any number of further ones take as long again, since they share one compilation."""
SECONDS_TO_RECORD = 3
"""A CUDA graph, for each bucket."""
HOST_SECONDS_A_LAYER = 0.4e-3
"""To launch its forward and backward kernels."""
FP32_LOSS_ON_A_GPU = 4
DEVICE_BYTES_A_SECOND = 700e9
LINK_BYTES_A_SECOND = 10e9
"""To the host, or to another device."""
HOST_UPDATES_A_SECOND = 1e9
# Forward and backward products, in forward passes. A LoHa and a LoKr are multiplied out to their base's size.
PRODUCTS = {"lora": 2, "dora": 2, "loha": 5, "lokr": 5, "full": 3}


class Pace:
    def __init__(self, workload: Workload, card: Card, memory: Memory) -> None:
        self._workload, self._card, self._memory = workload, card, memory
        self._forward = workload.total(lambda block: block.products + 4 * block.attention)
        self.operations = workload.total(self._of_a_pass).whole
        """Of one picture's forward and backward pass, with nothing recomputed."""

    def _of_a_pass(self, block: Block) -> float:
        return PRODUCTS[self._workload.job.method.kind] * block.products + 14 * block.attention

    def seconds_a_step(self, setup: Setup) -> float:
        workload, card = self._workload, self._card
        operations = workload.pictures * (self.operations + self._forward.first[setup.recomputed_blocks])
        passes = math.ceil(workload.pictures / setup.micro_batch)
        if card.is_gpu:
            computing = self._on_a_gpu(setup, operations, passes)
        else:
            loss = BF16_GAIN_ON_A_CPU if card.has_bf16 and setup.precision != "bf16" else 1
            computing = operations * loss * workload.job.hardware.devices / card.rate / SHARE_OF_RATE_ON_A_CPU
            computing += passes * workload.layers * HOST_SECONDS_A_LAYER
        wrapper = 1 if setup.strategy in ("single", "ddp") else COST_OF_SHARDING
        return wrapper * computing + self._exchanging(setup, passes)

    def seconds_in_all(self, setup: Setup) -> float:
        buckets = self._workload.buckets
        preparing = (
            setup.compile * SECONDS_TO_COMPILE * min(2, buckets) + setup.cuda_graphs * SECONDS_TO_RECORD * buckets
        )
        return preparing + self._workload.steps * self.seconds_a_step(setup)

    def _on_a_gpu(self, setup: Setup, operations: float, passes: int) -> float:
        """The device, the host that feeds it and the link between them work at once, so the slowest decides."""
        workload, gain = self._workload, GAIN_OF_COMPILING if setup.compile else 1
        uses = passes * (2 + setup.recomputed_blocks / len(workload.recomputable))
        loss = FP32_LOSS_ON_A_GPU if setup.precision == "fp32" else 1
        unpacking = 10 * workload.storable_weights * (workload.job.model.quantize != "none")
        device = operations * loss / (self._card.rate * SHARE_OF_RATE * gain)
        device += uses * (2 * workload.weights + unpacking) / DEVICE_BYTES_A_SECOND
        host = 0 if setup.cuda_graphs else uses / 2 * workload.layers * HOST_SECONDS_A_LAYER / gain
        link = uses * self._memory.frozen()[0] * setup.base_on_host / LINK_BYTES_A_SECOND
        return max(device, host, link) + link / 10  # Some of each copy is always waited for.

    def _exchanging(self, setup: Setup, passes: int) -> float:
        workload, ranks = self._workload, self._workload.job.hardware.world_size
        trained = workload.trained_weights
        moved = {"single": 0, "ddp": 8 * trained, "zero1": 10 * trained, "zero2": (6 + 4 * passes) * trained}.get(
            setup.strategy, passes * (8 * trained + 6 * workload.weights)
        )
        seconds = moved * (ranks - 1) / ranks / LINK_BYTES_A_SECOND
        if setup.offload:
            seconds += trained / ranks * ((2 + 4 * passes) / LINK_BYTES_A_SECOND + 1 / HOST_UPDATES_A_SECOND)
        return seconds
