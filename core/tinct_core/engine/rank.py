"""What one rank does: download, class pictures, caches, and the training loop."""

import logging

from tinct_core import hub
from tinct_core.engine.batches import Batches
from tinct_core.engine.cache import LatentCache, TextCache
from tinct_core.engine.checkpoint import shared_checkpoint
from tinct_core.engine.context import Context
from tinct_core.engine.examples import Examples
from tinct_core.engine.hardware import choose_device, release_memory
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.outcome import Retreat
from tinct_core.engine.parallel.choice import wrap
from tinct_core.engine.parallel.peers import Peers
from tinct_core.engine.preflight import check_agreement, check_base, check_method
from tinct_core.engine.preview import Previews
from tinct_core.engine.prior import class_pictures
from tinct_core.engine.progress import Reporter
from tinct_core.engine.train import train
from tinct_core.engine.trainee import build_trainee, frozen_encoders
from tinct_core.engine.update import Updater
from tinct_core.runs import Run
from tinct_core.settings import Settings

log = logging.getLogger(__name__)


def train_rank(run: Run, settings: Settings, peers: Peers, retreat: Retreat) -> None:
    job, base = run.job, run.manifest.base
    device = choose_device(job.hardware, peers.local_rank)
    reporter = Reporter(run, silent=not peers.is_first)
    log.info("Training %s on %d x %s in %s.", base.entry.title, peers.size, device.name, device.precision)

    if fetched := [source.location for source in base.sources.values() if source.revision]:
        reporter.stage("downloading")
        log.info("Fetching %s from the Hub or its cache.", " and ".join(fetched))
    with hub.reporting_to(reporter.advance):
        model = ModelFiles.fetch(base, job.model)
    peers.barrier()
    reporter.stage("preparing")
    context = Context(run, settings.folder("cache"), model, device, peers, reporter, retreat)
    check_base(context)
    check_agreement(context)
    check_method(context)

    latents, text = LatentCache(context), TextCache(context, frozen_encoders(run))
    examples, held_out = Examples(job, run.manifest.pictures, class_pictures(context)), run.manifest.held_out
    latents.fill([*examples.views(run.steps), *((picture, picture.crop()) for picture in held_out)])
    text.fill([*examples.captions(run.steps), *(picture.caption for picture in held_out), *job.samples.prompts, ""])

    reporter.stage("loading")
    checkpoint = shared_checkpoint(run, peers)
    trainee = build_trainee(run, model, device, checkpoint)
    batches = Batches(examples, latents, text, trainee.family.objective(job.train))
    strategy = wrap(trainee, job, peers, checkpoint)
    release_memory()  # The wrappers leave their first copies of the weights in reference cycles.
    updater = Updater(context, strategy, batches, checkpoint)
    train(context, updater, Previews(context, trainee, text), checkpoint.step if checkpoint else 0)
