"""Falling back after OOM, which is injected into jobs that are planned as for a GPU."""

import signal

import pytest
import torch
from torch._inductor.exc import InductorError

from tests.cards import gpu
from tests.engine import ranks
from tests.engine.ranks import before
from tests.engine.weights import column, identical, relative_error, weights
from tests.support import small_job, usually, write_photos
from tinct_core.config.job_file import parse_job
from tinct_core.engine.model.quantization import QuantizedLinear
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.parallel.single import SingleDevice
from tinct_core.engine.runtime import oom_killer
from tinct_core.engine.runtime.outcome import FallbackLimits, RestartRequired
from tinct_core.engine.tasks import train as train_task
from tinct_core.engine.training.fallback import FallbackPolicy
from tinct_core.engine.training.step import Trainer
from tinct_core.runs.run import Report
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.errors import Failure

pytestmark = pytest.mark.export(False)

JOB = {
    "train": {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "batch_size": 4},
    "hardware": {"precision": "fp32", "compile": False},
}


@pytest.fixture
def fake_gpu(monkeypatch):
    """`fake_gpu(is_too_much)` raises OOM in each forward pass for which that holds, and lists the steps begun."""
    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80))

    def install(is_too_much):
        begun = []

        def check(training_module, batch):
            if is_too_much(training_module, batch, begun[-1]):
                raise torch.OutOfMemoryError

        before(Trainer, "train_step", lambda _, step: begun.append(step), monkeypatch.setattr)
        before(TrainingModule, "forward", check, monkeypatch.setattr)
        return begun

    return install


def test_after_oom_the_step_is_repeated_with_gradient_checkpointing(train, fake_gpu):
    roomy = train(**JOB)
    begun = fake_gpu(
        lambda training_module, batch, step: step >= 2 and not training_module.unet.is_gradient_checkpointing
    )
    tight = train(**JOB)
    assert (begun, tight.read(Report).gradient_checkpointing) == ([1, 2, 3], True)
    assert tight.read(Report).predicted_memory < roomy.read(Report).predicted_memory
    assert relative_error(tight, roomy) < 1e-4


def test_a_plan_that_needs_another_load_goes_on_from_the_same_step(train, fake_gpu):
    """The tiny flow models have so few blocks that offloading would save nothing."""
    roomy = train("sdxl", **JOB)
    begun = fake_gpu(
        lambda training_module, _, step: step == 3 and QuantizedLinear not in map(type, training_module.modules())
    )
    tight = train("sdxl", **JOB | {"hardware": JOB["hardware"] | {"offload": False}})
    assert (begun, column(tight, "step")) == ([1, 2, 3, 3], [1, 2, 3])
    assert tight.read(Report).base_on_host > 0
    assert relative_error(tight, roomy) < 1e-4


def test_an_optimizer_that_does_not_fit_moves_to_the_host(train, fake_gpu, monkeypatch):
    job = JOB | {
        "method": {"kind": "full"},
        "hardware": JOB["hardware"] | {"micro_batch": 1, "gradient_checkpointing": True},
    }
    job["train"] = {"batch_size": 2, "steps": 2}
    roomy = train(**job)

    def run_out(*_):
        raise torch.OutOfMemoryError

    before(SingleDevice, "step", run_out, monkeypatch.setattr)
    tight = train(**job)
    assert (tight.read(Report).strategy, tight.read(Report).offload) == ("zero2", True)
    assert relative_error(tight, roomy) < 1e-3


def test_the_largest_bucket_is_tried_before_the_first_update_and_changes_nothing(
    train, fake_gpu, tmp_path, monkeypatch
):
    large = write_photos(tmp_path / "large", [(128, 128)], seed=9)
    job = JOB | {"train": {"steps": 6, "batch_size": 1}}
    job["data"] = [{"path": str(tmp_path / "photos")}, {"path": str(large), "resolution": 128}]
    seen = []
    fake_gpu(lambda _, batch, step: seen.append((step, batch.latents.shape[-2:].numel(), float(batch.weights.sum()))))
    tried = train(**job)
    assert (seen[0], len(seen)) == ((1, 16 * 16, 0), 7)
    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80).model_copy(update={"is_gpu": False}))
    assert identical(weights(tried), weights(train(**job)))
    assert len(seen) == 13


@pytest.mark.parametrize("strategy", usually(["ddp", "zero1", "zero2", "zero3", "fsdp"], "zero2"))
def test_trying_the_largest_bucket_changes_nothing_under_a_strategy(train, strategy, monkeypatch):
    job = JOB | {"hardware": JOB["hardware"] | {"devices": 2, "strategy": strategy, "micro_batch": 2}}
    untried = train(**job)
    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80))
    assert identical(weights(train(**job)), weights(untried))


