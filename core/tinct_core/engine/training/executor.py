"""Carries out an execution plan's forward and backward passes, and falls back to another plan when they fail.

This keeps the fast paths (torch.compile, CUDA graphs) and the recovery from OOM out of the training step.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from tinct_core.engine.data.batches import Batches
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.parallel.strategy import Strategy
from tinct_core.engine.runtime.device import release_memory
from tinct_core.engine.runtime.outcome import FallbackLimits, RestartRequired, first_line
from tinct_core.engine.speed import compiling
from tinct_core.engine.speed.cuda_graphs import CaptureFailed, GraphedPasses
from tinct_core.engine.speed.gradient_checkpointing import apply_gradient_checkpointing
from tinct_core.engine.training.fallback import FallbackPolicy

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class PlanExecutor:
    """Runs passes in the way that the fallback policy's current plan says."""

    def __init__(self, context: RankContext, fallback: FallbackPolicy, strategy: Strategy, batches: Batches) -> None:
        self._context, self.fallback, self.strategy, self.batches = context, fallback, strategy, batches
        self._compiled: list[compiling.CompiledBlocks] = []
        self._apply_plan()

    def _apply_plan(self) -> None:
        """Sets up the parts of the plan that can change without reloading the model, and reports the plan."""
        context, plan, training_module = self._context, self.fallback.plan, self.strategy.training_module
        workload = self.fallback.planner.workload
        all_blocks = plan.recomputed_blocks == len(workload.checkpointable_blocks)
        apply_gradient_checkpointing(training_module, blocks=None if all_blocks else plan.recomputed_blocks)
        if plan.compile and not self._compiled:
            shapes_vary = workload.buckets > 1 or workload.pads_captions
            self._compiled = [
                compiling.CompiledBlocks(denoiser, context.cache, shapes_vary=shapes_vary)
                for denoiser in training_module.denoisers()
            ]
        for blocks in self._compiled:
            blocks.is_on = plan.compile
        self._graphs = GraphedPasses(training_module) if plan.cuda_graphs else None
        self._needs_trial = self.fallback.planner.device_spec.is_gpu  # A CPU cannot report that its memory ran out.
        context.reporter.report(
            **plan.model_dump(exclude={"strategy", "offload", "precision"}),
            gradient_checkpointing=bool(plan.recomputed_blocks),
            predicted_memory=self.fallback.candidate.footprint.device,
        )

    def forward_backward(self, batch: Batch, loss_scale: float, *, last: bool) -> Tensor:
        """Does what `Strategy.backward` does, through a CUDA graph if the plan uses them."""
        return (self._graphs or self.strategy).backward(batch, loss_scale, last=last)

    def step(self, learning_rates: Mapping[str, float], loss_scale: float) -> Tensor | float:
        """Does what `Strategy.step` does. If that fails, some weights may have changed, so the run must restart."""
        try:
            return self.strategy.step(learning_rates, loss_scale)
        except Exception as error:
            if (remedy := self._remedy_for(error)) is None:
                raise
            limits, cause = remedy
            raise RestartRequired(self.fallback.announcement(limits, cause), limits) from error

    def with_fallbacks(self, passes: Callable[[int, float], Result], step: int, loss_scale: float) -> Result:
        """Returns `passes(step, loss_scale)`. After OOM or a failed fast path, it retries with the next plan.

        Raises `RestartRequired` if the next plan cannot be adopted in place.
        """
        while True:
            try:
                if self._needs_trial:
                    self._try_largest_batch(loss_scale)
                result = passes(step, loss_scale)
            except Exception as error:
                if (remedy := self._remedy_for(error)) is None:
                    raise
            else:
                self._needs_trial = False
                return result
            limits, cause = remedy
            self._fall_back(limits, f"{cause} at step {step}")  # Not in the handler, whose traceback holds the tensors.

    def _try_largest_batch(self, loss_scale: float) -> None:
        """Runs the run's largest micro-batch, so that a plan that does not fit fails now and not hours later.

        Its loss has the weight zero, so the gradients do not change and no strategy has to undo the pass.
        """
        largest = replace(self.batches.examples.largest(self._context.run.steps), weight=0.0)
        batch = self.batches.collate([largest] * self.fallback.plan.micro_batch)
        self.forward_backward(batch, loss_scale, last=False)

    def _remedy_for(self, error: Exception) -> tuple[FallbackLimits, str] | None:
        """Returns the limits that avoid the error, and its cause in words. Returns None if nothing would help."""
        fallback = self.fallback
        if remedy := fallback.after_oom(error):
            return remedy
        if isinstance(error, CaptureFailed):
            return fallback.without("cuda_graphs"), f"No CUDA graph could be made ({first_line(error)})"
        if isinstance(error, compiling.ERRORS) and fallback.plan.compile:
            log.info("The compiler's error:", exc_info=error, extra={"console": False})
            cause = first_line(getattr(error, "inner_exception", error))  # The outer error only names the backend.
            return fallback.without("compile"), f"Compiling failed ({cause})"
        return None

    def _fall_back(self, limits: FallbackLimits, cause: str) -> None:
        """Drops the failed step's gradients, and adopts the plan for `limits`."""
        fallback, strategy = self.fallback, self.strategy
        plan, message = fallback.candidate_within(limits).plan, fallback.announcement(limits, cause)
        if strategy.recovers_from_errors:
            strategy.optimizer.zero_grad()
            self._graphs = None
            release_memory()
        if not (strategy.recovers_from_errors and plan.loads_like(fallback.plan)):
            raise RestartRequired(message, limits, can_save=strategy.recovers_from_errors)
        log.warning("%s", message)
        fallback.adopt(limits)
        self._apply_plan()
