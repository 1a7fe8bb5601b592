"""One update of the weights. It depends on the recipe and the step alone, so it can be tried again."""

import logging
import math
import time
from collections.abc import Iterable

import torch

from tinct_core.engine.batches import Batches, Example, micro_batches
from tinct_core.engine.checkpoint import Checkpoint, Counters, TrainingState
from tinct_core.engine.hardware import MemoryPlan, release_memory
from tinct_core.engine.optimizers import rate_factor
from tinct_core.engine.parallel.single import SingleDevice
from tinct_core.engine.progress import Metrics, Reporter
from tinct_core.engine.trainee import Trainee
from tinct_core.errors import Failure
from tinct_core.recipe import learning_rates
from tinct_core.runs import Run

log = logging.getLogger(__name__)

MAX_OVERFLOWS = 20
STEPS_TO_DOUBLE_SCALE = 2000


class Updater:
    def __init__(
        self, run: Run, trainee: Trainee, batches: Batches, reporter: Reporter, checkpoint: Checkpoint | None
    ) -> None:
        self._options, self._steps = run.job.train, run.steps
        self._trainee, self._batches, self._reporter = trainee, batches, reporter
        self._rates = learning_rates(run.job, run.manifest.base)
        self._scaled = trainee.device.precision == "fp16"
        self._counters = checkpoint.counters if checkpoint else Counters()
        self._strategy = SingleDevice(trainee, self._options, checkpoint)
        self._use(MemoryPlan.first(run.job, trainee.device))
        reporter.report(strategy=self._strategy.name, world_size=self._strategy.world_size)

    def update(self, step: int) -> Metrics:
        started = time.perf_counter()
        examples = self._batches.examples(step)
        for _ in range(MAX_OVERFLOWS + 1):
            scale = self._counters.loss_scale if self._scaled else 1.0
            loss = self._backward(step, examples, scale)
            norms = {part: norm / scale for part, norm in self._strategy.gradient_norms().items()}
            norm = math.hypot(*norms.values())
            if math.isfinite(norm) or not self._scaled:
                break
            self._counters.loss_scale, self._counters.steps_at_scale = scale / 2, 0
        if not math.isfinite(norm):
            raise self._not_finite("gradient", step, examples)

        limit = self._options.max_grad_norm
        clipping = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
        factor = rate_factor(self._options, step, self._steps)
        self._strategy.step({part: rate * factor for part, rate in self._rates.items()}, clipping / scale)
        self._count(norms)
        self._trainee.device.synchronize()
        return Metrics(step, loss, self._options.learning_rate * factor, time.perf_counter() - started, norm)

    def state(self, step: int) -> TrainingState:
        return TrainingState(step, self._counters, self._strategy.weights(), self._strategy.optimizer_state())

    def _backward(self, step: int, examples: list[Example], scale: float) -> float:
        """Leaves the step's gradients in the model, using less memory if it must, and returns its loss."""
        while True:
            self._strategy.clear_gradients()
            groups = micro_batches(examples, self._memory.micro_batch)
            try:
                losses = torch.cat([self._strategy.backward(self._batches.collate(group), scale) for group in groups])
                break
            except torch.OutOfMemoryError:
                if (smaller := self._memory.smaller()) is None:
                    raise
            log.warning("The GPU's memory ran out at step %d; going on with %s.", step, smaller)
            self._use(smaller)
            release_memory()

        by_example = list(zip((example for group in groups for example in group), losses.tolist(), strict=True))
        if broken := [example for example, loss in by_example if not math.isfinite(loss)]:
            raise self._not_finite("loss", step, broken)
        return math.fsum(loss for _, loss in by_example)

    def _use(self, memory: MemoryPlan) -> None:
        self._memory = memory
        if memory.gradient_checkpointing:
            self._trainee.enable_gradient_checkpointing()
        self._reporter.report(micro_batch=memory.micro_batch, gradient_checkpointing=memory.gradient_checkpointing)

    def _count(self, norms: dict[str, float]) -> None:
        counters = self._counters
        counters.parts_with_gradient = sorted({*counters.parts_with_gradient, *filter(norms.get, norms)})
        if self._scaled:
            counters.steps_at_scale += 1
            if counters.steps_at_scale == STEPS_TO_DOUBLE_SCALE:
                counters.loss_scale, counters.steps_at_scale = counters.loss_scale * 2, 0

    def _not_finite(self, what: str, step: int, examples: Iterable[Example]) -> Failure:
        files = ", ".join(sorted({example.picture.file for example in examples}))
        precision = ", or set hardware.precision to bf16 or fp32" if self._scaled else ""
        return Failure(
            f"The {what} became NaN or infinite at step {step}, on {files}. "
            f"Nothing from that step was saved. Lower train.learning_rate{precision}."
        )
