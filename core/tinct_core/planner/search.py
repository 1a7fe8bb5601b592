"""Lists the execution plans that a job allows on a device, and chooses the fastest one that fits in memory."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.config.values import Precision
from tinct_core.planner.adapters import fuses_adapters
from tinct_core.planner.devices import DeviceSpec, FastPath, choose_precision
from tinct_core.planner.execution_plan import ExecutionPlan, Footprint
from tinct_core.planner.memory import MemoryModel
from tinct_core.planner.step_time import StepTimeModel
from tinct_core.planner.workload import Workload

Value = TypeVar("Value")

USABLE_MEMORY = 0.9
"""The share of a device's memory, and of its host's, that a plan may fill."""
STEP_DOWN = 0.8
"""After an OOM, the most that the next plan may take, as a share of the one that failed."""
SHARES = [eighths / 8 for eighths in range(9)]
"""The shares of the blocks that a plan may checkpoint, or offload."""
CPU_PIXELS = 512 * 512
"""The most pixels in a CPU's micro-batch. It gains nothing from more, and could not recover from an OOM."""
MOST_GRAPHS = 32


class Candidate(NamedTuple):
    """An execution plan, with what is predicted of it."""

    plan: ExecutionPlan
    footprint: Footprint
    step_seconds: float


def _choices(asked: Value | str, *possible: Value) -> list[Value]:
    """Returns the value that the job states, or the possible ones if it says `auto`."""
    return list(possible) if asked == "auto" else [asked]  # type: ignore[list-item]


