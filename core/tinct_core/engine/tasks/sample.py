"""Samples pictures from a kept checkpoint at chosen strengths: for a try, and for the recommended step's sheet."""

import logging
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tinct_core.config.job import SHEET_PROMPTS, Hardware
from tinct_core.config.overrides import changed_job
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.data.cache import TextCache
from tinct_core.engine.inference.previews import Previews, preview_captions
from tinct_core.engine.model.adapters.kinds import MAGNITUDE, adapter_layers
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.packed import materialize
from tinct_core.engine.model.training_module import TrainingModule, cached_encoders, load_mapped_module, restore_module
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.runtime.device import choose_device, current_device_spec, release_memory
from tinct_core.engine.runtime.outcome import FallbackLimits
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.training.fallback import FallbackPolicy
from tinct_core.queue.tasks import SampleRequest
from tinct_core.runs.previews import sheet_file
from tinct_core.runs.run import Report, Run
from tinct_core.system.files import atomic_file
from tinct_core.system.settings import Settings

log = logging.getLogger(__name__)


def sample_checkpoint(
    run: Run, checkpoint: Checkpoint, request: SampleRequest, settings: Settings, reporter: Reporter
) -> None:
    """Generates the requested pictures in the same way as previews. The base model's are saved under step 0."""
    samples = request.model_dump(include={"steps", "guidance"}, exclude_none=True)
    samples["prompts"] = [request.prompt] * request.pictures
    run = _for_sampling(run, request.seed, samples, Hardware())
    drawn = _draw(run, checkpoint, [0, request.strength], settings, reporter)
    for position, pictures in enumerate(drawn):
        for index, picture in enumerate(pictures):
            reporter.preview(checkpoint.step if position else 0, index, picture)


def draw_sheet(run: Run, settings: Settings, reporter: Reporter) -> None:
    """Draws the first prompts with the recommended checkpoint at `samples.strengths`. A failure is only logged."""
    job, step = run.job, run.read(Report).recommended or 0
    prompts, folder = job.samples.prompts[:SHEET_PROMPTS], run.checkpoint_folders().get(step)
    strengths = [
        strength
        for strength in job.samples.strengths
        if not all(sheet_file(run, step, strength, index).exists() for index in range(len(prompts)))
    ]
    if not (folder and strengths):
        return
    try:
        release_memory()
        run = _for_sampling(run, job.seed, {"prompts": prompts}, Hardware(precision=job.hardware.precision))
        for position, pictures in enumerate(_draw(run, Checkpoint(folder), strengths, settings, reporter)):
            run.exit_if_superseded()
            for index, picture in enumerate(pictures):
                with atomic_file(sheet_file(run, step, strengths[position], index)) as file:
                    picture.save(file, "PNG")
    except Exception:
        log.exception("Step %d could not be drawn at other strengths. The model is not affected.", step)


def _for_sampling(run: Run, seed: int, samples: dict[str, Any], hardware: Hardware) -> Run:
    """Returns the run as if it had these previews, on one device. job.toml is left alone."""
    run = copy(run)
    run.job = changed_job(run.job, {"seed": seed, "samples": {**samples, "class_prompts": []}})
    run.job.hardware = hardware.model_copy(update={"offload_base": run.job.hardware.offload_base or "auto"})
    return run


def _draw(
    run: Run, checkpoint: Checkpoint, strengths: Sequence[float], settings: Settings, reporter: Reporter
) -> Iterator[list[Image.Image]]:
    """Loads the model once, and yields the run's previews at each strength."""
    plan = FallbackPolicy(run, current_device_spec(devices=1), FallbackLimits()).plan
    device, is_full = choose_device(run.job.hardware), run.job.method.is_full
    reporter.stage("downloading")
    model = ModelFiles.fetch(run.manifest.base, run.job.model, settings.folder("cache"))
    model.require_unchanged(run)
    context = RankContext(run, settings.folder("cache"), model, device, Peers(), reporter, FallbackLimits())
    text = TextCache(context, cached_encoders(run))
    text.fill(preview_captions(run.job.samples))

    reporter.stage("loading")
    module = load_mapped_module(run, model, device)
    restore_module(module, run, model, None, plan.base_on_host, keeps_packed=plan.keeps_packed)
    if plan.fused_adapters:
        fuse_adapters(module, device.torch_device)
    # `to_device` copies what trains, so these stay as the base has them, mapped from its files.
    starts = {name: weight.data for name, weight in module.trainable().items() if is_full or MAGNITUDE in name}
    module.to_device(module, device.dtype if is_full else torch.float32)
    previews = Previews(context, module, text)
    scales = {layer: layer.scaling["default"] for _, layer in adapter_layers(module)}
    for strength in reporter.track("drawing", strengths):
        _load_at(strength, module, checkpoint, starts)
        for layer, scale in scales.items():
            layer.scaling["default"] = scale * strength
        yield list(previews.generate(checkpoint.step, run.job.samples.prompts))


@torch.no_grad()
def _load_at(strength: float, module: TrainingModule, checkpoint: Checkpoint, starts: dict[str, Tensor]) -> None:
    """Loads the checkpoint, and interpolates a full fine-tune's weights or a DoRA's magnitudes from their `starts`.

    An adapter's matrices are multiplied together, so they are loaded unchanged, and the caller scales the adapter.
    """
    parameters = module.trainable()
    for name, stored in checkpoint.weights_to_export():
        weight = parameters[name]
        learned = stored.to(weight.device, torch.float32).view_as(weight)
        start = materialize(starts[name], weight.device, torch.float32) if name in starts else learned
        weight.copy_(start.lerp(learned, strength))
