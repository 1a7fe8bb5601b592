"""Runs a training job from start to end: trains, in this process or on launched ranks, then exports and verifies."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from tinct_core.config.topology import Topology
from tinct_core.engine.checkpoint.state import Checkpoint, latest_checkpoint
from tinct_core.engine.export.exporter import export, export_kept_checkpoint
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.reporting.logs import logging_to
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.runtime.device import ComputeDevice, choose_device, current_device_spec, release_memory
from tinct_core.engine.runtime.forking import device_spec_from_a_fork
from tinct_core.engine.runtime.oom_killer import limits_after_kill, note_for_oom_kill
from tinct_core.engine.runtime.outcome import FallbackLimits, RestartRequired, explain_error, failure_kind
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.tasks.launcher import launch
from tinct_core.engine.tasks.sample import draw_sheet
from tinct_core.engine.training.fallback import HOST_RAN_OUT, FallbackPolicy
from tinct_core.engine.training.rank import train_rank
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.feedback import learn_from
from tinct_core.runs.checkpoint_index import is_whole
from tinct_core.runs.model_files import exports_of
from tinct_core.runs.publishing import check_repository, push
from tinct_core.runs.run import Report, Run
from tinct_core.runs.scorecard import scorecard
from tinct_core.system.caches import using_cache
from tinct_core.system.errors import Failure, Refusal, Stopped
from tinct_core.system.settings import Settings

log = logging.getLogger(__name__)


def execute(run: Run, settings: Settings, topology: Topology | None = None, *, console: bool = False) -> None:
    """Trains the run from its last checkpoint. On the first machine, returns only if the export is verified."""
    topology = topology or Topology.of(run.job.hardware)
    find_device_spec = device_spec_from_a_fork if topology.size > 1 else current_device_spec  # Ranks are forked.
    if topology.torchrun_rank:  # Another process of this machine holds the run folder, and may still be making it.
        launch(run.path, settings, topology, find_device_spec(topology.devices), FallbackLimits(), console=False)
        return

    with reporting(run, settings, console=console) as reporter:
        after_kill = limits_after_kill(run) if topology.size == 1 else None  # Read before scratch is cleared.
        if not (topology.shared_folder and topology.machine):  # Each run folder is cleared of its last attempt once.
            reporter.report(verified=False, verification=None, pushed_to=None, error=None, error_kind=None)
            shutil.rmtree(run.scratch, ignore_errors=True)
        if run.job.output.push_to and topology.machine == 0:
            check_repository(run.job.output)
        device_spec, resumed_at = find_device_spec(topology.devices), run.newest_checkpoint()
        if after_kill:
            fallback = FallbackPolicy(run, device_spec, after_kill)
            log.warning("%s", fallback.announcement(after_kill, f"{HOST_RAN_OUT} in the last attempt"))
        _train(run, settings, topology, device_spec, after_kill or FallbackLimits(), console=console)
        vars(run).pop("manifest", None)  # Read it anew: the ranks may have corrected the base's prediction type.
        learn_from(run, device_spec, resumed_at)
        if topology.machine == 0:
            _export(run, settings, reporter)


def _train(
    run: Run, settings: Settings, topology: Topology, device_spec: DeviceSpec, limits: FallbackLimits, *, console: bool
) -> None:
    """Trains in this process for as long as the plan's strategy is "single", and otherwise launches ranks."""
    while topology.size == 1 and (fallback := FallbackPolicy(run, device_spec, limits)).plan.strategy == "single":
        try:
            with note_for_oom_kill(run, fallback.with_less_host_memory() or limits):
                return train_rank(run, settings, Peers(), device_spec, limits)
        except RestartRequired as restart:
            log.warning("%s The model is loaded anew.", str(restart))
            limits = restart.limits
        release_memory()
    return launch(run.path, settings, topology, device_spec, limits, console=console)


@contextmanager
def reporting(run: Run, settings: Settings, *, console: bool) -> Iterator[Reporter]:
    """Sets up the log and yields a reporter. An error in the block is logged, reported and raised in plain words."""
    with logging_to(run.log_file, console=console):
        reporter = Reporter(run)
        try:
            with using_cache(settings):
                yield reporter
        except Stopped as stop:
            log.info("%s", stop)
            raise
        except (Failure, Refusal) as error:
            reporter.fail(str(error), failure_kind(error))
            raise
        except Exception as error:
            reporter.fail(cause := explain_error(error, run), failure_kind(error), error)
            raise Failure(cause) from error


def _export(run: Run, settings: Settings, reporter: Reporter) -> None:
    """Exports the run's model and pushes it if asked. Going by a checkpoint makes all strategies export alike."""
    release_memory()
    checkpoint = _checkpoint_to_deliver(run)
    model = ModelFiles.fetch(run.manifest.base, run.job.model, settings.folder("cache"))
    device = choose_device(run.job.hardware)
    export(run, model, checkpoint, device, reporter)
    if checkpoint.step == run.steps:
        reporter.report(early_stop=None)  # It may have ended early once, and gone on since.
    _export_recommended(run, model, device, reporter)
    if run.job.output.push_to:
        reporter.stage("pushing to the Hub")
        reporter.report(pushed_to=(address := push(run)))
        log.info("Pushed to %s", address)
    draw_sheet(run, settings, reporter)
    if reason := scorecard(run, run.steps).reason:
        log.info("%s", reason)
    reporter.stage("done")


def _checkpoint_to_deliver(run: Run) -> Checkpoint:
    """Returns the last checkpoint, or the recommended one if the run ended early for having got worse."""
    report, last = run.read(Report), latest_checkpoint(run)
    if last is None or last.step != (report.stopped_at(last.step, run.steps) or run.steps):
        raise Failure("The last checkpoint is missing or damaged. Train the run again to make it anew.")
    if last.step == run.steps:
        return last
    best = run.checkpoint_folders().get(report.recommended or 0)
    if not (best and is_whole(best)):
        raise Failure("The recommended checkpoint is missing or damaged. Export another, or extend the run.")
    return Checkpoint(best)


def _export_recommended(run: Run, model: ModelFiles, device: ComputeDevice, reporter: Reporter) -> None:
    """Exports and verifies the recommended checkpoint too, if it is an adapter. A failure does not fail the run."""
    step = run.read(Report).recommended
    verified = {existing.step for existing in exports_of(run) if existing.check == "verified"}
    if not step or run.job.method.is_full or step in verified:
        return
    if folder := run.checkpoint_folders().get(step):
        reporter.stage("exporting the recommended checkpoint")
        try:
            export_kept_checkpoint(run, Checkpoint(folder), model, device)
        except Exception as error:
            log.warning("The recommended checkpoint, of step %d, was not exported: %s", step, error)
