"""Generates the preview pictures during training, on fixed seeds so that steps can be compared.

A preview that fails is recorded in the report, and training goes on.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from tinct_core.config.job import Samples
from tinct_core.engine.data.cache import TextCache
from tinct_core.engine.inference.sampling import decode, denoise
from tinct_core.engine.inference.scoring import Scorer, set_aside_outdated_scores
from tinct_core.engine.model.inference_setup import resident
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.runtime.device import release_memory
from tinct_core.engine.runtime.out_of_memory import is_out_of_memory
from tinct_core.engine.runtime.outcome import RestartRequired
from tinct_core.engine.runtime.signals import StopVote
from tinct_core.families.entry import Sampling
from tinct_core.planner.stage_memory import denoising_bytes, preview_batches
from tinct_core.planner.workload import Workload
from tinct_core.runs.run import Report
from tinct_core.system.host_memory import free_host_memory

log = logging.getLogger(__name__)

HEADROOM = 2**30
"""The bytes of VRAM that resident layers leave for activations: once, and again for each megapixel of a batch."""
SEED_STRIDE = 128
"""How far apart a prompt's seeds are. It is the most prompts and class prompts, so no two pictures share a seed."""


class PreviewPlan(NamedTuple):
    """How a round of previews uses memory."""

    batch_size: int
    resident: bool = False
    """Whether offloaded layers are kept on the device, as many as fit."""


def preview_plans(prompts: int) -> list[PreviewPlan]:
    """Lists the ways to generate so many previews. Each needs less memory than the one before."""
    sizes = preview_batches(prompts)
    return [PreviewPlan(sizes[0], resident=True), *map(PreviewPlan, sizes)]


def preview_captions(samples: Samples) -> list[str]:
    """Lists all that previews need encoded: the prompts, the class prompts and the negative prompt."""
    return [*samples.prompts, *samples.class_prompts, samples.negative_prompt or ""]


