"""The defaults that decide how long a job takes: its length, its quantization and its previews."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.cards import gpu, with_real_sizes, workload
from tests.support import tinct, write_job, write_photos
from tinct_core.config.job_file import parse_job
from tinct_core.config.length import default_length
from tinct_core.config.optimizers import learning_rates
from tinct_core.config.overrides import changed_job
from tinct_core.families.catalog import FAMILIES
from tinct_core.planner.forecast import forecast
from tinct_core.planner.known_gpus import KNOWN_GPUS, described_device
from tinct_core.planner.quantization import choose_quantization
from tinct_core.queue.machines import Device, Machine
from tinct_core.runs.run import Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.prepare import prepare_job
from tinct_core.submission.presets import PresetRequest, preset_job
from tinct_core.submission.resume import job_for_resume
from tinct_core.system.errors import Refusal
from tinct_core.system.settings import GIB
from tinct_worker.dispatch import Dispatcher

HOUR = 3600
ONE = {"steps": 500, "train": {"batch_size": 1}}


@pytest.fixture
def real_size(bases, tmp_path):
    """A default job on five photos, whose base has the real model's sizes in its config. A check reads no more."""
    photos = write_photos(tmp_path / "large", sizes=[(1024, 1024)] * 5)

    def job(family, **tables):
        base = with_real_sizes(bases(family), family, tmp_path / family)
        return {"model": {"base": str(base)}, "data": [{"path": str(photos)}], **tables}

    return job


@pytest.fixture
def prepare(settings):
    return lambda fields, *device: prepare_job(
        parse_job(fields), FileAccess(settings, submitted=False), [described_device(*device)]
    )


@pytest.mark.parametrize(
    ("family", "pictures", "batch_size", "expected"),
    [
        ("sdxl", 5, None, (500, 1)),
        ("sdxl", 20, None, (500, 4)),
        ("sdxl", 500, None, (2000, 4)),
        ("sdxl", 50_000, None, (12_500, 4)),
        ("flux1", 1, None, (500, 1)),
        ("flux1", 5, None, (500, 1)),
        ("flux1", 5, 4, (125, 4)),
        ("flux1", 5, 64, (100, 64)),
        ("qwen-image", 30, None, (2000, 1)),
        ("qwen-image", 50_000, None, (12_500, 4)),
    ],
)
def test_the_default_length_and_batch(family, pictures, batch_size, expected):
    assert default_length(FAMILIES[family], pictures, pictures, batch_size) == expected


@pytest.mark.parametrize(
    ("family", "device", "hours", "quantize"),
    [("flux1", "RTX 4090", 1, "none"), ("qwen-image", "RTX 4090", 1.5, "w8a8"), ("flux1", "RTX 3060 12GB", 6, "w8a8")],
)
def test_a_default_lora_on_five_photos_is_done_in_an_evening(
    real_size, prepare, settings, family, device, hours, quantize
):
    fields = real_size(family)
    decisions = PresetRequest(
        data=fields["data"][0]["path"], base=fields["model"]["base"], subject="ohwx", preset="person"
    )
    person = preset_job(decisions, FileAccess(settings, submitted=False)).model_dump(exclude_unset=True)
    for job, steps in ((fields, 500), (person, 750)):
        check = prepare(job, device, 32).check()
        outlook = check.forecast
        assert (check.steps, check.job.train.batch_size, check.job.model.quantize) == (steps, 1, quantize)
        assert outlook.fits
        assert steps * outlook.seconds_a_step < outlook.seconds_in_all < hours * HOUR
        assert outlook.seconds_in_all == pytest.approx(sum(outlook.stages.values()), abs=1)
        assert 0 < outlook.stages["previews"] <= outlook.seconds_in_all / 10
        assert steps / check.job.samples.every >= 2.5


