"""Starts real ranks quickly, and holds the faults and probes that tests plant in them.

Ranks are forked from a server that has imported the libraries. A function whose first argument is `rank` is meant for
the `in_ranks` fixture. It runs in a process that ends with the run, so its patches need no undoing.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import time
from dataclasses import replace
from datetime import timedelta
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.engine import shortcuts
from tinct_core.engine.checkpoint import state
from tinct_core.engine.inference import previews
from tinct_core.engine.inference.scoring import Scorer
from tinct_core.engine.model.family import Family
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.parallel import choice, watch
from tinct_core.engine.parallel.ddp import DataParallel
from tinct_core.engine.parallel.single import SingleDevice
from tinct_core.engine.runtime import peers
from tinct_core.engine.runtime.device import ComputeDevice
from tinct_core.engine.tasks import launcher
from tinct_core.engine.training import step as step_file
from tinct_core.engine.training.executor import PlanExecutor
from tinct_core.engine.training.step import Trainer
from tinct_core.families import catalog
from tinct_core.planner.step_time import StepTimeModel
from tinct_core.runs.likeness import Likeness
from tinct_core.system.settings import Settings

FAMILIES = [f"{entry.package}.engine" for entry in catalog.FAMILIES.values()]
WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(
    ["tinct_core.engine.tasks.train", "deepspeed", "tests.tiny", *FAMILIES, "tests.engine.ranks"]
)
SILENCE = 6
"""The seconds after which a silent machine counts as lost."""
RUN_RANK = launcher.run_rank
shortcuts.install()  # Here, so that the tests' process and the ranks do the same.
gc.freeze()  # Or each of the engine's collections would walk through all of the libraries.


def run_after(function, arguments, attempt, local_rank):
    """Stands in for `launcher.run_rank`: calls the planted function, then runs the rank."""
    function(attempt.topology.machine * attempt.topology.devices + local_rank, *arguments)
    RUN_RANK(attempt, local_rank)


def before(owner, name, action, patch=setattr):
    """Calls `action` with the arguments of each call to `owner.name`, before that call.

    In the test's own process, pass `monkeypatch.setattr` as `patch`, so that it is undone.
    """
    original = getattr(owner, name)

    def patched(*arguments, **named):
        action(*arguments, **named)
        return original(*arguments, **named)

    patch(owner, name, patched)


def at_step(rank, victim, step, what):
    """Makes the rank `victim` raise, or sends it the signal `what`, as the step begins."""

    def act(trainer, now):
        if (rank, now) == (victim, step):
            if what == "raise":
                raise ZeroDivisionError("the planted fault")
            os.kill(os.getpid(), what)

    before(Trainer, "train_step", act)


def with_little_shared_memory(rank, notes):
    """Gives the rank Docker's default /dev/shm of 64 MB, and notes whether NCCL is told to avoid it."""
    assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"], check=True)
    before(Trainer, "train_step", lambda *_: (notes / str(rank)).write_text(os.environ["NCCL_SHM_DISABLE"]))


def with_scores(rank, scores, patch=setattr):
    """Gives each step the likeness `scores[step]`, since random weights draw nothing that resembles anything."""

    def score(scorer, step, previews):
        scorer._context.reporter.scored(Likeness(step=step, score=scores[step], copying=0, copies=0))

    patch(Scorer, "score", score)


def never_synchronise(rank):
    """Breaks DDP: the ranks' gradients are never summed."""
    backward = DataParallel.backward
    DataParallel.backward = lambda self, batch, scale, last: backward(self, batch, scale, last=False)


def fall_back_to_no_wrapper(rank):
    """Makes a job that asks for DDP silently train without it."""
    choice.DataParallel = SingleDevice


def fall_back_to_fp32(rank):
    """Makes a job that asks for half precision silently compute in fp32."""
    ComputeDevice.autocast = lambda self: torch.autocast("cpu", enabled=False)
    ComputeDevice.dtype = torch.float32


def start_with_loss_scale(rank, scale):
    step_file.Counters = lambda: state.Counters(loss_scale=scale)


def poison(rank, caption):
    """Makes the loss NaN for the examples with this caption."""
    forward = TrainingModule.forward

    def poisoned(self, batch):
        return forward(self, batch) * torch.tensor([torch.nan if text == caption else 1 for text in batch.captions])

    TrainingModule.forward = poisoned


def infinite_gradient_on_rank_1(rank):
    forward = TrainingModule.forward

    def poisoned(self, batch):
        losses = forward(self, batch)
        losses.register_hook(lambda gradient: gradient * (torch.inf if rank else 1))
        return losses

    TrainingModule.forward = poisoned


def oom_on_rank_1(rank):
    """Makes rank 1 run out of memory on any micro-batch of more than one example."""

    def fit(training_module, batch):
        if rank == 1 and len(batch.captions) > 1:
            raise torch.OutOfMemoryError

    before(TrainingModule, "forward", fit)


def fail_preview(rank, victim, function):
    """Makes `denoise` or `decode`, as named by `function`, raise on the rank `victim`."""

    def fail(*_, **__):
        if rank == victim:
            raise RuntimeError("the planted fault")

    before(previews, function, fail)


def slow_first_rank(rank, notes):
    """Makes rank 0 take longer over its first picture, preview and checkpoint than a collective's timeout."""
    peers.COLLECTIVE_TIMEOUT = timedelta(seconds=6)
    seen = set()

    def pause(name, *_, **__):
        note(notes, rank, name, dist.is_initialized())
        if rank == 0 and name not in seen:
            seen.add(name)
            time.sleep(6.5)

    before(Family, "encode_images", partial(pause, "encode"))
    before(previews, "decode", partial(pause, "preview"))
    before(state, "save_file", partial(pause, "save"))


