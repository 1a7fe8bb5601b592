"""Previews on fixed seeds, so that steps can be compared. One that fails is recorded, and training goes on."""

import logging
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from tinct_core.engine.cache import TextCache
from tinct_core.engine.context import Context
from tinct_core.engine.hardware import release_memory
from tinct_core.engine.outcome import StartAgain
from tinct_core.engine.sampling import decode, denoise
from tinct_core.engine.scoring import Scorer
from tinct_core.engine.trainee import Trainee
from tinct_core.runs import Report

log = logging.getLogger(__name__)


@dataclass
class Previews:
    context: Context
    trainee: Trainee
    text: TextCache
    sharded: bool = False
    """If so, no rank can run the model without the others."""

    def __post_init__(self) -> None:
        self._scorer = Scorer(self.context)

    def are_due(self, step: int) -> bool:
        run = self.context.run
        return bool(run.job.samples.prompts) and (step % run.job.samples.every == 0 or step == run.steps)

    def draw(self, step: int) -> bool:
        """Returns, on every rank, whether this step is now the recommended one."""
        context = self.context
        try:
            if not context.retreat.previews:
                context.reporter.preview_failed(step)
            elif context.peers.is_first or self.sharded:
                self._scorer.score(step, self.save(step))
        except StartAgain:
            raise
        except Exception:
            log.exception("The preview at step %d failed; training goes on.", step)
            context.reporter.preview_failed(step)
        release_memory()
        context.peers.barrier()
        return context.peers.share(context.peers.is_first and context.run.read(Report).recommended == step)

    @torch.no_grad()
    def _denoise_all(self, step: int) -> list[Tensor]:
        prompts, retreat = self.context.run.job.samples.prompts, self.context.retreat
        try:
            return [self.trainee(partial(self._denoise, *each)) for each in enumerate(prompts)]
        except Exception as error:
            if not self.sharded:
                raise
            # The others are waiting for this rank's shards, in the middle of the model.
            message = f"The preview at step {step} failed, so no more are drawn."
            raise StartAgain(message, retreat.model_copy(update={"previews": False})) from error

    def _denoise(self, index: int, prompt: str) -> Tensor:
        job, family, device = self.context.run.job, self.trainee.family, self.context.device
        with device.autocast():
            text = self.trainee.conditioning([prompt, ""], self.text.get([prompt, ""]))
        denoiser, samples = family.part(self.context.model.base.entry.denoiser), job.samples
        with denoiser.register_forward_hook(lambda *_: self.context.reporter.show_life()):
            return denoise(
                family, text, device, job.side, steps=samples.steps, guidance=samples.guidance, seed=job.seed + index
            )

    def save(self, step: int) -> list[Image.Image]:
        """Only the first rank has pictures."""
        drawn, pictures = self._denoise_all(step), []
        for index, latents in enumerate(drawn if self.context.peers.is_first else ()):
            pictures.append(decode(self.trainee.family, latents))
            self.context.reporter.preview(step, index, pictures[-1])
        return pictures