def test_previews_that_the_job_asks_for_are_kept_and_forecast(real_size, prepare):
    asked = prepare(real_size("qwen-image", samples={"prompts": ["a", "b", "c"], "every": 50}), "RTX 4090")
    assert (asked.job.samples.steps, asked.job.preview_size) == (50, (1024, 1024))
    assert asked.forecast.stages["previews"] > asked.forecast.stages["training"]
    sized = prepare(real_size("qwen-image", samples={"size": [640, 960], "steps": 30}), "RTX 4090")
    assert (sized.job.samples.steps, sized.job.preview_size) == (30, (640, 960))
    assert sized.forecast.stages["previews"] <= sized.forecast.seconds_in_all / 10


def test_class_prompts_and_the_sheet_are_priced_and_the_sheet_gives_way_to_rounds(real_size, prepare):
    def seconds(**samples):
        fields = real_size("flux1", samples={"prompts": ["a"], "every": 250, "strengths": []} | samples)
        return prepare(fields, "RTX 4090").forecast.stages["previews"]

    three_pictures = seconds()
    assert seconds(class_prompts=["b"]) == pytest.approx(2 * three_pictures, rel=0.15)
    assert seconds(seeds=4) == pytest.approx(4 * three_pictures, rel=0.01)
    assert 1.9 * three_pictures < seconds(strengths=[0.5, 0.75, 1.25]) < 3 * three_pictures
    for steps, has_sheet in ((50, False), (2000, True)):
        assert bool(prepare(real_size("flux1", train={"steps": steps}), "RTX 4090").job.samples.strengths) == has_sheet


def test_class_pictures_and_validation_are_in_the_forecast(real_size, prepare):
    stages = prepare(real_size("flux1", prior={"prompt": "a dog"}, validation={}), "RTX 4090").forecast.stages
    # 200 pictures of 28 forward passes, against 1,000 examples of about 3, which are compiled.
    assert stages["class pictures"] / stages["training"] == pytest.approx(1.8 * 1.3, rel=0.2)
    assert 0 < stages["validation"] < stages["training"] / 20


def chosen_format(job, device):
    return chosen[0] if (chosen := choose_quantization(job, [device])) else "none"


@pytest.mark.parametrize(
    ("family", "device", "expected"),
    [
        ("qwen-image", described_device("H100", 128), "none"),
        ("qwen-image", described_device("RTX 4090", 128), "w8a8"),
        ("flux1", described_device("RTX 4090"), "none"),
        ("flux1", described_device("RTX 3060", 16), "w8a8"),
        ("flux1", gpu(12, host=6), "nf4"),
        ("flux1", gpu(2, host=4), "none"),
        ("qwen-image", gpu(16, host=128, teraflops=150), "w8a8"),
        ("qwen-image", gpu(20, host=128, teraflops=2000), "int8"),  # It waits for the link either way.
        ("qwen-image", described_device("RTX 4090").model_copy(update={"failed_paths": {"int8"}}), "fp8"),
        ("qwen-image", described_device("RTX 4090").model_copy(update={"failed_paths": {"w8a8"}}), "int8"),
        ("flux1", described_device("RTX 3060", 16).model_copy(update={"has_bf16": False}), "int8"),
    ],
)
def test_the_base_is_quantised_only_where_that_pays(family, device, expected):
    device = device.model_copy(update={"failed_paths": frozenset(device.failed_paths)})
    assert chosen_format(workload(family, **ONE), device) == expected


def test_nf4_is_taken_where_it_is_twice_as_fast_as_8_bits():
    slow_link = gpu(18, host=128).rates.model_copy(update={"link_bytes_a_second": 1e9})
    assert chosen_format(workload("qwen-image", **ONE), gpu(18, host=128)) == "w8a8"
    assert (
        chosen_format(workload("qwen-image", **ONE), gpu(18, host=128).model_copy(update={"rates": slow_link})) == "nf4"
    )


def place(queue):
    """Runs a worker's placement, and once more when the defaults that it set out to resolve are there."""
    (dispatcher := Dispatcher(queue.jobs, queue.redis)).place()
    assert all(process.wait() == 0 for process in dispatcher.resolvers.running())
    dispatcher.place()


