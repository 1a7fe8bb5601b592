"""One training step, from its examples to its metrics. Start reading at `Trainer.train_step`.

A step depends only on the recipe, the weights and its number, so it can be repeated after a failure, and it gives the
same update on any number of ranks and at any micro-batch size.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor

from tinct_core.config.optimizers import OPTIMIZERS, learning_rates
from tinct_core.engine.checkpoint.state import Checkpoint, TrainingState
from tinct_core.engine.data.batches import micro_batches
from tinct_core.engine.data.examples import Example
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.optim.ema import ema_decay_at, register_ema, swap_with_ema
from tinct_core.engine.optim.optimizers import group_scalars, restore_group_scalars, watch_gradients
from tinct_core.engine.optim.schedule_free import register_schedule_free
from tinct_core.engine.optim.schedules import lr_factor
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.parallel.strategy import Layout
from tinct_core.engine.reporting.reporter import Metrics
from tinct_core.engine.training.executor import PlanExecutor
from tinct_core.runs.checkpoint_index import Counters
from tinct_core.system.errors import Failure

MAX_OVERFLOWS = 20
"""How often one fp16 step may be repeated at half the loss scale."""
STEPS_TO_DOUBLE_SCALE = 2000

MicroBatch = tuple[list[Example], Batch]
"""The examples of one forward pass, and their tensors."""


class Trainer:
    """Takes training steps on one rank. Every rank makes the same calls in the same order."""

    def __init__(self, context: RankContext, executor: PlanExecutor, checkpoint: Checkpoint | None) -> None:
        job, optimizer = context.run.job, executor.strategy.optimizer
        self._context, self._executor = context, executor
        self._strategy, self._examples = executor.strategy, executor.batches.examples
        self._peak_lrs = learning_rates(job, context.model.base.entry)
        self._scales_loss = context.device.precision == "fp16"
        self._counters = checkpoint.counters if checkpoint else Counters()
        self._had_gradient = watch_gradients(optimizer, self._counters.parts_with_gradient)
        restore_group_scalars(optimizer, self._counters.optimizer_groups)
        self._layout_is_confirmed = False
        self._step = 0
        if job.train.ema_decay:
            register_ema(optimizer, lambda: ema_decay_at(job.train, self._step))
        if is_schedule_free := OPTIMIZERS[job.train.optimizer].averages:
            register_schedule_free(optimizer, lambda: self._step)
        self._has_average = is_schedule_free or job.train.ema_decay > 0
        self._prefetched: dict[int, list[MicroBatch]] = {}

    def train_step(self, step: int) -> Metrics:
        """Updates the weights once. Steps are counted from 1."""
        started, run = time.perf_counter(), self._context.run
        self._step = step  # The averages of the weights depend on it.
        self._strategy.training_module.adapter_dropout.draw(step)
        factor = lr_factor(run.job.train, step, run.steps)
        lrs = {component: peak * factor for component, peak in self._peak_lrs.items()}

        for _ in range(MAX_OVERFLOWS + 1):
            loss_scale = self._counters.loss_scale if self._scales_loss else 1.0

            # Run this rank's share of the step's examples forward and backward, one micro-batch at a time.
            examples, losses = self._executor.with_fallbacks(self._forward_backward, step, loss_scale)
            self._confirm_layout()

            # Unscale and clip the gradients, and step the optimizer. After an fp16 overflow this only clears them.
            pending_norm = self._executor.step(lrs, loss_scale)

            # The device is still busy, so load the next step's batches before waiting for this step's results.
            if step < run.steps:
                self._prefetched = {step + 1: list(self._micro_batches(self._examples.at(step + 1)))}
            loss, grad_norm = self._reduce_loss(step, examples, losses), float(pending_norm)

            # An fp16 step that overflowed is repeated, not skipped, so that its examples are still learned from.
            if math.isfinite(grad_norm) or not self._scales_loss:
                break
            self._counters.loss_scale, self._counters.steps_at_scale = loss_scale / 2, 0

        if not math.isfinite(grad_norm):
            raise self._not_finite("gradient", step, self._examples.at(step))
        if self._scales_loss:
            self._grow_loss_scale()
        memory = self._context.device.memory_in_use(with_graphs=self._executor.fallback.plan.cuda_graphs)
        seconds = time.perf_counter() - started
        return Metrics(step, loss, run.job.train.learning_rate * factor, seconds, grad_norm, memory)

    def _forward_backward(self, step: int, loss_scale: float) -> tuple[list[Example], Tensor]:
        """Accumulates the step's gradients. Returns this rank's examples and their losses, still on the device."""
        share = self._prefetched.pop(step, None) or list(self._micro_batches(self._examples.at(step)))
        losses = [self._executor.forward_backward(batch, loss_scale, last=batch is share[-1][1]) for _, batch in share]
        return [example for group, _ in share for example in group], torch.cat(losses)

    def _micro_batches(self, examples: Sequence[Example]) -> Iterator[MicroBatch]:
        """Loads this rank's share of the examples, in micro-batches of the plan's size.

        Under output preservation each is followed by its twin, except in validation. A twin runs the denoiser twice,
        and sharded weights are gathered for each run, so all ranks must come to their twins at the same time.
        """
        peers = self._context.peers
        has_twins = self._context.run.job.preserves_output and examples[0].quantile is None
        for group in micro_batches(examples, self._executor.fallback.plan.micro_batch, peers.rank, peers.size):
            for each in [group, list(map(self._examples.preserving, group))] if has_twins else [group]:
                yield each, self._executor.batches.collate(each).map(self._context.device.pinned)

    def _reduce_loss(self, step: int, examples: list[Example], losses: Tensor) -> float:
        """Sums the losses of all ranks. Reading them is the one time in a step that the host waits for the device.

        The losses are gathered by example, so any layout gives the same sum, and a NaN can be traced to its picture.
        """
        by_slot = [0.0] * self._context.run.job.examples_per_step
        for example, loss in zip(examples, losses.tolist(), strict=True):
            by_slot[example.slot] += loss
        by_slot = self._context.peers.all_reduce(by_slot)
        if not all(map(math.isfinite, by_slot)):
            culprits = [example for example in self._examples.at(step) if not math.isfinite(by_slot[example.slot])]
            raise self._not_finite("loss", step, culprits)
        return math.fsum(by_slot)

    def _confirm_layout(self) -> None:
        """Checks once, before the first update, that the libraries did not silently set up something else."""
        if self._layout_is_confirmed:
            return
        plan, device = self._executor.fallback.plan, self._context.device
        asked = Layout(plan.strategy, self._context.run.job.hardware.world_size, plan.offload, device.precision)
        observed = self._strategy.observed_layout()
        self._context.reporter.report(device=device.name, **observed._asdict())
        if observed != asked:
            cause = f"The job asked for {asked}, but the libraries set up {observed}. Nothing was trained."
            raise Failure(cause, "hardware")
        self._layout_is_confirmed = True

    def _grow_loss_scale(self) -> None:
        """Doubles the loss scale after enough steps without an overflow."""
        counters = self._counters
        counters.steps_at_scale += 1
        if counters.steps_at_scale == STEPS_TO_DOUBLE_SCALE:
            counters.loss_scale, counters.steps_at_scale = counters.loss_scale * 2, 0

    def _not_finite(self, what: str, step: int, examples: Iterable[Example]) -> Failure:
        files = ", ".join(sorted({example.picture.file for example in examples}))
        precision = ", or set hardware.precision to bf16 or fp32" if self._scales_loss else ""
        return Failure(
            f"The {what} became NaN or infinite at step {step}, on {files}. "
            f"Nothing from that step was saved. Train a new run with a lower learning rate{precision}.",
            "nan_in_fp16" if self._scales_loss else "nan",
        )

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example]) -> float:
        """Returns the examples' weighted loss, summed over all ranks, without training on them."""
        losses = [self._strategy.training_module(batch) for _, batch in self._micro_batches(examples)]
        return self._context.peers.all_reduce([math.fsum(torch.cat(losses).tolist())])[0]

    def state(self, step: int) -> TrainingState:
        """Returns all that a checkpoint after `step` holds. Its tensors are gathered as they are read."""
        # A rank that holds a shard sees only that shard's gradients.
        votes = self._context.peers.all_reduce([component in self._had_gradient for component in self._peak_lrs])
        self._counters.parts_with_gradient = sorted(compress(self._peak_lrs, votes))
        self._counters.optimizer_groups = group_scalars(self._strategy.optimizer)
        return TrainingState(step, self._counters, self._strategy.weights(), self._strategy.optimizer_state())

    @contextmanager
    def exported_weights(self) -> Iterator[None]:
        """Makes the model compute with the weights that an export would hold: their average, if the run keeps one."""
        self._swap_with_ema()
        yield  # There is no `finally`: after an error this rank ends, and must not wait for the others in a gather.
        self._swap_with_ema()

    def _swap_with_ema(self) -> None:
        if self._has_average and self._strategy.optimizer.state:
            swap_with_ema(self._strategy.optimizer)
            self._strategy.refresh()
