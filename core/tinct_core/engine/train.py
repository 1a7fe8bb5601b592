"""The one training loop."""

import logging

from tinct_core.engine.checkpoint import save_checkpoint
from tinct_core.engine.context import Context
from tinct_core.engine.preview import Previews
from tinct_core.engine.signals import stop_requests
from tinct_core.engine.update import Updater
from tinct_core.errors import Stopped

log = logging.getLogger(__name__)


def train(context: Context, updater: Updater, previews: Previews, done: int) -> None:
    """Trains the steps after `done`. Every rank runs this in step with the others."""
    run, peers, reporter = context.run, context.peers, context.reporter
    if done:
        log.info("Resuming after step %d, with the pictures and captions that the run was started with.", done)

    with reporter.training(done), stop_requests() as stop:
        previews.draw_if_due(done)
        for step in range(done + 1, run.steps + 1):
            reporter.record(updater.update(step))
            [stopping] = peers.sum([stop.is_set()])
            if stopping or step % run.job.train.checkpoint_every == 0 or step == run.steps:
                save_checkpoint(run, peers, updater.state(step))
            if stopping:
                raise Stopped(f"Stopped after step {step}, with a checkpoint.")
            previews.draw_if_due(step)
    if stop.is_set():
        raise Stopped("Stopped after the last step, before the export.")