@pytest.mark.parametrize(("device", "expected"), [("RTX 4090", "w8a8"), ("H100", "none")])
def test_a_base_that_must_be_sharded_is_not_wholly_on_the_card(device, expected):
    assert (
        chosen_format(workload("qwen-image", hardware={"devices": 8}, **ONE), described_device(device, 128)) == expected
    )


def test_a_file_in_8_bits_is_not_rounded_again():
    assert chosen_format(replace(workload("qwen-image", **ONE), packed_bits=8), described_device("RTX 4090")) == "none"


@pytest.mark.parametrize("hardware", [{"precision": "fp32"}, {"offload_base": False}, {"micro_batch": 4}])
def test_no_hardware_value_brings_quantization_about(hardware):
    assert chosen_format(workload("flux1", hardware=hardware), described_device("RTX 4090")) == "none"


@pytest.mark.parametrize("family", ["flux1", "qwen-image"])
def test_more_host_memory_gives_no_slower_plan(family):
    """Only a host so small that nothing but NF4 fits it is left out, since NF4 is not worth a small gain."""
    job = workload(family, **ONE)
    for known in (known for known in KNOWN_GPUS if 12 <= known.gib <= 32 and known.model.startswith("RTX")):
        devices = [described_device(known.name, host) for host in (16, 32, 64)]
        names = [chosen_format(job, device) for device in devices]
        outlooks = [
            forecast(job.changed(model={"quantize": name}), [device])
            for name, device in zip(names, devices, strict=True)
            if name != "nf4"
        ]
        assert all(more.seconds_in_all <= less.seconds_in_all for less, more in pairwise(outlooks)), known.name


def test_what_was_resolved_is_shown_frozen_and_kept_on_resuming(real_size, prepare, settings, tmp_path):
    fields = real_size("qwen-image")
    planned = prepare(fields, "RTX 4090")
    assert any(
        re.search(r"quantised to w8a8, which makes the job [12]\.\d times as fast", line)
        for line in prepare(fields, "4090", 64).warnings
    )
    (run := Run(tmp_path / "run")).path.mkdir()
    run.initialize(planned.job, planned.manifest, planned.paths)
    assert (Run(run.path).written_job().model.quantize, planned.job.samples.steps) == ("w8a8", 20)
    assert job_for_resume(parse_job(fields), run, FileAccess(settings, submitted=False)) == planned.job


@pytest.mark.parametrize(("device", "expected"), [("RTX 4090", "w8a8"), ("H100", "none")])
def test_with_no_worker_present_it_is_resolved_at_the_first_placement(real_size, queue, device, expected):
    def place_on(name):
        machine = Machine(
            name="box", kind="gpu", devices=[Device(id="0", name=name)], device_specs={"0": described_device(name, 24)}
        )
        queue.machines.announce(machine)
        place(queue)
        attempt = run.state.attempt
        with run.changing_state() as state:
            state.withdraw(attempt.token)
        return Run(run.path).written_job().model.quantize

    run = queue.submit(parse_job(real_size("qwen-image")))
    queue.stop(run.id, "pause")
    queue.resume(run.id, {"compile": False})
    assert run.written_job().model.quantize == "auto"
    assert place_on(device) == expected
    assert ("quantised to w8a8" in run.log_file.read_text()) == (expected == "w8a8")
    assert Run(run.path).job.hardware.compile is False
    assert place_on("H200") == expected


def test_a_job_does_not_start_on_a_card_that_holds_only_another_format_than_it_resolves_to(real_size, queue):
    def announce(name):
        device = described_device(name, 64)
        queue.machines.announce(
            Machine(name=name, kind="gpu", devices=[Device(id=name, name=name)], device_specs={name: device})
        )
        place(queue)

    run = queue.submit(parse_job(real_size("qwen-image", hardware={"offload_base": False})))
    announce("4080")
    assert (Run(run.path).written_job().model.quantize, run.state.attempt) == ("w8a8", None)
    announce("H100")
    assert [share.machine for share in run.state.attempt.shares] == ["H100"]