class Planner:
    """Chooses a workload's execution plan for one device. It is deterministic, so all ranks choose the same."""

    def __init__(self, workload: Workload, device_spec: DeviceSpec) -> None:
        self.workload, self.device_spec, self._asked = workload, device_spec, workload.job.hardware
        self.memory = MemoryModel(workload, device_spec, self.precision)
        self.step_time = StepTimeModel(workload, device_spec, self.memory)

    @property
    def precision(self) -> Precision:
        spec, weights = self.device_spec, self.workload.weights
        return choose_precision(self._asked.precision, is_gpu=spec.is_gpu, has_bf16=spec.has_bf16, weights=weights)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Every plan that the job allows, from the fastest, whether it fits or not."""
        return self._ranked(())

    def _ranked(self, without: Collection[str]) -> list[Candidate]:
        off = dict.fromkeys(without, False)
        plans = sorted((plan.model_copy(update=off) for plan in self._plans()), key=self.step_time.total_seconds)
        return [Candidate(plan, self.memory.footprint(plan), self.step_time.step_seconds(plan)) for plan in plans]

    def fits(self, candidate: Candidate) -> bool:
        return self._fullness(candidate) <= USABLE_MEMORY

    def _fullness(self, candidate: Candidate) -> float:
        """Returns the share that it takes of the device's memory or of the host's, whichever is greater."""
        needed = candidate.footprint
        return max(needed.device / self.device_spec.memory, needed.host / self.device_spec.host_memory)

    def choose(
        self, limit: float = math.inf, *, host_limit: float = math.inf, without: Collection[str] = ()
    ) -> Candidate:
        """Returns the fastest candidate that fits and stays within the limits in bytes, or else the closest one.

        `without` names the fields of `ExecutionPlan` that must be off, since those fast paths have failed.
        """
        allowed = self._ranked(without) if without else self.candidates
        allowed = [candidate for candidate in allowed if candidate.footprint.device <= limit] or allowed
        allowed = [candidate for candidate in allowed if candidate.footprint.host <= host_limit] or allowed
        return next(filter(self.fits, allowed), None) or min(allowed, key=self._fullness)

    @cached_property
    def best(self) -> Candidate:
        return self.choose()

    @property
    def has_room(self) -> bool:
        """Whether any plan fits."""
        return self.fits(self.best)

    def limit_after(self, failed: Candidate) -> int | None:
        """Returns the `limit` for `choose` after a plan has run out of VRAM, or None if there is no smaller plan."""
        least, taken = min(candidate.footprint.device for candidate in self.candidates), failed.footprint.device
        overhead = self.memory.overhead
        return max(least, int(overhead + STEP_DOWN * (taken - overhead))) if least < taken else None

    def host_limit_after(self, failed: Candidate, limit: float = math.inf) -> int | None:
        """Returns the `host_limit` for `choose` after a plan has run out of host RAM.

        It is None if no plan that fits the device needs less host RAM.
        """
        room = min(limit, max(USABLE_MEMORY * self.device_spec.memory, failed.footprint.device))
        taken = failed.footprint.host
        least = min((needed.host for _, needed, _ in self.candidates if needed.device <= room), default=taken)
        return max(least, int(STEP_DOWN * taken)) if least < taken else None

    def _plans(self) -> Iterator[ExecutionPlan]:
        for (strategy, offload), size in product(self._layouts(), self._micro_batches()):
            layout = ExecutionPlan(precision=self.precision, strategy=strategy, offload=offload, micro_batch=size)
            layout = layout.model_copy(update={"fused_adapters": fuses_adapters(self.device_spec)})
            for eager in self._memory_savings(layout):
                choices = self._fused_choices(eager), self._compile_choices(eager), self._cuda_graph_choices(eager)
                for fused, compiled, graphs in product(*choices):
                    yield eager.model_copy(update={"fused_backward": fused, "compile": compiled, "cuda_graphs": graphs})

    def _layouts(self) -> list[tuple[str, bool]]:
        """Returns the pairs of a strategy and of whether it offloads the optimizer."""
        train = self.workload.job.train
        can_shard = OPTIMIZERS[train.optimizer].shards and train.weights != "bf16"
        layouts = [layout for layout in self._asked.layouts if can_shard or layout[0] in ("single", "ddp")]
        is_alone = self._asked.world_size == 1
        if self._asked.strategy == "auto" and is_alone:  # There is nothing to shard among.
            layouts = [layout for layout in layouts if layout != ("zero2", False)]
        # On a CPU the host is the device. An adapter's state is small, and offloading the base saves more for less.
        may_offload = self.device_spec.is_gpu and (self.workload.is_full_fine_tune or not is_alone)
        may_offload = may_offload and OPTIMIZERS[train.optimizer].offloads
        return [(strategy, offload) for strategy, offload in layouts if may_offload or not offload] or layouts

    def _micro_batches(self) -> list[int]:
        """Returns the sizes that split a device's examples evenly into some number of passes, from the largest."""
        examples, asked = self.workload.examples_per_device, self._asked.micro_batch
        if asked != "auto":
            return [min(asked, examples)]
        largest = examples if self.device_spec.is_gpu else max(1, CPU_PIXELS // self.workload.pixels)
        passes = [math.ceil(examples / largest) * times for times in (1, 2, 3, 4, 6, 8, 16, 32, 64, examples)]
        return sorted({math.ceil(examples / count) for count in passes}, reverse=True)

    def _memory_savings(self, layout: ExecutionPlan) -> Iterator[ExecutionPlan]:
        """Yields the layout with each way of saving memory.

        Gradient checkpointing saves the most for the time that it costs, so the base is offloaded only on top of it.
        """
        asked, workload = self._asked, self.workload
        blocks, is_frozen = len(workload.checkpointable_blocks), not workload.is_full_fine_tune
        counts = sorted({math.ceil(blocks * share) for share in _choices(asked.gradient_checkpointing, *SHARES)})
        is_packed = bool(workload.packed_bits) and workload.job.model.quantize == "none" and is_frozen

        def saving(checkpointed: int, offloaded: float, packed: bool = is_packed) -> ExecutionPlan:
            savings = {"recomputed_blocks": checkpointed, "base_on_host": offloaded, "keeps_packed": packed}
            return layout.model_copy(update=savings)

        def fits_device(offloaded: float) -> bool:
            needed = self.memory.footprint(saving(counts[-1], offloaded))
            return needed.device / self.device_spec.memory <= USABLE_MEMORY

        if asked.offload_base is True:
            yield from (saving(count, 1) for count in counts)
            return
        yield from (saving(count, 0, packed) for count, packed in product(counts, sorted({False, is_packed})))
        if asked.offload_base == "auto" and self._may_take("offload_base") and is_frozen:
            by_block = [count / blocks for count in range(1, blocks + 1)]
            least = by_block[min(bisect_left(by_block, True, key=fits_device), blocks - 1)]
            # The larger shares are there to fall back on after an OOM.
            yield from (saving(counts[-1], share) for share in sorted({least, *SHARES[1:]}))

    def _may_take(self, path: FastPath) -> bool:
        return self.device_spec.is_gpu and path not in self.device_spec.failed_paths

    def _fused_choices(self, plan: ExecutionPlan) -> list[bool]:
        asked, workload = self._asked.fused_backward, self.workload
        if asked != "auto":
            return [asked] if plan.strategy == "single" or not asked else []
        is_possible = plan.strategy == "single" and OPTIMIZERS[workload.job.train.optimizer].per_tensor
        # It holds all of a step's examples at once, so smaller micro-batches would save nothing.
        saves = workload.is_full_fine_tune and plan.micro_batch == workload.examples_per_device
        has_failed = "fused_backward" in self.device_spec.failed_paths
        return [False, True] if is_possible and saves and not has_failed else [False]

    def _compile_choices(self, plan: ExecutionPlan) -> list[bool]:
        # Hooks that gather weights, and peft's DoRA, LoHa and LoKr, break a block into graphs too small to gain.
        is_one_graph = not plan.shards_weights
        is_one_graph = is_one_graph and (plan.fused_adapters or self.workload.job.method.kind in ("lora", "full"))
        gains = self._may_take("compile") and is_one_graph
        return _choices(self._asked.compile, False, True) if gains else _choices(self._asked.compile, False)

    def _cuda_graph_choices(self, plan: ExecutionPlan) -> list[bool]:
        # A CUDA graph holds only the device's work: no tokenizer, no collective, no copy, and one loss scale.
        workload = self.workload
        needs_host = workload.job.method.text_encoder or workload.family.reads_mask or plan.base_on_host
        needs_host = needs_host or (plan.keeps_packed and (workload.packed_bits or 8) < 8)  # GGUF's kernels copy.
        is_possible = plan.strategy == "single" and plan.precision != "fp16" and not needs_host
        is_possible = is_possible and workload.job.train.weights != "bf16"  # Its gradients share one fp32 buffer.
        has_room = not workload.is_full_fine_tune and workload.buckets <= MOST_GRAPHS
        is_allowed = self._may_take("cuda_graphs") and self._asked.compile is not False
        return [False, True] if is_possible and has_room and is_allowed else [False]


def best_planner(workload: Workload, device_specs: Sequence[DeviceSpec]) -> Planner:
    """Returns the planner of the device on which the job fits and is the fastest. A CPU counts only without a GPU."""

    def rank(planner: Planner) -> tuple[int, float]:
        return (0, planner.best.step_seconds) if planner.has_room else (1, -planner.device_spec.memory)

    gpus = [device_spec for device_spec in device_specs if device_spec.is_gpu]
    return min((Planner(workload, device_spec) for device_spec in dict.fromkeys(gpus or device_specs)), key=rank)
