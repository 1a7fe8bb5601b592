"""A model that is small enough to compile quickly, and the choice of the compiler's backend."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

from tinct_core.config.job import Method
from tinct_core.engine.model.adapters.kinds import Shape, adapter_layers, add_adapters, matrices
from tinct_core.engine.model.quantization import quantize_and_offload
from tinct_core.engine.speed import compiling
from tinct_core.engine.speed.adapters.common import FusedLayer
from tinct_core.engine.speed.adapters.fusing import fuse_adapters

INPUT = torch.linspace(-1, 1, 2 * 16 * 16).view(2, 16, 16, 1).sin()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(16, 16, 1), nn.Linear(16, 16)

    def forward(self, input):
        return self.linear(self.conv(input).squeeze(-1)).tanh().unsqueeze(-1)


class Model(nn.Module):
    _repeated_blocks = ("Block",)

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, input):
        return self.blocks(input)


def adapted_and_base(kind, quantize="none"):
    """Returns a model whose adapters change its output, and a copy that never had any."""
    torch.manual_seed(0)
    base = Model().requires_grad_(False)
    model = copy.deepcopy(base)
    shapes = {f"blocks.{index}.{name}": Shape(2, 4) for index in (0, 1) for name in ("conv", "linear")}
    add_adapters(model, "unet", shapes, SimpleNamespace(seed=0, method=Method(kind=kind)))
    for _, layer in adapter_layers(model):
        for matrix in matrices(layer).values():
            matrix.data.normal_(std=0.3)
    if quantize != "none":
        for module in (model, base):
            quantize_and_offload(module, torch.device("cpu"), torch.float32, quantize, on_host=0)
    fuse_adapters(model)
    assert isinstance(model.blocks[0].linear, FusedLayer)
    assert not torch.allclose(model(INPUT), base(INPUT), atol=1e-2)
    return model, base


def compile_with(monkeypatch, backend):
    """Makes this process compile with `backend`. Ranks in other processes keep the default, which is inductor."""
    monkeypatch.setattr(compiling, "BACKEND", backend)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # CompiledBlocks sets it, and this has it restored.
