"""Full fine-tunes on one card: what `train.weights = "auto"` becomes, what then fits, and that a run keeps it."""

import pytest

from tests.cards import gpu, with_real_sizes, workload
from tests.support import merged, write_photos
from tinct_core.config.job_file import parse_job
from tinct_core.planner.known_gpus import described_device
from tinct_core.planner.search import Planner
from tinct_core.planner.weight_format import needs_bf16_weights
from tinct_core.runs.run import Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.prepare import prepare_job
from tinct_core.submission.resume import job_for_resume
from tinct_core.system.errors import Refusal
from tinct_core.system.settings import GIB

RTX_4090 = described_device("RTX 4090", 32)


def full(family="sdxl", hardware={}, **train):  # noqa: B006 (it is only read)
    return workload(family, buckets=5, method={"kind": "full"}, train=train, hardware=hardware)


@pytest.fixture
def sdxl(bases, tmp_path):
    base = with_real_sizes(bases("sdxl"), "sdxl", tmp_path / "sdxl")
    photos = write_photos(tmp_path / "large", sizes=[(1024, 1024), (896, 1152)])
    return {"model": {"base": str(base)}, "data": [{"path": str(photos)}], "method": {"kind": "full"}}


@pytest.mark.parametrize(
    ("job", "device", "weights", "fused"),
    [
        (full(), "RTX 4090", "bf16", False),
        (full(), "H100", "fp32", False),
        (full(optimizer="adafactor"), "RTX 3060", "bf16", True),
        (full("flux2-klein", optimizer="adafactor", batch_size=1), "RTX 4090", "fp32", True),
        (full("flux2-klein", optimizer="adafactor"), "RTX 4090", "bf16", False),
        (full("z-image", optimizer="adafactor", batch_size=1), "RTX 4090", "bf16", True),
    ],
)
def test_it_fits_with_no_offloading_and_in_bf16_only_if_it_must(job, device, weights, fused):
    device = described_device(device, 32)
    assert needs_bf16_weights(job, [device]) == (weights == "bf16")
    planner = Planner(job.changed(train={"weights": weights}), device)
    assert (planner.has_room, planner.best.plan.strategy, planner.best.plan.fused_backward) == (True, "single", fused)


def test_auto_stays_fp32_where_bf16_would_be_refused_or_would_not_help():
    for job in (full(optimizer="prodigy"), full(hardware={"offload": True}), full("flux1"), workload("qwen-image")):
        assert not needs_bf16_weights(job, [RTX_4090])
    assert not needs_bf16_weights(full(), [RTX_4090.model_copy(update={"failed_paths": frozenset({"bf16_weights"})})])
    assert needs_bf16_weights(full(hardware={"precision": "fp32", "micro_batch": 4}), [RTX_4090])


def test_bf16_weights_are_never_sharded_and_a_step_is_fused_only_on_one_device():
    for devices, expected in ((1, {("single", False), ("single", True)}), (4, {("ddp", False)})):
        candidates = Planner(full(hardware={"devices": devices}, weights="bf16"), gpu(8)).candidates
        assert {(plan.strategy, plan.fused_backward) for plan, _, _ in candidates} == expected


def test_a_fused_step_takes_twice_as_long_only_if_it_clips():
    def seconds(fused, **train):
        job = full(hardware={"fused_backward": fused, "gradient_checkpointing": True, "micro_batch": 4}, **train)
        return Planner(job, gpu(80)).best.step_seconds

    assert seconds(True) == 2 * seconds(False) == 2 * seconds(True, max_grad_norm=0)


def test_the_choice_is_shown_and_frozen_and_an_older_run_stays_fp32(sdxl, settings, tmp_path):
    access = FileAccess(settings, submitted=False)
    prepared = prepare_job(parse_job(sdxl), access, [RTX_4090])
    assert (prepared.job.train.weights, prepared.forecast.fits) == ("bf16", True)
    assert any("train in bf16" in line for line in prepared.warnings)
    (run := Run(tmp_path / "run")).path.mkdir()
    run.initialize(prepared.job, prepared.manifest, prepared.paths)
    assert job_for_resume(parse_job(sdxl), run, access) == prepared.job
    with pytest.raises(Refusal, match=r"hardware.strategy: fsdp keeps fp32 weights"):
        job_for_resume(parse_job(sdxl | {"hardware": {"strategy": "fsdp"}}), run, access)
    with pytest.raises(Refusal, match=r"train.weights: was 'bf16'"):
        job_for_resume(parse_job(sdxl | {"train": {"weights": "fp32"}}), run, access)
    run.job_file.write_text(run.job_file.read_text().replace('weights = "bf16"\n', ""))
    assert job_for_resume(parse_job(sdxl), Run(run.path), access).train.weights == "fp32"


def test_with_no_worker_present_it_waits_for_a_card_that_holds_it_in_bf16(sdxl, queue):
    run = queue.submit(parse_job(merged(sdxl, {"model": {"quantize": "none"}})))
    queue.stop(run.id, "pause")
    queue.resume(run.id, {"compile": False})
    assert (run.awaits_gpu_defaults, run.written_job().train.weights) == (True, "auto")
    assert any(need.device < 22 * GIB and need.host < 4 * GIB for need in run.state.needs.footprints)
    disk = run.state.needs.disk
    run.resolve_gpu_defaults([RTX_4090])
    assert run.state.needs.disk == disk
    assert (run.awaits_gpu_defaults, run.written_job().train.weights) == (False, "bf16")
    run.job_file.write_text(run.job_file.read_text().replace('weights = "bf16"\n', ""))
    assert not run.awaits_gpu_defaults


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train": {"weights": "bf16", "optimizer": "prodigy"}}, "train.weights: must be fp32"),
        ({"train": {"weights": "bf16"}, "hardware": {"offload": True}}, "hardware.offload: zero2 keeps fp32"),
        ({"hardware": {"fused_backward": True, "devices": 2}}, "fused_backward: needs one device"),
        ({"hardware": {"fused_backward": True}, "train": {"optimizer": "prodigy"}}, "does not work with prodigy"),
        ({"hardware": {"fused_backward": True}, "method": {"kind": "lora"}}, "applies only where method.kind is full"),
    ],
)
def test_what_cannot_work_is_refused(sdxl, settings, tables, message):
    with pytest.raises(Refusal, match=message):
        prepare_job(parse_job(sdxl | tables), FileAccess(settings, submitted=False), [RTX_4090])