@dataclass
class Previews:
    """Generates, saves and scores one round of previews at a time. Every rank calls `draw`."""

    context: RankContext
    training_module: TrainingModule
    text: TextCache
    sharded: bool = False
    """Whether the weights are sharded, so that every rank must run the model. If not, only the first rank does."""

    def __post_init__(self) -> None:
        self._scorer = Scorer(self.context)
        self._plans = preview_plans(len(preview_captions(self.context.run.job.samples)) - 1)
        self._fallbacks = self.context.limits.preview_fallbacks
        """The index of the plan in use, which is the number of plans that have run out of VRAM."""

    def are_due(self, step: int) -> bool:
        run = self.context.run
        return bool(run.job.samples.prompts) and (step % run.job.samples.every == 0 or step == run.steps)

    def start(self, steps_done: int) -> bool:
        """Sets aside scores that no longer compare. Returns whether the base is then to be drawn again, as step 0."""
        context, needs_base = self.context, False
        if context.peers.is_first:
            set_aside_outdated_scores(context, steps_done)
            report, job = context.run.read(Report), context.run.job
            has_base = not job.method.is_full  # A full fine-tune has overwritten it.
            needs_base = bool(report.earlier_scores) and not report.likeness and has_base and job.samples.has_scorer
        return context.peers.broadcast(needs_base)

    def draw(self, step: int, stop: StopVote) -> bool:
        """Generates and scores the previews, unless the ranks vote to stop. Returns whether the step is recommended."""
        context = self.context
        if context.peers.is_first and context.limits.previews:
            self._scorer.load(stop.take)
        stop.wait_for_first_rank()
        prompts = self._prompts()
        for repeat in range(context.run.job.samples.seeds):
            wants_more = self._draw_once(step, prompts, repeat, stop)
            release_memory()
            stop.wait_for_first_rank()
            if not context.peers.broadcast(wants_more):
                break
        if not stop.has_passed:  # Otherwise the resumed run draws the whole round again.
            self._scorer.finish_round()
        return context.peers.broadcast(context.peers.is_first and context.run.read(Report).recommended == step)

    def generate(
        self, step: int, prompts: list[str], should_stop: Callable[[], bool] = lambda: False, repeat: int = 0
    ) -> Iterator[Image.Image]:
        """Yields the pictures, which only rank 0 gets, or none if interrupted. Each `repeat` has its own seeds."""
        seed = self.context.run.job.seed + repeat * SEED_STRIDE
        drawn = self._denoise_within_memory(step, prompts, seed, should_stop)
        for latents in drawn if self.context.peers.is_first else ():
            yield decode(self.training_module.family, latents[None])

    def _prompts(self) -> list[str]:
        """Lists the round's prompts. The class prompts are drawn only if they can be scored."""
        samples, peers = self.context.run.job.samples, self.context.peers
        if not samples.class_prompts:
            return samples.prompts
        can_score = peers.broadcast(self._scorer.can_score_bleed)
        return [*samples.prompts, *(samples.class_prompts if can_score else ())]

    def _draw_once(self, step: int, prompts: list[str], repeat: int, stop: StopVote) -> bool:
        """Draws and scores each prompt on one seed. On the first rank, returns whether a further seed is wanted."""
        context = self.context
        try:
            if not context.limits.previews:
                context.reporter.preview_failed(step)
            elif context.peers.is_first or self.sharded:
                return self._save_and_score(step, prompts, repeat, stop)
        except RestartRequired:
            raise
        except Exception:
            if repeat:
                log.exception("A further seed failed at step %d, which is scored by the earlier ones.", step)
            else:
                log.exception("The preview at step %d failed; training goes on.", step)
                context.reporter.preview_failed(step)
        return False

    def _save_and_score(self, step: int, prompts: list[str], repeat: int, stop: StopVote) -> bool:
        pictures = []
        for index, picture in enumerate(self.generate(step, prompts, stop.take, repeat)):
            if not repeat:
                self.context.reporter.preview(step, index, picture)
            pictures.append(picture)
        # A resumed run keeps the scores of its checkpoint. Others might recommend a step that was pruned since.
        if not pictures or (step and any(at.step == step for at in self.context.run.read(Report).likeness)):
            return False
        return self._scorer.score(step, pictures)

    def _denoise_within_memory(
        self, step: int, prompts: list[str], seed: int, should_stop: Callable[[], bool]
    ) -> list[Tensor]:
        """Denoises with the first plan that fits in VRAM, and keeps to that plan in later rounds."""
        while True:
            try:
                return self._denoise_all(self._within_host(self._plans[self._fallbacks]), prompts, seed, should_stop)
            except Exception as error:
                can_fall_back = is_out_of_memory(error) and self._fallbacks + 1 < len(self._plans)
                if self.sharded:  # The others are waiting for this rank's shards, in the middle of the model.
                    raise self._restart(step, with_previews=can_fall_back) from error
                if not can_fall_back:
                    raise
            self._fallbacks += 1
            log.info("Previews ran out of VRAM; drawing %d at a time.", self._plans[self._fallbacks].batch_size)
            release_memory()

    def _within_host(self, plan: PreviewPlan) -> PreviewPlan:
        """On a CPU, shrinks the batch to what is predicted to fit, since the host raises no OOM to fall back on."""
        run, device = self.context.run, self.context.device
        if device.torch_device.type != "cpu" or self.sharded or plan.batch_size == 1:
            return plan
        room = free_host_memory() / denoising_bytes(Workload.of(run.job, run.manifest), device.precision, 1)
        return plan._replace(batch_size=next((size for size in preview_batches(plan.batch_size) if size <= room), 1))

    def _restart(self, step: int, *, with_previews: bool) -> RestartRequired:
        """Builds the request that all ranks start again, with the next preview plan or with no previews."""
        changes = {"previews": with_previews, "preview_fallbacks": self._fallbacks + with_previews}
        cause = "ran out of VRAM, and is drawn with less" if with_previews else "failed, so no more are drawn"
        return RestartRequired(f"The preview at step {step} {cause}.", self.context.limits.model_copy(update=changes))

    @torch.no_grad()
    def _denoise_all(
        self, plan: PreviewPlan, prompts: list[str], seed: int, should_stop: Callable[[], bool]
    ) -> list[Tensor]:
        """Returns each prompt's latents, `[C, ...]`, or none at all if it was stopped."""
        module, job, device = self.training_module, self.context.run.job, self.context.device
        negative = preview_captions(job.samples)[-1]
        sampling = Sampling(guidance=job.samples.guidance, steps=job.samples.steps)

        def denoise_batch(first: int) -> Tensor:
            captions = [*prompts[first : first + plan.batch_size], negative]
            with device.autocast():
                text = module.conditioning(captions, self.text.get(captions))
            return denoise(module.family, text, device, job.preview_size, sampling, seed + first, should_stop)

        if should_stop():
            return []
        headroom = HEADROOM * (1 + plan.batch_size * math.prod(job.preview_size) / 2**20)
        drawn: list[Tensor] = []
        with ExitStack() as stack:
            for denoiser in module.denoisers():
                stack.enter_context(denoiser.register_forward_hook(lambda *_: self.context.reporter.heartbeat()))
                if plan.resident:
                    stack.enter_context(resident(denoiser, device.torch_device, headroom))
            for first in range(0, len(prompts), plan.batch_size):
                drawn.extend(module.run_inference(partial(denoise_batch, first)))
                if should_stop():
                    return []
        return drawn
