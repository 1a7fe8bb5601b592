"""Captioning a data set with tiny image-to-text models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save as serialized

from tests.core.uploads.support import captions, create_dataset, png
from tests.engine.tasks.support import save
from tinct_core.engine.tasks import caption
from tinct_core.engine.tasks.caption import caption_dataset, load_model
from tinct_core.engine.tasks.queued_task import run_task
from tinct_core.queue.task_queue import check_captioning
from tinct_core.queue.tasks import Task
from tinct_core.runs.run import Report, Run
from tinct_core.submission.access import FileAccess
from tinct_core.system.errors import Refusal
from tinct_core.uploads.datasets.captioning import Captioning
from tinct_core.uploads.datasets.store import Datasets


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    return save("blip", tmp_path_factory.mktemp("blip"))


@pytest.fixture
def datasets(settings, monkeypatch):
    monkeypatch.setattr(caption, "MAX_NEW_TOKENS", 4)
    return Datasets(settings)


@pytest.fixture
def dataset_id(datasets):
    files = {f"{name}.png": png(seed) for seed, name in enumerate("abcd")}
    return create_dataset(datasets, files | {"a.txt": "mine", "z.png": b"broken"}).id


def untracked(stage, files):
    return iter(files)


def authors(datasets, dataset_id):
    return [entry.author for entry in datasets.entries(dataset_id)][:4]


@pytest.mark.parametrize("kind", ["blip", "encoder-decoder", "chat"])
def test_each_kind_of_model_captions_greedily(datasets, dataset_id, tmp_path, kind):
    request = Captioning(model=str(save(kind, tmp_path / kind)), prompt="photo of", trigger="sks")
    assert caption_dataset(datasets, dataset_id, request, untracked) == 3
    first = captions(datasets, dataset_id)
    assert (first["a.png"], first["z.png"]) == ("mine", None)
    assert first["b.png"].startswith("sks, word" if kind == "chat" else "sks, photo of word")
    assert first["b.png"].count("word") == 4  # The fixture's limit on new tokens.

    datasets.editor(dataset_id).set_captions({"b.png": ""})
    assert caption_dataset(datasets, dataset_id, request, untracked) == 1
    assert captions(datasets, dataset_id) == first


def test_a_persons_caption_is_replaced_only_when_asked(datasets, dataset_id, blip, settings):
    web = Datasets(settings)

    def typing(text):
        def track(stage, files):
            web.editor(dataset_id).set_captions({"b.png": text})
            yield from files

        return track

    assert caption_dataset(datasets, dataset_id, Captioning(model=str(blip)), typing("typed")) == 2
    assert authors(web, dataset_id) == ["person", "person", "model", "model"]
    web.editor(dataset_id).set_captions({"c.png": "edited"})
    assert caption_dataset(datasets, dataset_id, Captioning(model=str(blip), trigger="sks"), untracked) == 1
    assert [text[:6] for text in captions(web, dataset_id).values() if text] == ["mine", "typed", "edited", "sks, w"]

    assert (
        caption_dataset(datasets, dataset_id, Captioning(model=str(blip), overwrite=True), typing("typed again")) == 3
    )
    assert authors(web, dataset_id) == ["model", "person", "model", "model"]
    assert web.editor(dataset_id).undo().changed == 3
    assert authors(web, dataset_id) == ["person", "person", "person", "model"]
    selection = Captioning(model=str(blip), overwrite=True, files=["c.png", "removed meanwhile.png"])
    assert caption_dataset(datasets, dataset_id, selection, untracked) == 1
    assert authors(web, dataset_id) == ["person", "person", "model", "model"]


def test_undoing_a_running_captioning_stops_it(datasets, dataset_id, blip, settings):
    def undone_after_one(stage, files):
        first, *others = files
        yield first
        Datasets(settings).editor(dataset_id).undo()
        yield from others

    caption_dataset(datasets, dataset_id, Captioning(model=str(blip)), undone_after_one)
    assert authors(datasets, dataset_id) == ["person", "none", "none", "none"]


@pytest.mark.parametrize("running", [False, True])
def test_captioning_ends_quietly_if_its_data_set_is_deleted(datasets, dataset_id, blip, settings, monkeypatch, running):
    (folder := Run(settings.home / "task")).write(Task(subject=dataset_id, captioning=Captioning(model=str(blip))))
    if running:
        monkeypatch.setattr(caption, "load_model", lambda request: datasets.delete(dataset_id) or load_model(request))
    else:
        datasets.delete(dataset_id)
    run_task(folder, settings)
    log = folder.log_file.read_text()
    assert ("The data set was deleted." in log, "Skipped" in log, folder.read(Report).error) == (True, False, None)
    assert list(datasets.root.iterdir()) == []


def test_a_killed_run_goes_on_where_it_stopped(datasets, dataset_id, blip, settings):
    def killed(stage, files):
        yield from list(files)[:2]
        raise KeyboardInterrupt

    request = Captioning(model=str(blip), overwrite=True)
    with pytest.raises(KeyboardInterrupt):
        caption_dataset(datasets, dataset_id, request, killed)
    assert authors(datasets, dataset_id) == ["model", "model", "none", "none"]
    assert caption_dataset(Datasets(settings), dataset_id, request, untracked) == 2


def test_a_hub_model_is_checked_without_its_weights(datasets, dataset_id, blip, hub, settings, tmp_path):
    hub.repositories["owner/blip"] = shutil.copytree(blip, tmp_path / "repository")
    (tmp_path / "repository" / "pytorch_model.bin").touch()
    request = Captioning(model="owner/blip")
    check_captioning(request, FileAccess(settings, submitted=True))
    assert "model.safetensors" not in hub.downloads
    assert caption_dataset(datasets, dataset_id, request, untracked) == 3
    assert "pytorch_model.bin" not in hub.downloads
    for model, cause in [("owner/none", "check the spelling"), (str(blip), "ALLOWED_PATHS"), ("blip", "neither")]:
        with pytest.raises(Refusal, match=cause):
            check_captioning(Captioning(model=model), FileAccess(settings, submitted=True))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.safetensors": None}, "no safetensors"),
        ({"model.safetensors": None, "model.safetensors.index.json": {"weight_map": {"a": "config.json"}}}, "pickle"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "code of its own"),
        ({"config.json": {"text_config": {"_attn_implementation_internal": "owner/kernel"}}}, "code of its own"),
        ({"config.json": None}, "no readable config.json"),
        ({"tokenizer_config.json": None}, "image-to-text"),
        ({"adapter_config.json": {}}, "is an adapter"),
    ],
)
def test_an_unusable_model_is_refused_before_queueing(blip, tmp_path, settings, changes, cause):
    folder = shutil.copytree(blip, tmp_path / "model")
    for name, content in changes.items():
        (folder / name).unlink() if content is None else (folder / name).write_text(json.dumps(content))
    with pytest.raises(Refusal, match=cause):
        check_captioning(Captioning(model=str(folder)), FileAccess(settings, submitted=False))


def test_damaged_weights_are_refused_in_words(datasets, dataset_id, blip, tmp_path):
    folder = shutil.copytree(blip, tmp_path / "model")
    for content, cause in [(b"cut off", "cannot be loaded"), (serialized({"other": torch.ones(1)}), "no weights for")]:
        (folder / "model.safetensors").write_bytes(content)
        with pytest.raises(Refusal, match=cause):
            caption_dataset(datasets, dataset_id, Captioning(model=str(folder)), untracked)