def note(notes, *words):
    """Appends a line to the file `notes`, which is how a rank tells the test what it saw."""
    with notes.open("a") as file:
        print(*words, file=file)


def record_passes(rank, notes):
    """Notes the rank and the micro-batch size of each forward pass."""
    before(TrainingModule, "forward", lambda training_module, batch: note(notes, rank, len(batch.captions)))


def record_whole_weights(rank, notes):
    """Notes how many weights the rank holds unsharded: at the start, and at each convolution in both passes."""

    def install(executor, context, fallback, strategy, *_):
        of_vae = set(map(id, strategy.training_module.family.pipeline.vae.parameters()))
        alive = (obj for obj in gc.get_objects() if type(obj) is torch.nn.Parameter and id(obj) not in of_vae)
        note(notes, sum(weight.data.numel() for weight in alive))

        def count(*_):
            tensors = (
                parameter.data
                for parameter in strategy.training_module.parameters()
                if not hasattr(parameter, "to_local")
            )
            note(notes, sum(tensor.numel() for tensor in tensors))

        def count_now_and_in_backward(module, inputs, output):
            count()
            if output.requires_grad:
                output.register_hook(count)

        for module in strategy.training_module.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_hook(count_now_and_in_backward)

    before(PlanExecutor, "__init__", install)


def require_deepspeeds_own_fp16_and_no_compiler(rank):
    """Fails the run unless it uses DeepSpeed's fp16 mode, and none of the ops that DeepSpeed must compile."""
    from deepspeed import DeepSpeedEngine
    from deepspeed.ops.op_builder.builder import OpBuilder

    def refuse(self, *_, **__):
        raise AssertionError(f"{self.name} would need a compiler")

    def check(engine):
        assert engine.fp16_enabled()
        assert {parameter.dtype for parameter in engine.module.parameters()} == {torch.float16}

    OpBuilder.load = OpBuilder.jit_load = refuse
    before(DeepSpeedEngine, "step", check)


def record_listening(rank, notes, launcher_pid):
    """Notes each address on which the rank or its launcher listens."""

    def look(*_):
        for process in (psutil.Process(), psutil.Process(launcher_pid)):
            for connection in process.net_connections():
                if connection.status == "LISTEN":
                    note(notes, rank, connection.laddr.ip)

    before(Trainer, "train_step", look)


def machine(home, job_file, output, number, port, fault):
    """Runs one machine's `tinct train` in this process, and writes how it ended to a file beside its home."""
    from tinct_cli.train import train_job

    os.setpgrp()
    watch.SECONDS_OF_SILENCE = SILENCE
    launcher.rank_processes = lambda: multiprocessing.get_context("fork")
    if fault:
        launcher.run_rank = partial(run_after, fault[0], fault[1:])
    try:
        train_job(Settings(home), job_file, output, number, f"127.0.0.1:{port}")
        home.with_suffix(".end").write_text("done")
    except Exception as error:
        home.with_suffix(".end").write_text(f"{type(error).__name__}: {error}")


def signal_own_machine(rank, victim, step, number):
    """Sends the signal to the process group that `machine` made for the rank `victim`, as the step begins."""

    def act(trainer, now):
        if (rank, now) == (victim, step):
            os.killpg(0, number)

    before(Trainer, "train_step", act)


def kill_own_machine_in_preview(rank, victim):
    before(previews, "denoise", lambda *_, **__: rank == victim and os.killpg(0, signal.SIGKILL))


def with_environment(rank, variables):
    os.environ.update(variables)


def with_passes_that_cancel(rank, notes):
    """Puts each pass between two far larger ones of opposite signs, so that a sum in half precision would lose it.

    It also notes the bytes that DeepSpeed holds for each weight, once all of a step's gradients are there.
    """
    from tinct_core.engine.parallel.zero import Zero

    backward = Zero.backward

    def between(self, batch, scale, last):
        backward(self, replace(batch, weights=batch.weights * 512), scale, last=False)
        losses = backward(self, batch, scale, last=False)
        backward(self, replace(batch, weights=batch.weights * -512), scale, last=last)
        return losses

    def count(self, *_):
        parameters = list(self.training_module.trainable().values())
        tensors = [leaf for leaf in tree_leaves(vars(self._zero)) if isinstance(leaf, torch.Tensor)]
        tensors += [leaf.flat_partition for leaf in tree_leaves(vars(self._zero)) if hasattr(leaf, "flat_partition")]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        tensors += [tensor.grad_accum for tensor in parameters if getattr(tensor, "grad_accum", None) is not None]
        sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
        note(notes, sum(sizes.values()) / sum(getattr(tensor, "ds_numel", tensor.numel()) for tensor in parameters))

    Zero.backward = between
    before(Zero, "step", count)
    start_with_loss_scale(rank, 16)  # Or the larger passes would overflow fp16.


def prefer_the_host(patch=setattr):
    """Makes the planner choose to offload, which it would never do for a small job."""
    seconds = StepTimeModel.total_seconds

    def biased(step_time, plan):
        return seconds(step_time, plan) - 1e6 * (plan.offload + plan.base_on_host)

    patch(StepTimeModel, "total_seconds", biased)


def host_too_small_to_offload(rank, statistics):
    """Runs out of host RAM at step 2 if the plan offloads.

    Given a file for the kernel's statistics, it ends the rank as the OOM killer would. Without, an allocation fails.
    """

    def fit(trainer, step):
        if rank == 0 and step == 2 and trainer._executor.fallback.plan.offload:
            if statistics is None:
                raise MemoryError
            statistics.write_text("oom_kill 1\n")
            os.kill(os.getpid(), signal.SIGKILL)

    prefer_the_host()
    before(Trainer, "train_step", fit)
