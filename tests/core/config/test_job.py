import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, get_args

import pytest

from tests.support import small_job, write_job, write_photos
from tinct_core.config import job_file, overrides
from tinct_core.config.dotted_names import OPTIONS, declared_options
from tinct_core.config.job import Job
from tinct_core.config.job_file import job_fields, job_toml, load_job, parse_job
from tinct_core.config.options import PathTo
from tinct_core.config.overrides import changed_job, nested
from tinct_core.config.paths import path_mark
from tinct_core.config.values import Location
from tinct_core.submission.access import FileAccess
from tinct_core.submission.prepare import prepare_job
from tinct_core.system.errors import Refusal


@pytest.mark.parametrize(
    ("change", "field", "cause"),
    [
        ({"train": {"stpes": 3}}, "train.stpes", "did you mean steps?"),
        ({"colour": "red"}, "colour", "unknown key"),
        ({"train": {"steps": 0}}, "train.steps", "must be at least 1"),
        ({"train": {"steps": True}}, "train.steps", "must be a whole number"),
        ({"train": {"epochs": 2}}, "train.epochs", "together with train.steps"),
        ({"train": {"resolution": 100}}, "train.resolution", "multiple of 32"),
        ({"train": {"learning_rate": float("nan")}}, "train.learning_rate", "finite"),
        ({"hardware": {"micro_batch": "many"}}, "hardware.micro_batch", "must be auto or a whole number"),
        ({"method": {"kind": "dreambooth"}}, "method.kind", "lokr or full"),
        ({"method": {"kind": "full", "rank": 4}}, "method.rank", "only where method.kind is lora"),
        ({"train": {"text_encoder_learning_rate": 1e-5}}, "train.text_encoder_learning_rate", "text_encoder is true"),
        ({"model": {"clip_skip": 4}}, "model.clip_skip", "only 3 layers"),
        ({"model": None}, "model", "required"),
        ({"data": []}, "data", "not be empty"),
        ({"data": [{"path": "/a", "prompt": " "}]}, "data[0].prompt", "blank"),
        ({"data": [{"path": "/a\0b"}]}, "data[0].path", "control characters"),
        ({"prior": {"images": 2}}, "prior.prompt", "required"),
        ({"data": [{"path": "/" + "a" * 300}]}, "data[0].path", "255 bytes"),
        ({"hardware": {"strategy": "fsdp", "offload": True}}, "hardware.offload", "does not work with fsdp"),
        ({"hardware": {"offload": True}, "train": {"optimizer": "adafactor"}}, "train.optimizer", "zero2 cuts them up"),
        ({"hardware": {"strategy": "fsdp"}, "train": {"optimizer": "prodigy"}}, "train.optimizer", "what is learned"),
        ({"name": "../escape"}, "name", "file name"),
        ({"name": "犬" * 80}, "name", "200 bytes"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_with_its_field_and_cause(refused, change, field, cause):
    assert cause in refused(**change)[field]


def test_options_are_checked_against_the_family(refused):
    assert "family is sd15 or sd2" in refused("sdxl", model={"clip_skip": 2})["model.clip_skip"]
    for rates, cause in (([1e-5], "2 text encoder(s)"), ([0, 0], "is zero"), (0, "is zero")):
        problems = refused("sdxl", method={"text_encoder": True}, train={"text_encoder_learning_rate": rates})
        assert cause in problems["train.text_encoder_learning_rate"]


@pytest.mark.parametrize(
    ("method", "rate"), [({}, 1e-4), ({"kind": "full"}, 5e-6), ({"kind": "full", "text_encoder": True}, 2e-6)]
)
def test_defaults_suit_the_method_and_resolving_them_twice_changes_nothing(prepare, settings, method, rate):
    job = prepare("sdxl", method=method, train=None, samples=None).job
    assert (job.train.learning_rate, job.train.steps, job.train.batch_size) == (rate, 500, 1)
    assert (job.train.resolution, job.samples.guidance, job.samples.prompts) == (64, 5, ["sks toy, view 0"])
    fields = tomllib.loads(job_toml(job))
    assert fields["method"].get("alpha") == (None if method else 16)
    assert "clip_skip" not in fields["model"]
    assert job_fields(prepare_job(parse_job(fields), FileAccess(settings, submitted=False)).job) == fields


def test_check_says_when_a_batch_cannot_keep_every_device_busy(prepare):
    check = prepare(hardware={"devices": 2, "machines": 2}, train={"batch_size": 3}).check()
    assert (check.strategy, check.world_size) == ("ddp", 4)
    assert check.warnings[1:] == [
        "A step has 3 picture(s) for 4 devices, so 1 would do nothing useful. "
        "Set train.batch_size = 4 to use them all, "
        "or use fewer devices."
    ]
    assert prepare(hardware={"devices": 4}, prior={"prompt": "a toy"}).warnings == check.warnings[:1]  # A crop.


def test_epochs_count_repeats(prepare, photos):
    prepared = prepare(data=[{"path": str(photos), "repeats": 3}], train={"steps": None, "epochs": 2, "batch_size": 4})
    assert (prepared.check().steps, prepared.job.train.steps) == (8, None)


def test_paths_start_at_the_job_file_and_a_hub_id_stays_one(tmp_path, monkeypatch):
    write_photos(tmp_path / "project" / "models" / "vae")
    fields = small_job("owner/model", "photos", model={"vae": "models/vae"}, prior={"prompt": "a", "path": "~/class"})
    monkeypatch.chdir(tmp_path)
    job = load_job(write_job(Path("project/job.toml"), fields))
    assert (job.model.base, job.model.vae) == ("owner/model", str(tmp_path / "project/models/vae"))
    assert (job.data[0].path, job.prior.path) == (str(tmp_path / "project/photos"), str(Path.home() / "class"))


@pytest.mark.parametrize("content", ["model", "pictures"])
def test_a_new_option_that_is_marked_as_a_path_is_resolved_and_checked(tmp_path, monkeypatch, settings, content):
    class JobWithControl(Job):
        control: Annotated[Location | None, PathTo(content)] = None

    # This stands for adding the field to `Job` itself.
    monkeypatch.setattr(job_file, "Job", JobWithControl)
    monkeypatch.setattr(overrides, "Job", JobWithControl)
    monkeypatch.setitem(OPTIONS, "control", [*declared_options(JobWithControl)][-1])

    job = load_job(write_job(tmp_path / "job.toml", small_job("owner/model", "dataset:a", control="depth/maps")))
    assert job.control == str(tmp_path / "depth/maps")
    with pytest.raises(Refusal, match=r"^control: .* leads outside"):
        prepare_job(job, FileAccess(settings, submitted=True))
    FileAccess(replace(settings, allowed_paths=(tmp_path / "depth",)), submitted=True).check_job(job)


@pytest.mark.parametrize("option", [name for name in OPTIONS if path_mark(name)])
def test_a_submitted_job_may_name_no_path_outside_the_allowed_folders(tmp_path, settings, option):
    job = changed_job(parse_job(small_job("owner/model", "dataset:a")), nested({option: str(tmp_path / "private")}))
    with pytest.raises(Refusal, match=rf"^{re.escape(option)}: .* leads outside"):
        prepare_job(job, FileAccess(replace(settings, allowed_paths=(tmp_path / "public",)), submitted=True))


def test_every_option_that_takes_a_location_is_marked_as_a_path():
    fields = {name: option.table.model_fields[option.key] for name, option in OPTIONS.items()}
    validator = repr(get_args(Location)[-1])
    takes_location = {name for name, field in fields.items() if validator in repr((field.annotation, field.metadata))}
    assert takes_location == {name for name in OPTIONS if path_mark(name)} > {"model.base", "data[0].mask_path"}


def test_overrides_by_dotted_name_reach_into_one_source_and_replace_the_length():
    job = parse_job(small_job("a/b", "/first", validation={}))
    changed = changed_job(job, nested({"data[0].flip": True, "data[1].path": "/second", "train.epochs": 2}))
    assert job_fields(changed)["data"] == [{"path": "/first", "flip": True}, {"path": "/second"}]
    assert (changed.train.steps, changed.train.epochs, changed.validation) == (None, 2, job.validation)
    assert job_fields(changed_job(changed, {"data": [{"path": "/only"}]}))["data"] == [{"path": "/only"}]
    with pytest.raises(Refusal, match="is not an option"):
        nested({"learning_rate": 1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_job_file_reads_the_same_however_notepad_saved_it(tmp_path, encoding):
    text = '[model]\r\nbase = "a/b"\r\n[[data]]\r\npath = "p"\r\nprompt = "a photo of sks at the café"\r\n'
    (tmp_path / "job.toml").write_bytes(text.encode(encoding))
    assert load_job(tmp_path / "job.toml").data[0].prompt == "a photo of sks at the café"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b'a = "C:\\Users"', "line 1"),
        (b"\0\1\2\xff", "not text"),
        (b"#" * 2**21, "MiB"),
    ],
    ids=["missing", "backslash", "binary", "huge"],
)
def test_an_unreadable_job_file_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        load_job(tmp_path / "job.toml")
