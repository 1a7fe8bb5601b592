"""The one training loop."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tinct_core.engine.checkpoint import Checkpoint, save_checkpoint
from tinct_core.engine.preview import Previews
from tinct_core.engine.progress import Reporter
from tinct_core.engine.update import Updater
from tinct_core.runs import Run

log = logging.getLogger(__name__)


class Stopped(Exception):
    """Training was asked to stop, and saved a checkpoint first."""


def train(
    run: Run, updater: Updater, previews: Previews, reporter: Reporter, checkpoint: Checkpoint | None
) -> Checkpoint:
    """Trains from `checkpoint` to the last step, and returns that step's checkpoint."""
    done = checkpoint.step if checkpoint else 0
    if done:
        log.info("Resuming after step %d, with the pictures and captions that the run was started with.", done)

    with reporter.training(done), _stop_requests() as stop:
        previews.draw_if_due(done)
        for step in range(done + 1, run.steps + 1):
            reporter.record(updater.update(step))
            stopping = stop.is_set()
            if stopping or step % run.job.train.checkpoint_every == 0 or step == run.steps:
                checkpoint = save_checkpoint(run, updater.state(step))
            if stopping:
                raise Stopped(f"Stopped after step {step}, with a checkpoint.")
            previews.draw_if_due(step)

    assert checkpoint is not None
    return checkpoint


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns SIGTERM and the first Ctrl-C into a request that the loop honours between steps."""
    requested = threading.Event()

    def request(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    before = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