@pytest.mark.parametrize(("prior", "offered"), [(None, 4), ({"prompt": "a dog"}, 2)])
def test_more_devices_than_pictures_are_offered_the_batch_that_uses_them(real_size, prepare, prior, offered):
    planned = prepare(real_size("flux1", hardware={"devices": 4}, prior=prior), "H100")
    assert (planned.job.train.batch_size, planned.check().batch_size_for_all_devices) == (1, offered)
    assert any(f"train.batch_size = {offered} " in warning for warning in planned.warnings)
    taken = changed_job(planned.job, {"train": {"batch_size": offered}}).model_dump(exclude_unset=True)
    assert prepare(taken, "H100").check().batch_size_for_all_devices is None


@pytest.mark.parametrize(
    ("name", "gib"), [("RTX 3060", 12), ("rtx3060 8gb", 8), ("NVIDIA GeForce RTX 4070 Ti SUPER", 16), ("A100-40GB", 40)]
)
def test_a_card_is_known_by_the_names_that_people_give_it(name, gib):
    assert described_device(name).memory == gib * GIB


@pytest.mark.parametrize(
    ("printed", "known"),
    [
        ("NVIDIA H100 80GB HBM3", "H100 80GB"),
        ("NVIDIA H100 PCIe", "H100 PCIe 80GB"),
        ("NVIDIA H200 NVL", "H200 141GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA A100-PCIE-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 80GB"),
        ("NVIDIA RTX A6000", "RTX A6000 48GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada 48GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000 96GB"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 96GB"),
        ("NVIDIA A10G", "A10 24GB"),
        ("Tesla T4", "T4 16GB"),
    ],
)
def test_a_card_is_known_by_the_name_that_its_driver_prints(printed, known):
    assert described_device(printed).name == known


@pytest.mark.parametrize("name", ["NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", "L40"])
def test_a_smaller_card_is_not_taken_for_its_namesake(name):
    with pytest.raises(Refusal, match="not a card that Tinct knows"):
        described_device(name)


def test_the_command_and_the_route_plan_for_a_described_card_alike(real_size, api, tmp_path):
    fields = real_size("qwen-image")
    job_file = write_job(tmp_path / "job.toml", fields)
    printed = json.loads(tinct("check", job_file, "--json", "--gpu", "RTX 4090", "--host-memory", 64).stdout)
    answered = api.post("/api/v1/jobs/check", json=fields, params={"gpu": "4090", "host_memory": 64}).json()
    assert (printed["forecast"], printed["job"]) == (answered["forecast"], answered["job"])
    assert printed["forecast"]["device"] == "RTX 4090 24GB"
    assert api.post("/api/v1/jobs/check", json=fields, params={"host_memory": 64}).status_code == 422
    with pytest.raises(Refusal, match=r"RX 7900 is not a card that Tinct knows; name the nearest of .*RTX 4090 24GB"):
        described_device("RX 7900")


def test_the_trigger_stands_for_its_placeholder_in_preview_prompts(real_size, prepare):
    fields = real_size("flux1", samples={"prompts": ["[trigger] on a beach"]})
    fields["data"][0]["trigger"] = "sks toy"
    assert prepare(fields, "H100").job.samples.prompts == ["sks toy on a beach"]


@pytest.mark.parametrize(
    ("family", "samples", "cause"),
    [("flux1", {}, "without classifier-free"), ("qwen-image", {"guidance": 1.0}, "at a guidance of 1")],
)
def test_a_negative_prompt_that_would_be_ignored_is_refused(real_size, prepare, family, samples, cause):
    with pytest.raises(Refusal, match=cause):
        prepare(real_size(family, samples=samples | {"negative_prompt": "blurry"}), "H100")


def test_every_denoiser_gets_the_learning_rate():
    flux = FAMILIES["flux1"]
    family = replace(flux, components={**flux.components, "transformer_2": flux.components["transformer"]})
    job = parse_job({"model": {"base": "a/b"}, "data": [{"path": "/photos"}], "train": {"learning_rate": 0.5}})
    assert learning_rates(job, family) == {"transformer": 0.5, "transformer_2": 0.5}
