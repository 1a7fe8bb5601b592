"""What verification's probe loads, what it keeps, and which weights it reaches."""

import shutil

import pytest
import torch
from torch import nn

from tests.engine import ranks
from tests.engine.families.loading import loader
from tests.engine.weights import CPU
from tests.support import usually
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.export.exporter import export_kept_checkpoint
from tinct_core.engine.export.probe import PROBE_SIDE, PROBE_TIMESTEPS, _first_tokens
from tinct_core.engine.export.streaming import SpareMemory, stream
from tinct_core.engine.export.verification import _is_finite
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.tensor_files import lazily_cast
from tinct_core.families.catalog import FAMILIES
from tinct_core.runs.run import ExportRecord


@pytest.mark.export(False)
def test_frozen_encoders_are_loaded_once_and_only_if_their_outputs_are_not_cached(train, settings, monkeypatch):
    run, loaded, effects = train("flux1", train={"steps": 6}), [], []  # Only the captions that it sees are cached.
    model = ModelFiles.fetch(run.manifest.base, run.job.model, settings.folder("cache"))
    ranks.before(ModelFiles, "load", lambda _, components: loaded.append(list(components)), monkeypatch.setattr)
    for frozen in ([], [["text_encoder", "text_encoder_2"]]):
        folder = export_kept_checkpoint(run, latest_checkpoint(run), model, CPU)
        effects.append(ExportRecord.read_from(folder).verification.effect)
        assert loaded == [["transformer"], *frozen, ["transformer"]]
        loaded.clear()
        shutil.rmtree(settings.folder("cache") / "text", ignore_errors=True)
    assert effects[0] == pytest.approx(effects[1], rel=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layers_keep_their_stored_weights_on_a_gpu_as_far_as_there_is_room(device):
    model, input = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False), torch.randn(2, 8)
    expected = input
    for layer in model:
        expected = expected @ lazily_cast(layer.weight, torch.float16).float().T + layer.bias.half()
    stream(model, torch.device(device), dtype=torch.float16, spare=SpareMemory(8 * 8 * 4))
    for _ in range(2):
        torch.testing.assert_close(model(input.to(device)).cpu(), expected)
    assert [layer.stored.parts[0].device.type for layer in model] == [device, "cpu"]


@pytest.mark.parametrize("name", usually(FAMILIES, "sd3"))
def test_the_small_input_reaches_every_weight_that_a_larger_one_does(bases, name):
    """SD3 pads CLIP's tokens to T5's width, so its first tokens alone would leave out half of a matrix."""
    family = loader(bases, name)()
    with torch.no_grad():
        text = family.encode_text(["a dog " * 20, "a cat"]) | {"crop_sizes": torch.full((2, 6), 64.0)}
    denoiser = family.component(family.entry.denoiser).requires_grad_()

    def reached(side, text):
        denoiser.zero_grad()
        latents = torch.randn(2, family.latent_channels, side, side)
        family.predict(latents, torch.tensor(PROBE_TIMESTEPS), text).square().sum().backward()
        matrices = {key: weight for key, weight in denoiser.named_parameters() if weight.ndim > 1}
        return {key: weight.grad != 0 for key, weight in matrices.items() if weight.grad is not None}

    large, small = reached(2 * PROBE_SIDE, text), reached(PROBE_SIDE, _first_tokens(text))
    assert len(large) > 10
    assert [key for key, mask in large.items() if (mask & ~small[key]).float().mean() > 0.01] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_value_that_is_not_finite_is_found_wherever_it_is(dtype):
    assert _is_finite(ones := torch.ones(70_001, dtype=dtype))
    for index in (0, 17, 40_000, 70_000):
        for value in (torch.nan, torch.inf, -torch.inf):
            assert not _is_finite(ones.index_fill(0, torch.tensor(index), value))