def test_where_no_plan_fits_the_job_fails_in_words(train, fake_gpu):
    fake_gpu(lambda *_: True)
    with pytest.raises(Failure, match="ran out of memory with the smallest plan"):
        train(**JOB | {"hardware": JOB["hardware"] | {"offload": False, "offload_base": False}})
    assert train.run.read(Report).error_kind == "gpu_memory"


@pytest.mark.parametrize(
    "error",
    [RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), InductorError(torch.OutOfMemoryError(), None)],
    ids=["cublas", "inductor"],
)
def test_another_librarys_failed_allocation_counts_as_oom(train, fake_gpu, error):
    def fit(training_module, batch, step):
        if len(batch.captions) > 2:
            raise error

    fake_gpu(fit)
    run = train(**JOB)
    assert "The GPU's memory ran out at step 1" in run.log_file.read_text()
    assert column(run, "step") == [1, 2, 3]


@pytest.fixture
def offloading_is_fastest(monkeypatch):
    """Makes a small job's first plan take more host RAM than it must."""
    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80))
    ranks.prefer_the_host(monkeypatch.setattr)


@pytest.fixture
def statistics(tmp_path, monkeypatch):
    """Stands in for /proc/vmstat, so that a test can count its own kills as the OOM killer's."""
    monkeypatch.setattr(oom_killer, "STATISTICS", file := tmp_path / "vmstat")
    file.write_text("pgfault 7\noom_kill 0\n")
    return file


def test_a_failed_host_allocation_leads_to_a_plan_with_less_on_the_host(train, fake_gpu, offloading_is_fastest):
    def fit(training_module, batch, step):
        if step == 2 and QuantizedLinear in map(type, training_module.modules()):
            raise MemoryError

    begun = fake_gpu(fit)
    run = train("flux1", **JOB | {"hardware": JOB["hardware"] | {"offload": False}})
    assert "The host's memory ran out at step 2" in run.log_file.read_text()
    assert (begun, run.read(Report).base_on_host) == ([1, 2, 2, 3], 0)


@pytest.mark.parametrize("killed", usually([True, False], True))
def test_ranks_whose_host_runs_out_start_again_without_offload(
    train, in_ranks, offloading_is_fastest, statistics, killed
):
    job = JOB | {"method": {"kind": "full"}}
    in_ranks(ranks.host_too_small_to_offload, statistics if killed else None)
    run = train(**job)
    assert "The host's memory ran out" in run.log_file.read_text()
    assert (run.read(Report).offload, column(run, "step")) == (False, [1, 2, 3])
    assert relative_error(run, train(**job | {"hardware": JOB["hardware"] | {"offload": False}})) < 1e-4


def train_until_killed(job, folder, settings):
    train_task.current_device_spec = lambda devices: gpu(80)
    ranks.prefer_the_host()
    ranks.at_step(0, 0, 2, signal.SIGKILL)
    with open_run(job, folder, FileAccess(settings, submitted=False)) as (run, _):
        train_task.execute(run, settings)


@pytest.mark.parametrize("for_memory", [True, False])
def test_a_lone_process_that_the_kernel_killed_for_memory_resumes_with_less_on_the_host(
    train, bases, photos, settings, tmp_path, offloading_is_fastest, statistics, for_memory
):
    job = JOB | {"hardware": JOB["hardware"] | {"offload": False}}
    arguments = parse_job(small_job(bases("flux1"), photos, **job)), tmp_path / "killed", settings
    (process := ranks.WARM.Process(target=train_until_killed, args=arguments)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    statistics.write_text(f"oom_kill {10**9 * for_memory}\n")
    run = train("flux1", into="killed", **job)
    assert ("The host's memory ran out" in run.log_file.read_text()) == for_memory
    assert bool(run.read(Report).base_on_host) != for_memory


def test_a_restart_for_previews_keeps_the_training_plan(train):
    fallback = FallbackPolicy(train(train={"steps": 1}), gpu(80), FallbackLimits())
    with pytest.raises(RestartRequired) as raised, fallback.restarting_on_oom():
        raise RestartRequired("", FallbackLimits(preview_fallbacks=1)) from torch.OutOfMemoryError()
    assert fallback.with_less_vram()
    assert raised.value.limits == FallbackLimits(preview_fallbacks=1)


def test_a_sandbox_that_hides_the_kernels_files_still_trains(train, tmp_path, monkeypatch):
    for name in ("STATISTICS", "BOOT"):
        monkeypatch.setattr(oom_killer, name, tmp_path / "hidden")
    assert column(train(train={"steps": 1}), "step") == [1]


def test_where_no_plan_needs_less_of_the_host_the_job_fails_in_words(train, fake_gpu):
    def fit(*_):
        raise MemoryError

    fake_gpu(fit)
    with pytest.raises(Failure, match=r"host ran out of memory \(RAM\)"):
        train(**JOB)
