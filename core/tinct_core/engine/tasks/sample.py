"""Samples pictures from a kept checkpoint at chosen strengths: for a try, and for the recommended step's sheet."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from tinct_core.engine.reporting.logs import logging_to
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.runtime.device import choose_device, current_device_spec, release_memory
from tinct_core.engine.runtime.oom_killer import be_killed_first
from tinct_core.engine.runtime.outcome import FallbackLimits
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.tasks import launcher
from tinct_core.engine.training.fallback import FallbackPolicy
from tinct_core.planner.stage_memory import StageMemory
from tinct_core.queue.tasks import SampleRequest
from tinct_core.runs.previews import sheet_file
from tinct_core.runs.run import Report, Run
from tinct_core.system.files import atomic_file, size_in_words
from tinct_core.system.host_memory import free_host_memory
from tinct_core.system.processes import describe_signal, die_with
from tinct_core.system.settings import Settings

log = logging.getLogger(__name__)

AMPLE = 1.5
"""With so many times its predicted host memory free, the sheet is drawn in the job's process, which saves a start."""
NO_SHEET = "Step %d could not be drawn at other strengths. The model is not affected."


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
    with _logging_failure(step):
        release_memory()
        sampled = _for_sampling(run, job.seed, {"prompts": prompts}, Hardware(precision=job.hardware.precision))
        fallback = FallbackPolicy(sampled, current_device_spec(devices=1), FallbackLimits())
        needed = next(StageMemory(fallback.planner, fallback.plan).sheet()).footprint.host
        if (free := free_host_memory()) > AMPLE * needed:
            _draw_sheet(sampled, step, strengths, settings, reporter)
        else:
            log.info("The host has only %s free, so a process of its own draws the sheet.", size_in_words(free))
            _draw_sheet_apart(sampled, step, strengths, settings)


def _draw_sheet(run: Run, step: int, strengths: list[float], settings: Settings, reporter: Reporter) -> None:
    checkpoint = Checkpoint(run.checkpoint_folders()[step])
    for strength, pictures in zip(strengths, _draw(run, checkpoint, strengths, settings, reporter), strict=True):
        run.exit_if_superseded()
        for index, picture in enumerate(pictures):
            with atomic_file(sheet_file(run, step, strength, index)) as file:
                picture.save(file, "PNG")


def _draw_sheet_apart(run: Run, step: int, strengths: list[float], settings: Settings) -> None:
    """Draws in a process that the kernel ends first if the host runs out of memory, so that the job does not fail."""
    processes = launcher.rank_processes()
    process = processes.Process(target=_sheet_process, args=(run, step, strengths, settings), daemon=True)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    if code := process.exitcode:
        log.warning("%s Its process ended with %s.", NO_SHEET % step, describe_signal(-code) if code < 0 else code)


def _sheet_process(run: Run, step: int, strengths: list[float], settings: Settings) -> None:
    die_with(os.getppid())
    be_killed_first()
    with logging_to(run.log_file, console=False), _logging_failure(step):
        _draw_sheet(run, step, strengths, settings, Reporter(run))


@contextmanager
def _logging_failure(step: int) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception(NO_SHEET, step)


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
