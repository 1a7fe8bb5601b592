"""The training loop: takes the steps, and between them validates, saves checkpoints, generates previews and stops."""

import logging

from tinct_core.engine.checkpoint.clock import CheckpointClock
from tinct_core.engine.checkpoint.saver import CheckpointSaver
from tinct_core.engine.data.examples import held_out_examples
from tinct_core.engine.inference.previews import Previews
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.runtime.outcome import RestartRequired
from tinct_core.engine.runtime.signals import StopVote, stop_requests
from tinct_core.engine.training.step import Trainer
from tinct_core.runs.recommendation import Ranking
from tinct_core.runs.run import EarlyStop, Report, Run
from tinct_core.system.errors import Stopped

log = logging.getLogger(__name__)


def train(context: RankContext, trainer: Trainer, previews: Previews, saver: CheckpointSaver, steps_done: int) -> None:
    """Trains the steps after `steps_done`, in lockstep with the other ranks. Raises `Stopped` if asked to stop.

    An `interim` checkpoint is one that the job did not ask for. It does not count towards `keep_checkpoints`.
    """
    run, peers, reporter = context.run, context.peers, context.reporter
    if steps_done:
        log.info("Resuming after step %d, with the pictures and captions that the run was started with.", steps_done)
    held_out = held_out_examples(run.manifest.held_out)

    def validate(step: int) -> float | None:
        if not run.job.validation or (step % run.job.validation.every and step not in (1, run.steps)):
            return None
        with trainer.exported_weights():
            return trainer.evaluate(held_out)

    def save(step: int, *, interim: bool) -> None:
        with clock.saving():
            saver.save(trainer.state(step), interim=interim)

    def preview(step: int, *, is_saved: bool) -> bool:
        """Draws the previews that are due, and returns whether the run ends here for having got worse."""
        if not previews.are_due(step):
            return False
        stop_vote = StopVote(peers, stop)
        with trainer.exported_weights():
            is_recommended = previews.draw(step, stop_vote)
        is_over = bool(run.job.samples.patience) and peers.broadcast(peers.is_first and _is_out_of_patience(run, step))
        if (is_recommended or is_over or stop_vote.has_passed) and not is_saved:
            save(step, interim=True)
        if stop_vote.has_passed:
            saver.wait()
            raise Stopped(f"Stopped during the previews of step {step}, which a resumed run draws first.")
        if is_over:
            saver.wait()
            reporter.report(early_stop=EarlyStop(step=step, steps=run.steps))
            log.info("Training ends at step %d, since it has been getting worse (samples.patience).", step)
        return is_over

    with reporter.training(steps_done), stop_requests() as stop, saver:
        if previews.start(steps_done):
            with previews.training_module.adapters_disabled():
                preview(0, is_saved=True)
        last_step = steps_done if preview(steps_done, is_saved=True) else run.steps
        clock = CheckpointClock(60 * run.job.train.checkpoint_minutes)
        for step in range(steps_done + 1, last_step + 1):
            try:
                metrics = trainer.train_step(step)
            except RestartRequired as restart:
                if restart.can_save and step - 1 > max(steps_done, saver.newest):
                    save(step - 1, interim=True)
                raise
            reporter.record(metrics._replace(validation_loss=validate(step)))

            saver.raise_if_failed()
            stopping, overdue = peers.all_reduce([stop.is_set(), clock.is_due(saver.seconds_behind)])
            scheduled = step % run.job.train.checkpoint_every == 0 or step == run.steps
            is_saved = bool(scheduled or overdue or stopping)
            if is_saved:
                save(step, interim=not scheduled)
            if stopping:
                saver.wait()
                raise Stopped(f"Stopped after step {step}, with a checkpoint.")
            if preview(step, is_saved=is_saved):
                break
        saver.wait()
    if stop.is_set():
        raise Stopped("Stopped after the last step, before the export.")


def _is_out_of_patience(run: Run, step: int) -> bool:
    """Tells whether `samples.patience` rounds in a row were worse than the recommended one, with steps still to come.

    It goes by the stored scores alone, so a resumed run decides alike. A run that was given another length after it
    had ended, early or not, is meant to go on, and counts anew from there.
    """
    report = run.read(Report)
    stopped_at = report.early_stop.step if report.early_stop and report.early_stop.steps != run.steps else 0
    rounds = Ranking(report.likeness, report.goal).rounds_worse(after_step=max([stopped_at, *report.finished_steps]))
    return step < run.steps and rounds >= run.job.samples.patience
