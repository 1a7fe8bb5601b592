"""Tagging a data set with a tiny model in the layout of the WD14 taggers, whose weights are set by hand."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from tests.core.uploads.support import captions, create_dataset, encoded
from tinct_core.config.values import MAX_CAPTION_LENGTH
from tinct_core.engine.tasks.caption import caption_dataset, load_model
from tinct_core.queue.task_queue import check_captioning
from tinct_core.submission.access import FileAccess
from tinct_core.system.errors import Refusal
from tinct_core.uploads.datasets.captioning import Captioning
from tinct_core.uploads.datasets.store import Datasets
from tinct_core.uploads.datasets.tag_list import read_tags

SIDE = 16
TOP, BOTTOM, LEFT, CENTRE = (0, 8), (15, 8), (8, 0), (8, 8)
BGR_RED, BGR_BLUE, WHITE = (0, 0, 255), (255, 0, 0), (255, 255, 255)
TAGS = [  # A name, its category, its probability, and the colours that it needs at these rows and columns.
    ("sensitive", 9, 0.99, {}),
    ("^_^", 0, 0.5, {}),
    ("unlikely", 0, 0.3, {}),
    ("red_hair", 0, 0.9, {CENTRE: BGR_RED}),
    ("blue_hair", 0, 0.9, {CENTRE: BGR_BLUE}),
    ("letterboxed", 0, 0.7, {TOP: WHITE, BOTTOM: WHITE, LEFT: BGR_RED}),
    ("white_background", 0, 0.6, {TOP: WHITE, CENTRE: WHITE}),
    ("lookalike", 4, 0.8, {}),
    ("saber_(fate)", 4, 0.86, {CENTRE: BGR_BLUE}),
]
RED = Image.new("RGB", (64, 32), "red")


def save_tagger(folder, tags=TAGS, shape=("batch", SIDE, SIDE, 3), last="Sigmoid"):
    """Saves one linear layer. A tag's logit falls by 0.2 for each level that a colour is off."""
    weights, biases = np.zeros((SIDE, SIDE, 3, len(tags)), np.float32), np.zeros(len(tags), np.float32)
    for index, (_, _, probability, colours) in enumerate(tags):
        biases[index] = np.log(probability / (1 - probability))
        for place, colour in colours.items():
            weights[*place, :, index] = np.where(colour, 0.2, -0.2)
            biases[index] -= 0.2 * sum(colour)
    nodes = [
        helper.make_node("Flatten", ["input"], ["flat"]),
        helper.make_node("Constant", [], ["biases"], value=numpy_helper.from_array(biases)),
        helper.make_node("Gemm", ["flat", "weights", "biases"], ["logits"]),
        helper.make_node(last, ["logits"], ["output"]),
    ]
    graph = helper.make_graph(
        nodes,
        "tagger",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", len(tags)])],
        [numpy_helper.from_array(weights.reshape(-1, len(tags)), "weights")],
    )
    folder.mkdir(exist_ok=True)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    save_tag_list(folder, tags)
    return folder


def save_tag_list(folder, tags):
    rows = "".join(f"{index},{name},{category},100\n" for index, (name, category, *_) in enumerate(tags))
    (folder / "selected_tags.csv").write_text(f"tag_id,name,category,count\n{rows}")


def tags_of(picture, folder, **options):
    return load_model(Captioning(model=str(folder), **options))(picture)


