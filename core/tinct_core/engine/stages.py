"""A run from start to end: download, class pictures, caches, training, export, verification."""

import logging
import shutil

import torch
from safetensors import SafetensorError

from tinct_core.data.scan import Picture
from tinct_core.engine.batches import Batches
from tinct_core.engine.cache import LatentCache, TextCache
from tinct_core.engine.checkpoint import Checkpoint, latest_checkpoint
from tinct_core.engine.export import export
from tinct_core.engine.families.base import Family
from tinct_core.engine.hardware import Device, choose_device, release_memory
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.preview import Previews
from tinct_core.engine.prior import class_pictures
from tinct_core.engine.progress import Reporter, logging_to
from tinct_core.engine.train import Stopped, train
from tinct_core.engine.trainee import build_trainee
from tinct_core.engine.update import Updater
from tinct_core.errors import Failure, Refusal
from tinct_core.runs import Run
from tinct_core.settings import Settings

log = logging.getLogger(__name__)


def execute(run: Run, settings: Settings) -> None:
    """Trains the run from its last checkpoint. Returns only if the exported model is verified."""
    with logging_to(run.log_file):
        reporter = Reporter(run)
        try:
            _stages(run, settings, reporter)
        except Stopped as stop:
            log.info("%s", stop)
            raise
        except (Failure, Refusal) as error:
            reporter.fail(str(error))
            raise
        except Exception as error:
            cause = _explain(error, run)
            reporter.fail(cause, error)
            raise Failure(cause) from error


def _stages(run: Run, settings: Settings, reporter: Reporter) -> None:
    shutil.rmtree(run.scratch, ignore_errors=True)
    device = choose_device(run.job.hardware)
    log.info("Training %s on %s in %s.", run.manifest.base.entry.title, device.name, device.precision)
    reporter.report(device=device.name, precision=device.precision)

    reporter.stage("downloading")
    if run.manifest.base.source.revision:
        log.info("Fetching %s from the Hub or its cache.", run.manifest.base.source.location)
    model = ModelFiles.fetch(run.manifest.base, run.job.model)
    cache = settings.folder("cache")
    text = TextCache(cache, model, device)
    extra = class_pictures(run, cache, model, text, device, reporter)
    latents = LatentCache(cache, model, device)
    latents.fill(run, [*run.manifest.pictures, *extra], reporter)

    checkpoint = _train(run, model, extra, latents, text, device, reporter)
    release_memory()
    export(run, model, checkpoint, device, reporter)
    reporter.stage("done")


def _train(
    run: Run,
    model: ModelFiles,
    extra: list[Picture],
    latents: LatentCache,
    text: TextCache,
    device: Device,
    reporter: Reporter,
) -> Checkpoint:
    """Its own function, so that the model and the optimizer are freed before the export loads its own."""
    job = run.job
    cached_text = None if job.method.text_encoder else text
    if cached_text:
        captions = [picture.caption for picture in (*run.manifest.pictures, *extra)]
        cached_text.fill([*captions, *job.samples.prompts, ""], reporter)

    reporter.stage("loading")
    checkpoint = latest_checkpoint(run)
    trainee = build_trainee(job, model, device, checkpoint)
    _name_cut_captions(run, trainee.family)
    batches = Batches(job, run.manifest.pictures, extra, latents, cached_text, trainee.family.objective(job.train))
    updater = Updater(run, trainee, batches, reporter, checkpoint)
    return train(run, updater, Previews(run, trainee, cached_text, reporter), reporter, checkpoint)


def _name_cut_captions(run: Run, family: Family) -> None:
    for name in run.manifest.base.entry.tokenizers:
        tokenizer = getattr(family.pipeline, name)
        limit = tokenizer.model_max_length
        if cut := [each.file for each in run.manifest.pictures if len(tokenizer(each.caption).input_ids) > limit]:
            log.warning("%s cuts %d captions at %d tokens, such as that of %s.", name, len(cut), limit, cut[0])


def _explain(error: Exception, run: Run) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return (
            "The GPU ran out of memory. Leave hardware.micro_batch and hardware.gradient_checkpointing at auto, "
            "lower train.resolution, or train a LoRA without the text encoders."
        )
    if isinstance(error, OSError | SafetensorError) and "No space left" in str(error):
        return f"The disk is full. Free some space and train {run.path.name} again; its last checkpoint is whole."
    return f"{type(error).__name__}: {error} (train.log has the details)"
