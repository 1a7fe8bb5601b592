"""Checks, before the first step, what the job file alone cannot tell: the base model, the disk, and other machines."""

import hashlib

from tinct_core.config.dotted_names import options_of
from tinct_core.config.paths import path_mark
from tinct_core.engine.parallel.context import RankContext
from tinct_core.planner.disk import DiskShortage, disk_need, weights_of_an_export
from tinct_core.runs.model_files import delivered_steps
from tinct_core.runs.run import BaseFingerprint, Run
from tinct_core.system.errors import Problem, Refusal, refuse_if_any
from tinct_core.system.files import free_bytes, size_in_words
from tinct_core.system.wording import counted


def check_base(context: RankContext) -> None:
    """Refuses to resume if a local base model has changed."""
    if context.peers.is_first and not context.model.is_pinned and context.run.newest_checkpoint():
        context.model.require_unchanged(context.run)


def record_base(context: RankContext) -> None:
    """Records a local base model's fingerprint, for `check_base`. It must come before the first checkpoint."""
    if context.peers.is_first and not context.model.is_pinned:
        context.run.write(BaseFingerprint(fingerprint=context.model.fingerprint()))


def check_disk(context: RankContext, trained_weights: int) -> None:
    """Refuses the job if its checkpoints to come and its model files would not fit. A queued job then waits."""
    run, model, job = context.run, context.model, context.run.job
    export_weights = 0
    if job.method.is_full:
        entry = model.base.entry
        sizes = {name: sum(size for size, _ in model.stored_tensors(name)) for name in entry.weighted_components}
        denoiser = sum(sizes.pop(name) for name in entry.denoisers)
        export_weights = weights_of_an_export(job, entry, denoiser=denoiser, others=sum(sizes.values()))
    saved = run.checkpoint_folders()
    spared = len(saved.keys() & delivered_steps(run))
    need = disk_need(
        job, run.steps, saved, trained_weights=trained_weights, export_weights=export_weights, spared=spared
    )
    if (free := free_bytes(run.path)) < need.total:
        run.write(DiskShortage(needed=need.total))
        raise Refusal.of(
            "train.keep_checkpoints",
            f"the run needs {size_in_words(need.total)} of disk space, and {size_in_words(free)} are free: "
            f"{counted(need.checkpoints, 'more checkpoint')} of {size_in_words(need.checkpoint_bytes)} must fit "
            f"beside {size_in_words(need.model_bytes)} of model files; lower it, or free some space",
        )


def check_agreement(context: RankContext) -> None:
    """Refuses to train unless all ranks have the same job, data and base model. Each machine has its own copies."""
    run, model, peers = context.run, context.model, context.peers
    if peers.size == 1:
        return
    facts: dict[str, str] = {"hardware.precision": context.device.precision, "device": context.device.torch_device.type}
    if peers.topology.machines > 1 and peers.local_rank == 0:
        # Paths may differ between machines, so the files are compared by their hashes.
        options = options_of(run.job).items()
        facts = {name: repr(value) for name, value in options if not path_mark(name)} | facts
        facts["model"] = f"files {model.fingerprint()[:12]}"
        for name, contents in run.manifest.contents().items():
            facts[name] = f"{len(contents)} file(s) {hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"

    first = peers.broadcast(facts)
    machine = peers.topology.machine
    _check_machine_order(context)
    refuse_if_any(
        Problem(name, f"differs: {first.get(name)} on machine 0, {value} on machine {machine}; make them the same")
        for name, value in facts.items()
        if first.get(name) != value
    )
    peers.barrier()


def _check_machine_order(context: RankContext) -> None:
    """Refuses a resume in which another machine than number 0 holds the latest checkpoint."""
    machine, reached = context.peers.topology.machine, context.peers.broadcast(context.run.newest_checkpoint())
    # On the other machines, `run` is a folder inside --output, where a former machine 0 has its checkpoints.
    if machine and (own := Run(context.run.path.parent).newest_checkpoint()) > reached:
        cause = f"machine {machine} holds this run up to step {own}, and machine 0 only up to {reached}"
        raise Refusal.of("--machine-rank", f"{cause}; give 0 to the machine that holds the checkpoints")
