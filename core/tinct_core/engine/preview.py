"""Previews on fixed seeds, so that steps can be compared."""

import logging
from dataclasses import dataclass

import torch

from tinct_core.engine.cache import TextCache
from tinct_core.engine.hardware import release_memory
from tinct_core.engine.progress import Reporter
from tinct_core.engine.sampling import draw
from tinct_core.engine.trainee import Trainee
from tinct_core.files import atomic_file
from tinct_core.runs import Run

log = logging.getLogger(__name__)


@dataclass
class Previews:
    run: Run
    trainee: Trainee
    text: TextCache | None
    reporter: Reporter

    def draw_if_due(self, step: int) -> None:
        """A preview that fails is recorded, and training goes on."""
        samples = self.run.job.samples
        if not samples.prompts or (step % samples.every and step != self.run.steps):
            return
        try:
            for index, prompt in enumerate(samples.prompts):
                self._draw(step, index, prompt)
        except Exception:
            log.exception("The preview at step %d failed; training goes on.", step)
            self.reporter.preview_failed(step)
        release_memory()

    @torch.no_grad()
    def _draw(self, step: int, index: int, prompt: str) -> None:
        job, family, device = self.run.job, self.trainee.family, self.trainee.device
        with device.autocast():
            text = self.text.get([prompt, ""]) if self.text else family.encode_text([prompt, ""])
        picture = draw(
            family,
            text,
            device,
            size=job.train.resolution,
            steps=job.samples.steps,
            guidance=job.samples.guidance,
            seed=job.seed + index,
        )
        with atomic_file(self.run.samples / f"step-{step:06d}-{index:02d}.png") as partial:
            picture.save(partial, "PNG")
