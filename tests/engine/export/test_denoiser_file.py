"""A flow family's full fine-tune as one file, and the streaming by which a full model is written and verified."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file
from torch import nn

from tests.engine.export.support import tamper, verify_again
from tests.engine.families.loading import FLOW_FAMILIES
from tests.engine.families.real_size import real_denoiser
from tests.engine.original_layouts import original
from tests.engine.weights import identical, weights
from tests.support import usually
from tests.tiny import REAL
from tinct_core.engine.export import full_model, streaming
from tinct_core.engine.model.checkpoint_conversion import WRITERS
from tinct_core.engine.model.packed import PackedTensor
from tinct_core.engine.model.quantization import CODECS
from tinct_core.engine.model.tensor_files import lazily_cast, save_reproducibly
from tinct_core.families.catalog import FAMILIES
from tinct_core.runs.run import Report, Run

PREFIX = "model.diffusion_model."
FULL = {"method": {"kind": "full"}, "train": {"steps": 1}, "output": {"dtype": "fp16"}}


@pytest.mark.parametrize("base", REAL)
def test_at_real_size_every_row_goes_where_the_makers_have_it_and_nothing_is_copied(base):
    family, model = REAL[base][0], real_denoiser(base)
    # Layers are only ever cut and joined by rows, so one column stands for a matrix.
    rows = {name: torch.rand(len(tensor), *[1] * (tensor.ndim - 1)) for name, tensor in model.state_dict().items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "state_dict", lambda: rows)
        written = WRITERS["transformer"](model, FAMILIES[family].layout)
    assert identical({key: torch.cat(pieces) for key, pieces in written.items()}, original(family, rows))
    storages = {piece.untyped_storage().data_ptr() for pieces in written.values() for piece in pieces}
    assert storages == {tensor.untyped_storage().data_ptr() for tensor in rows.values()}


@pytest.mark.parametrize("family", usually(FLOW_FAMILIES, "flux1"))
def test_a_flow_model_is_exported_as_one_verified_file_too(reference, family):
    run = reference({"family": family, **FULL})
    assert run.read(Report).verified
    in_folder = load_file(run.output / "model/transformer/diffusion_pytorch_model.safetensors")
    assert all(in_folder[name.removeprefix("transformer.")].equal(value.half()) for name, value in weights(run).items())
    expected = {PREFIX + key: tensor for key, tensor in original(family, in_folder).items()}
    assert identical(load_file(run.output / "model.safetensors"), expected)
    assert "put model.safetensors in `models/diffusion_models`" in (run.output / "README.md").read_text()
    for clip in FAMILIES[family].trainable_encoders:  # ComfyUI knows a CLIP by this key.
        assert "text_model.encoder.layers.0.mlp.fc1.weight" in load_file(run.output / f"model/{clip}/model.safetensors")


TAMPERINGS = {
    "queries for keys": (lambda key, value: (key, value.flip(0) if "qkv" in key else value), "prediction is"),
    "the scale first": (
        lambda key, value: (key, value.roll(len(value) // 2, 0) if "adaLN" in key else value),
        "prediction is",
    ),
    "a lost block": (lambda key, value: None if "single_blocks.0." in key else (key, value), "keys are missing"),
    "keys that only Tinct reads": (lambda key, value: (key.replace(".scale", ".weight"), value), "ComfyUI"),
}


@pytest.mark.parametrize("tampering", usually(TAMPERINGS, "the scale first", "keys that only Tinct reads"))
def test_the_verifier_fails_a_wrong_denoiser_file_beside_a_right_folder(reference, tmp_path, tampering):
    run = Run(shutil.copytree(reference({"family": "flux1", **FULL}).path, tmp_path / "copy"))
    change, complaint = TAMPERINGS[tampering]
    tamper(run.output / "model.safetensors", change)
    assert complaint in " ".join(verify_again(run).problems)


def test_the_verifier_fails_a_folder_whose_frozen_encoder_is_not_the_bases(reference, tmp_path):
    run = Run(shutil.copytree(reference({"family": "flux1", **FULL}).path, tmp_path / "copy"))
    tamper(run.output / "model/text_encoder_2/model.safetensors", lambda key, value: (key, value * 1.01))
    assert "its prompt_embeds is" in " ".join(verify_again(run).problems)


def test_a_large_denoiser_is_sharded_and_a_trained_encoder_is_named_beside_the_file(train, monkeypatch):
    monkeypatch.setattr(full_model, "SHARD_SIZE", "20KB")
    run = train("sd3", **FULL | {"method": {"kind": "full", "text_encoder": True}})
    index = run.output / "model/transformer/diffusion_pytorch_model.safetensors.index.json"
    assert len(set(json.loads(index.read_bytes())["weight_map"].values())) > 1
    assert run.read(Report).verified
    assert "use `model/text_encoder/model.safetensors` and" in (run.output / "README.md").read_text()
    assert DiffusionPipeline.from_pretrained(run.output / "model").transformer.dtype == torch.float32


def test_tensors_that_are_streamed_give_the_bytes_that_safetensors_writes(tmp_path):
    matrix = torch.randn(6, 4)
    plain = {"é": torch.arange(3), "alpha": torch.tensor(2.0), "b": matrix.bfloat16(), "none": torch.empty(0)}
    lazy = lazily_cast(matrix, torch.float16)
    assert isinstance(lazy, PackedTensor)
    streamed = {"cast": lazy, "fused": lazy.chunk(2)[::-1], "turned": matrix.T}
    whole = {"cast": matrix.half(), "fused": matrix.half().roll(3, 0), "turned": matrix.T.contiguous()}
    save_reproducibly(plain | streamed, tmp_path / "ours", {"format": "pt"})
    save_file(plain | whole, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("quantize", usually(CODECS, "none", "int8"))
def test_a_layer_that_is_streamed_in_chunks_computes_what_the_whole_does(monkeypatch, quantize):
    monkeypatch.setattr(streaming, "WEIGHTS_AT_ONCE_ON_A_CPU", 1)
    table, layer = layers = nn.Sequential(nn.Embedding(9, 24), nn.Linear(24, 200)).requires_grad_(False)
    model = nn.ModuleDict({"transformer_blocks": nn.ModuleList([layers])})
    ids, weight = torch.tensor([[8, 0, 8]]), CODECS[quantize].round_trip(layer.weight.half().float())
    expected = table(ids).half().float() @ weight.T + layer.bias.half()
    streaming.stream(model, torch.device("cpu"), quantize, torch.float16)
    torch.testing.assert_close(layers(ids), expected)
