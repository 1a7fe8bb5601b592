"""Finds out from a UNet's weights whether it predicts epsilon or v, since many files do not say, or say it wrongly."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from diffusers import DDPMScheduler
from torch import Tensor
from torch.nn.functional import avg_pool2d

from tinct_core.engine.model.family import Conditioning, Family
from tinct_core.engine.model.noise import Diffusion
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.runtime.device import release_memory
from tinct_core.engine.runtime.rng import generator, normal
from tinct_core.engine.training.probing import ProbeInputs, keep_in_manifest
from tinct_core.models.source import Prediction
from tinct_core.system.errors import Refusal

log = logging.getLogger(__name__)

LATENT_SIDE = 64
"""Larger latents are cropped to this size, so that the probe needs less VRAM than a step."""
LOW_NOISE, HIGH_NOISE = 0.25, 0.95
"""The probe's timesteps, as fractions of the schedule. They work with or without zero terminal SNR."""
PLAINLY_EPSILON = 0.1
"""An error as epsilon at high noise that ends the probe at once. A model that predicts v cannot get much below 0.8."""


class Errors(NamedTuple):
    """The output's errors as epsilon and as v, relative to the target's variance. Random weights give about 1.

    Those that were not measured are NaN.
    """

    epsilon_at_low_noise: float
    v_at_low_noise: float
    epsilon_at_high_noise: float

    @property
    def prediction(self) -> Prediction | None:
        """The prediction type that fits these errors, if one does.

        At high noise the input is nearly all epsilon, so a model that predicts it is nearly exact. A model that
        predicts v must guess the picture there, so it shows that it has learned only at low noise. There v is
        close to epsilon, so the output must also move away from epsilon as the noise grows.
        """
        if self.epsilon_at_high_noise < 0.2:
            return "epsilon"
        if self.v_at_low_noise < 0.8 and self.epsilon_at_high_noise > self.epsilon_at_low_noise + 0.1:
            return "v_prediction"
        return None


def resolve_prediction(context: RankContext) -> RankContext:
    """Probes the base model if the run has no checkpoint yet. Returns a context with rank 0's prediction type."""
    run, peers, base = context.run, context.peers, context.model.base
    # Runs whose manifest is older than format 3 began without the probe, and must resume as they began.
    is_due = base.prediction is not None and run.manifest.format >= 3 and not run.newest_checkpoint()
    answer = base.prediction, base.zero_terminal_snr
    if peers.broadcast(is_due) and (errors := _probe(context)):
        answer = _correction(context, errors) or answer
    prediction, zero_terminal_snr = peers.broadcast(answer)
    resolved = base.model_copy(update={"prediction": prediction, "zero_terminal_snr": zero_terminal_snr})
    keep_in_manifest(context, base=resolved)
    return replace(context, model=replace(context.model, base=resolved))


def _probe(context: RankContext) -> Errors | None:
    """Measures on a few of the run's pictures. Ranks other than 0 get None."""
    inputs = ProbeInputs(context)
    if not context.peers.is_first:
        return None
    family = inputs.model.load_for_inference([inputs.model.base.entry.denoiser], inputs.device, torch.float32)
    measured: list[Errors] = []
    for view in inputs.views:
        errors = measure(family, inputs.latents(view, LATENT_SIDE).to(inputs.device), inputs.conditioning(view))
        if errors.epsilon_at_high_noise < PLAINLY_EPSILON:
            measured = [errors]
            break
        measured.append(errors)
    del family
    release_memory()
    return Errors(*torch.tensor(measured).mean(0).tolist())


@torch.no_grad()
def measure(family: Family, clean: Tensor, conditioning: Conditioning) -> Errors:
    """Noises one picture's latents, `[C, H, W]`, and compares the denoiser's output with epsilon and with v."""
    scheduler = DDPMScheduler.from_config(family.pipeline.scheduler.config, rescale_betas_zero_snr=False)
    process = Diffusion(tuple(scheduler.alphas_cumprod.tolist()), predicts_velocity=True)
    # No model can tell fine texture from noise, so with it a picture of grass would fit neither type.
    clean = avg_pool2d(clean, 3, stride=1, padding=1, count_include_pad=False)
    noise = normal(generator("prediction"), clean.shape).to(clean.device)

    def predict_at(quantile: float) -> tuple[Tensor, Tensor]:
        noised = process.at(process.timestep_at(quantile, clean.shape), clean, noise)
        timesteps = torch.tensor([noised.timestep], dtype=torch.float32, device=clean.device)
        return family.predict(noised.latents[None], timesteps, conditioning)[0], noised.target

    if (at_high_noise := _error(predict_at(HIGH_NOISE)[0], noise)) < PLAINLY_EPSILON:
        return Errors(math.nan, math.nan, at_high_noise)
    low, velocity = predict_at(LOW_NOISE)
    return Errors(_error(low, noise), _error(low, velocity), at_high_noise)


def _error(output: Tensor, target: Tensor) -> float:
    """Returns the relative squared error without each channel's mean, which random weights can hit by luck."""
    return float((output - target).var((1, 2)).sum() / target.var((1, 2)).sum())


def _correction(context: RankContext, errors: Errors) -> tuple[Prediction, bool | None] | None:
    """Returns the prediction type and `zero_terminal_snr`, if the weights show another type than the base model states.

    Refuses a job that itself sets the other type.
    """
    base, options, found = context.model.base, context.model.options, errors.prediction
    label = base.source.label
    figures = ", ".join(f"{name}={error:.4f}" for name, error in errors._asdict().items() if not math.isnan(error))
    log.info("Prediction: %s fits the weights (%s).", found or "neither kind", figures, extra={"console": False})
    if found is None or found == base.prediction:
        return None
    if options.prediction != "auto":
        cause = f"is {options.prediction}, but the weights of {label} show {found}"
        raise Refusal.of("model.prediction", f"{cause}; remove it, or choose another base. Nothing was trained")
    # A file's marker of zero terminal SNR is dropped with its marker of v-prediction, since epsilon cannot work so.
    zero_terminal_snr = base.zero_terminal_snr and (found == "v_prediction" or options.zero_terminal_snr is True)
    setting = f"model.zero_terminal_snr = {str(zero_terminal_snr).lower()}"
    log.info("The weights of %s show %s, so it trains as that, with %s.", label, found, setting)
    return found, zero_terminal_snr
