"""A DoRA's norms are those of the whole layer, and may be zero."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import usually
from tinct_core.engine.model.adapters.dora import adapted_norms, row_norms
from tinct_core.engine.model.quantization import CODECS
from tinct_core.runs.run import Report


@pytest.mark.parametrize("quantize", usually(CODECS, "none", "int8"))
def test_the_norms_are_those_of_the_whole_quantized_layer(quantize):
    torch.manual_seed(0)
    base, up, down = torch.randn(150, 40).bfloat16(), torch.randn(150, 4), torch.randn(4, 40)
    whole = CODECS[quantize].round_trip(base)
    assert row_norms(whole).equal(whole.norm(dim=1))
    assert torch.allclose(adapted_norms(base, up, down, CODECS[quantize]), (whole + up @ down).norm(dim=1), rtol=1e-6)


@pytest.mark.parametrize("quantize", usually(["none", "int8", "w8a8", "nf4"], "int8"))
def test_a_base_with_a_row_of_zeros_gives_files_that_load(train, bases, tmp_path, quantize):
    base = shutil.copytree(bases("flux1"), tmp_path / "base")
    [file] = (base / "transformer").glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors["transformer_blocks.0.attn.to_v.weight"][5] = 0
    save_file(tensors, file)
    job = {"method": {"kind": "dora"}, "train": {"steps": 2}, "hardware": {"precision": "bf16"}}
    run = train("flux1", model={"base": str(base), "quantize": quantize}, **job)
    assert run.read(Report).verification.problems == []
