"""Runs one rank from start to end: fetches the base model, checks the job, fills the caches, loads and trains."""

import logging
from contextlib import nullcontext

from tinct_core.config.optimizers import bytes_per_weight
from tinct_core.engine.checkpoint.saver import CheckpointSaver
from tinct_core.engine.checkpoint.state import shared_checkpoint
from tinct_core.engine.data.batches import Batches
from tinct_core.engine.data.cache import LatentCache, TextCache
from tinct_core.engine.data.examples import Examples
from tinct_core.engine.export.checkpoint_files import CheckpointFiles
from tinct_core.engine.inference.class_images import class_pictures
from tinct_core.engine.inference.previews import Previews, preview_captions
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.read_ahead import reading_ahead
from tinct_core.engine.model.training_module import TrainingModule, cached_encoders, load_mapped_module, restore_module
from tinct_core.engine.parallel.choice import wrap
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.runtime.device import choose_device, release_memory
from tinct_core.engine.runtime.outcome import FallbackLimits
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.speed.kernels import fast_kernels
from tinct_core.engine.speed.layers import apply_fast_layers
from tinct_core.engine.training.executor import PlanExecutor
from tinct_core.engine.training.fallback import FallbackPolicy
from tinct_core.engine.training.loop import train
from tinct_core.engine.training.outlier_check import resolve_outlier_layers
from tinct_core.engine.training.prediction_type import resolve_prediction
from tinct_core.engine.training.preflight import check_agreement, check_base, check_disk, record_base
from tinct_core.engine.training.step import Trainer
from tinct_core.planner.devices import DeviceSpec, weakest
from tinct_core.planner.forecast import explain
from tinct_core.runs.run import Run
from tinct_core.system import hub
from tinct_core.system.settings import Settings

log = logging.getLogger(__name__)


def train_rank(run: Run, settings: Settings, peers: Peers, device_spec: DeviceSpec, limits: FallbackLimits) -> None:
    """Trains as one of the run's ranks. `device_spec` describes this machine, and all ranks plan for the weakest."""
    job, base = run.job, run.manifest.base
    device_specs = [DeviceSpec(**fields) for fields in peers.gather(device_spec.model_dump(mode="json"))]
    fallback = FallbackPolicy(run, weakest(device_specs), limits)
    plan = fallback.plan
    device = choose_device(job.hardware.model_copy(update={"precision": plan.precision}), peers.local_rank)
    reporter = Reporter(run, silent=not peers.is_first)
    log.info("Training %s on %d x %s.", base.entry.title, peers.size, device.name)
    log.info("%s", " ".join(explain(fallback.planner, fallback.candidate)))

    if fetched := [source.location for source in base.sources.values() if source.revision]:
        reporter.stage("downloading")
        log.info("Fetching %s from the Hub or its cache.", " and ".join(fetched))
    with hub.reporting_downloads_to(reporter.advance):
        model = ModelFiles.fetch(base, job.model, settings.folder("cache"))
    peers.barrier()
    reporter.stage("preparing")
    with reading_ahead(model, device_spec.host_memory) if peers.local_rank == 0 else nullcontext():
        context = resolve_prediction(RankContext(run, settings.folder("cache"), model, device, peers, reporter, limits))
        check_base(context)
        check_agreement(context)
        # This comes before the slow caching, so that a method that does not suit the model is refused early.
        module = load_mapped_module(run, context.model, device)
        trained = sum(parameter.numel() for parameter in module.trainable().values())
        if peers.is_first:
            check_disk(context, trained)
        resolve_outlier_layers(context)
        batches = _cached_batches(context, module)
        record_base(context)  # Only now, so that hashing the denoiser and encoding overlap.

    makes_files = peers.is_first and CheckpointFiles.are_needed(run)
    files = CheckpointFiles(run, context.model, module) if makes_files else None
    size, host_memory = trained * bytes_per_weight(job.train), fallback.planner.device_spec.host_memory
    saver = CheckpointSaver(run, peers, size, host_memory, on_saved=files.write if files else None)
    # This catches OOM in loading and in the optimizer. `PlanExecutor` handles OOM in the forward and backward passes.
    with fallback.restarting_on_oom(), fast_kernels(device):
        reporter.stage("loading")
        checkpoint = shared_checkpoint(run, peers)
        if checkpoint and files:
            files.catch_up(checkpoint)  # The other ranks wait where `wrap` makes the process group.
        restore_module(module, run, context.model, checkpoint, plan.base_on_host, keeps_packed=plan.keeps_packed)
        apply_fast_layers(module, plan)
        strategy = wrap(module, job, plan, peers, checkpoint)
        release_memory()  # The wrappers leave their first copies of the weights in reference cycles.
        trainer = Trainer(context, PlanExecutor(context, fallback, strategy, batches), checkpoint)
        previews = Previews(context, module, batches.text, plan.shards_weights)
        train(context, trainer, previews, saver, checkpoint.step if checkpoint else 0)


def _cached_batches(context: RankContext, training_module: TrainingModule) -> Batches:
    """Generates the class pictures, and caches the latents and the text embeddings of all that the run will show."""
    run, job = context.run, context.run.job
    latents, text = LatentCache(context), TextCache(context, cached_encoders(run))
    examples = Examples(job, run.manifest.pictures, class_pictures(context), run.manifest.format)
    held_out = run.manifest.held_out
    latents.fill([*examples.views(run.steps), *((picture, picture.crop()) for picture in held_out)])
    captions = [*examples.captions(run.steps), *(picture.caption for picture in held_out), ""]  # "" is for dropout.
    text.fill([*captions, *preview_captions(job.samples)])
    return Batches(examples, latents, text, training_module.family.objective(job.train))
