"""Decides, before a `w8a8` run's first step, which layers have outliers and so keep only their weights in int8."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from tinct_core.engine.model.inference_setup import prepare_for_inference
from tinct_core.engine.model.noise import Noised
from tinct_core.engine.model.outliers import Errors, measure_errors
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.runtime.device import release_memory
from tinct_core.engine.runtime.rng import generator, normal
from tinct_core.engine.training.probing import ProbeInputs, keep_in_manifest
from tinct_core.system.wording import counted

log = logging.getLogger(__name__)

LATENT_SIDE = 32
"""Larger latents are cropped to this size, so that the check needs less VRAM than a step."""
QUANTILES = (0.2, 0.9)
"""The timesteps of the two examples, as quantiles of those that the job trains on."""


def resolve_outlier_layers(context: RankContext) -> None:
    """Gives a `w8a8` run's manifest rank 0's `outlier_layers`. They are measured once, and then never change."""
    run, peers = context.run, context.peers
    if run.job.model.quantize != "w8a8":
        return
    layers = run.manifest.outlier_layers
    if peers.broadcast(layers is None):
        inputs = ProbeInputs(context)
        if peers.is_first:
            layers = _outlier_layers(_measure(context, inputs))
            release_memory()
    keep_in_manifest(context, outlier_layers=peers.broadcast(layers))


def _measure(context: RankContext, inputs: ProbeInputs) -> dict[str, Errors]:
    """Runs one batch through the base. Its blocks stay mapped from their files, so this fits wherever a step does."""
    model, device = inputs.model, inputs.device
    family = model.load({name: model.stored_dtype(name) for name in model.base.entry.denoisers})
    denoisers: dict[str, Any] = {name: family.component(name) for name in model.base.entry.denoisers}
    for denoiser in denoisers.values():
        prepare_for_inference(denoiser, device, torch.float32, on_host=True)
        denoiser.enable_gradient_checkpointing()
    views, objective = (inputs.views[0], inputs.views[-1]), family.objective(context.run.job.train)
    side = min(side for view in views for side in inputs.latents(view, LATENT_SIDE).shape[1:])
    noised: list[Noised] = []
    for view, quantile in zip(views, QUANTILES, strict=True):
        clean = inputs.latents(view, side)
        noise = normal(generator("outliers", len(noised)), clean.shape)
        noised.append(objective.at(objective.timestep_at(quantile, clean.shape), clean, noise))
    latents = torch.stack([example.latents for example in noised]).to(device)
    targets = torch.stack([example.target for example in noised]).to(device)
    timesteps = torch.tensor([example.timestep for example in noised], dtype=torch.float32, device=device)
    conditioning = inputs.conditioning(*views)

    def loss() -> Tensor:
        return mse_loss(family.predict(latents, timesteps, conditioning), targets)

    return measure_errors(nn.ModuleDict(denoisers), loss, context.reporter.advance)


def _outlier_layers(errors: dict[str, Errors]) -> list[str]:
    """Returns the layers whose errors are too large, and tells the user."""
    layers = [name for name, error in errors.items() if not error.allow_int8]
    for name in layers:
        forward, backward = (f"{error:.1%}" for error in errors[name])
        log.info("In int8, %s is %s off forward and %s backward.", name, forward, backward, extra={"console": False})
    others = "; the others have outliers, and keep only their weights in it" if layers else ""
    log.info("%d of %s multiply in int8%s.", len(errors) - len(layers), counted(len(errors), "layer"), others)
    return layers
