"""What verification's probe loads, and what it keeps."""

import shutil

import pytest
import torch
from torch import nn

from tests.engine import ranks
from tests.engine.weights import CPU
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.export.exporter import export_kept_checkpoint
from tinct_core.engine.export.streaming import SpareMemory, stream
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.tensor_files import lazily_cast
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
