"""Every family's CUDA path, from caching to a verified file, on a pretend GPU."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.engine import pretend_cuda, ranks
from tests.support import cases, merged, small_job, usually
from tinct_core.config.job_file import parse_job
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.tasks.train import execute
from tinct_core.families.catalog import FAMILIES
from tinct_core.planner import step_time
from tinct_core.runs.run import Report, Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.errors import Failure

WITH_CLIP = [name for name, entry in FAMILIES.items() if entry.trainable_encoders]
WITH_GRAPHS = [name for name, entry in FAMILIES.items() if not entry.reads_mask]
JOB = {
    "train": {"steps": 1},
    "samples": {"prompts": ["sks toy"], "steps": 2},
    "hardware": {"compile": False},
}
VARIANTS = {
    "lora": {},
    "offloaded": {"hardware": {"offload_base": True, "gradient_checkpointing": True}},
    "int8": {"model": {"quantize": "int8"}},
    "w8a8": {"model": {"quantize": "w8a8"}},
    "fp8 offloaded": {"model": {"quantize": "fp8"}, "hardware": {"offload_base": True}},
    "nf4": {"model": {"quantize": "nf4"}},
    "dora": {"method": {"kind": "dora"}, "hardware": {"precision": "fp32"}},
    "lokr": {"method": {"kind": "lokr"}, "train": {"loss": "huber", "ema_decay": 0.9}},
    "full": {"method": {"kind": "full"}},
    "text encoder": {"method": {"text_encoder": True}, "hardware": {"precision": "fp16"}},
    "prior": {"prior": {"prompt": "a toy", "images": 1}, "validation": {"every": 1}},
}
USUAL = {
    "sd15": "text encoder",
    "sd2": None,  # Its code is that of sd15.
    "sdxl": "lora",
    "sd3": "dora",
    "flux1": "fp8 offloaded",
    "flux2-klein": "nf4",
    "qwen-image": "w8a8",
    "z-image": "offloaded",
    "krea2": "full",
}


def train_job(job, folder, settings, prepare):
    if prepare:
        prepare()
    with open_run(job, folder, FileAccess(settings, submitted=False)) as (run, _):
        execute(run, settings)


@pytest.fixture
def train_on_cuda(tmp_path, bases, photos, settings):
    """Trains in a process of its own, which first calls `prepare`."""

    def train(family, changes, prepare=None):
        job, run = parse_job(small_job(bases(family), photos, **merged(JOB, changes))), tmp_path / "run"
        with ProcessPoolExecutor(1, ranks.WARM) as process:
            assert process.submit(pretend_cuda.call, train_job, job, run, settings, prepare).result() > 0
        return Run(run)

    return train


def assert_all_went_well(run):
    report, log = run.read(Report), run.log_file.read_text()
    assert (report.device, report.verification.problems, report.failed_previews) == (pretend_cuda.NAME, [], [])
    assert list(run.samples.iterdir())
    assert "same device" not in log  # Some steps may fail without ending the job.


@pytest.mark.parametrize(
    ("family", "variant"),
    cases(
        [
            (family, variant)
            for family in FAMILIES
            for variant in VARIANTS
            if variant != "text encoder" or family in WITH_CLIP
        ],
        lambda family, variant: USUAL.get(family, "lora") == variant,
    ),
)
def test_a_job_keeps_each_tensor_on_the_right_device(train_on_cuda, family, variant):
    run = train_on_cuda(family, VARIANTS[variant])
    assert_all_went_well(run)
    assert bool(run.read(Report).base_on_host) == ("offloaded" in variant)


@pytest.mark.parametrize("optimizer", usually(["adamw", "prodigy", "lion", "adafactor"], "adamw"))
def test_a_resumed_job_keeps_each_tensor_on_the_right_device(train_on_cuda, optimizer):
    learning_rate = 100.0 if optimizer == "prodigy" else 1e-3  # Its first steps are too small to verify.
    job = {"train": {"optimizer": optimizer, "learning_rate": learning_rate, "ema_decay": 0.9, "steps": 2}}
    train_on_cuda("z-image", job)
    run = train_on_cuda("z-image", merged(job, {"train": {"steps": 3}}))
    assert "Resuming after step 2" in run.log_file.read_text()
    assert_all_went_well(run)


def record_for_free():
    """Makes the planner choose CUDA graphs even for a job of one step."""
    step_time.SECONDS_TO_RECORD = 0


@pytest.mark.parametrize("family", usually(WITH_GRAPHS, "flux1"))
def test_a_pass_that_is_planned_as_a_graph_never_waits_for_the_device(train_on_cuda, family):
    run = train_on_cuda(family, {"hardware": {"compile": "auto"}}, record_for_free)
    assert run.read(Report).cuda_graphs, run.log_file.read_text()


def scale_a_gradient_on_the_host():
    forward = TrainingModule.forward

    def with_hook(training_module, batch):
        losses = forward(training_module, batch)
        losses.register_hook(lambda gradient: gradient * torch.ones(len(gradient)))
        return losses

    TrainingModule.forward = with_hook


def leave_weights_on_the_host():
    TrainingModule.to_device = lambda *_, **__: None


@pytest.mark.parametrize("plant", [leave_weights_on_the_host, scale_a_gradient_on_the_host])
def test_a_planted_mismatch_is_caught(train_on_cuda, plant):
    with pytest.raises(Failure, match="Expected all tensors to be on the same device"):
        train_on_cuda("flux1", {"samples": {"prompts": []}, "hardware": {"precision": "fp32"}}, plant)
