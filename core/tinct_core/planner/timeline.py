"""Predicts the time of a whole job, by stage. The constants here are assumed, and not measured on the machine."""

import math
from dataclasses import replace
from typing import Literal

from tinct_core.config.job import SHEET_PROMPTS
from tinct_core.families.entry import Sampling
from tinct_core.planner.disk import weights_of_an_export
from tinct_core.planner.execution_plan import ExecutionPlan
from tinct_core.planner.search import Planner
from tinct_core.planner.step_time import StepTimeModel

Stage = Literal["loading", "class pictures", "encoding", "compiling", "training", "validation", "previews", "export"]

SECONDS_TO_START = 4
"""Forking the warm engine, starting CUDA and building the models. The libraries are imported beforehand."""
DISK_BYTES_A_SECOND = 1e9
FLOPS_TO_ENCODE_A_PIXEL, FLOPS_TO_DECODE_A_PIXEL = 4.3e6, 9.6e6
"""These are of Stable Diffusion's VAE. The other families' VAEs are of about its size."""
PASSES_TO_VERIFY, TOKENS_TO_VERIFY = 4, 80
"""About so many tokens of the probe go through each weight."""
VALIDATION_TIMESTEPS = 5
SECONDS_TO_SCORE = 0.2
"""What the scorers take for a preview, on a few CPU cores."""


class Timeline:
    """Predicts each stage of a job that runs with one execution plan, and finds nothing in the cache."""

    def __init__(self, planner: Planner, plan: ExecutionPlan) -> None:
        self._planner, self._plan = planner, plan
        self._workload, self._step_time = planner.workload, planner.step_time

    def stages(self) -> dict[Stage, float]:
        """Returns the seconds of each stage that the job has, in their order."""
        job = self._workload.job
        sampling = Sampling(job.samples.guidance, job.samples.steps)
        rounds = math.ceil(self._workload.steps / job.samples.every) + 1  # One comes before the first step.
        stages = self.without_previews()
        export = stages.pop("export")
        previews = rounds * self.seconds_of_a_round(job.preview_size, sampling)
        stages |= {"previews": previews + self.seconds_of_the_sheet(job.preview_size, sampling), "export": export}
        return {stage: seconds for stage, seconds in stages.items() if seconds}

    def without_previews(self) -> dict[Stage, float]:
        workload, step_time, plan = self._workload, self._step_time, self._plan
        job, work = workload.job, workload.preparation
        ranks = job.hardware.world_size
        reading = 2 * (workload.weights + work.encoder_weights) / DISK_BYTES_A_SECOND
        drawing = work.class_pictures and self.seconds_to_draw(1, (job.side, job.side), work.class_sampling)
        tokens = work.captions * max(workload.family.caption_tokens)
        encoding = step_time.compute_seconds(FLOPS_TO_ENCODE_A_PIXEL * work.pixels_to_encode, "fp32")
        encoding += step_time.compute_seconds(2 * work.encoder_weights * tokens, plan.precision)
        validations = math.ceil(workload.steps / job.validation.every) + 1 if job.validation else 0
        validating = step_time.inference_seconds(plan, 1, VALIDATION_TIMESTEPS * work.held_out)
        return {
            # The check for outliers reads the model once more.
            "loading": SECONDS_TO_START + reading * (2 if job.model.quantize == "w8a8" else 1),
            "class pictures": work.class_pictures * drawing / job.hardware.devices,
            "encoding": encoding / ranks,
            "compiling": step_time.compile_seconds(plan),
            "training": workload.steps * step_time.step_seconds(plan),
            "validation": validations * validating / ranks,
            "export": self._seconds_to_export(),
        }

    def _seconds_to_export(self) -> float:
        """Verification reads the base for the trained weights and again for the file, and runs it on a few tokens."""
        workload, job = self._workload, self._workload.job
        moved = 2 * 2 * workload.weights
        if workload.is_full_fine_tune:  # The checkpoint is read for each use, and the export is written and read.
            others = workload.preparation.encoder_weights
            exported = weights_of_an_export(job, workload.family, denoiser=workload.denoiser.weights, others=others)
            moved += 2 * 2 * exported + 2 * 4 * workload.weights
        flops = PASSES_TO_VERIFY * 2 * workload.weights * TOKENS_TO_VERIFY
        return moved / DISK_BYTES_A_SECOND + self._step_time.compute_seconds(flops, "fp32")

    def seconds_of_a_round(self, size: tuple[int, int], sampling: Sampling) -> float:
        """Predicts the time to draw and score one round of previews, with the class prompts and on all of its seeds."""
        samples = self._workload.job.samples
        pictures = len(samples.prompts) + len(samples.class_prompts or ()) if samples.prompts else 0
        drawing = self.seconds_to_draw(pictures, size, sampling)
        return samples.seeds * (drawing + pictures * SECONDS_TO_SCORE) if samples.has_scorer else drawing

    def seconds_of_the_sheet(self, size: tuple[int, int], sampling: Sampling) -> float:
        """Predicts the time to load the recommended checkpoint and draw it at other strengths."""
        samples = self._workload.job.samples
        if not (samples.prompts and samples.strengths and samples.has_scorer):
            return 0
        drawing = self.seconds_to_draw(len(samples.prompts[:SHEET_PROMPTS]), size, sampling)
        return 2 * self._workload.weights / DISK_BYTES_A_SECOND + len(samples.strengths) * drawing

    def seconds_to_draw(self, pictures: int, size: tuple[int, int], sampling: Sampling) -> float:
        """Predicts the time to generate one batch of pictures, from noise to pixels."""
        if not pictures:
            return 0
        workload, pixels = self._workload, math.prod(size)
        step_time = StepTimeModel(replace(workload, pixels=pixels), self._planner.device_spec, self._planner.memory)
        passes = sampling.steps * workload.family.passes_per_step(sampling.guidance, workload.distilled)
        denoising = step_time.inference_seconds(self._plan, pictures, passes)
        return denoising + step_time.compute_seconds(FLOPS_TO_DECODE_A_PIXEL * pictures * pixels, "fp32")