def test_a_tagger_from_the_hub_sees_bgr_from_0_to_255_padded_with_white(settings, hub, tmp_path):
    hub.repositories["owner/tagger"] = save_tagger(tmp_path / "repository")
    (tmp_path / "repository" / "model.msgpack").touch()
    pictures = {"red.png": RED, "blue.png": Image.new("RGB", (9, 9), "blue"), "clear.png": Image.new("RGBA", (64, 64))}
    datasets = Datasets(settings)
    id = create_dataset(datasets, {name: encoded(picture) for name, picture in pictures.items()}).id

    def tag(**options):
        request = Captioning(model="owner/tagger", trigger="sks", **options)
        return caption_dataset(datasets, id, request, lambda stage, files: iter(files))

    check_captioning(Captioning(model="owner/tagger"), FileAccess(settings, submitted=True))
    assert "model.onnx" not in hub.downloads
    assert tag() == 3
    expected = {
        "red.png": "sks, red hair, letterboxed, ^_^",
        "blue.png": "sks, saber (fate), blue hair, ^_^",
        "clear.png": "sks, white background, ^_^",
    }
    assert captions(datasets, id) == expected
    assert "model.msgpack" not in hub.downloads
    assert tag() == 0
    assert tag(general_threshold=0.25, character_threshold=0.75, files=["blue.png"]) == 1
    assert captions(datasets, id)["blue.png"] == "sks, saber (fate), lookalike, blue hair, ^_^, unlikely"
    datasets.editor(id).undo()
    assert captions(datasets, id) == expected


def test_only_faces_keep_their_underscores(tmp_path):
    faces = ["0_0", "(o)_(o)", "+_-", "._.", "<o>_<o>", "<|>_<|>", ">_<", "6_9", ">_o", "u_u", "|_|", "||_||"]
    words = ["long_hair", "v_arms", "o-ring_top", "c.c._(cosplay)", "2b_(nier:automata)", "double_v"]
    save_tag_list(tmp_path, [(name, 0) for name in faces + words])
    assert [tag.text for tag in read_tags(tmp_path)] == faces + [word.replace("_", " ") for word in words]


def test_too_many_tags_lose_the_least_likely(tmp_path):
    many = [(f"{index:050}", 0, 0.9 - index / 1000, {}) for index in range(300)]
    caption = tags_of(RED, save_tagger(tmp_path, many[::-1]))
    assert 1000 < len(caption) < MAX_CAPTION_LENGTH
    assert caption.split(", ") == [name for name, *_ in many[: caption.count(",") + 1]]


@pytest.mark.parametrize("place", ["an initializer", "a node's attribute"])
def test_a_model_that_names_another_file_is_refused(tmp_path, monkeypatch, place):
    model = onnx.load(save_tagger(tmp_path) / "model.onnx")
    tensor = model.graph.initializer[0] if place == "an initializer" else model.graph.node[1].attribute[0].t
    (tmp_path / "other.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "other.bin")
    tensor.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refusal, match="keeps weights in other files"):
        tags_of(RED, tmp_path)


@pytest.mark.parametrize(
    ("options", "files", "cause"),
    [
        ({"shape": (1, 3, SIDE, SIDE)}, {}, "takes inputs of the shapes"),
        ({"last": "Identity"}, {}, "not probabilities"),
        ({}, {"model.onnx": b"cut off"}, "cannot be loaded as a tagger"),
        ({}, {"model.onnx": None}, "tagger with no model.onnx"),
        ({}, {"selected_tags.csv": b"name,category\nsolo,0\n"}, "9 outputs for the 1 rows"),
        ({}, {"selected_tags.csv": b"name,category\nsolo\n"}, "a numbered category"),
        ({}, {"selected_tags.csv": b"\xff\xfe"}, "cannot be read as CSV"),
    ],
)
def test_another_kind_of_tagger_is_refused_in_words(tmp_path, options, files, cause):
    save_tagger(tmp_path, **options)
    for name, content in files.items():
        (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        tags_of(RED, tmp_path)


def test_a_setting_that_the_model_would_ignore_is_refused(tmp_path, settings):
    for name in ("config.json", "preprocessor_config.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    access = FileAccess(settings, submitted=False)
    with pytest.raises(Refusal, match="general_threshold: is only for a tagger"):
        check_captioning(Captioning(model=str(tmp_path), general_threshold=0.5), access)
    with pytest.raises(Refusal, match="prompt: means nothing to a tagger"):
        check_captioning(Captioning(model=str(save_tagger(tmp_path / "tagger")), prompt="a photo of"), access)


def test_onnx_runtimes_telemetry_is_off_before_it_can_load():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import os, tinct_core; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"
