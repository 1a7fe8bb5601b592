"""Gives each of peft's adapter layers its faster class."""

import torch
from peft.tuners import loha, lokr, lora
from torch import nn

from tinct_core.engine.model.adapters.kinds import MAGNITUDE, adapter_layers, matrices
from tinct_core.engine.speed.adapters.dora import FusedDora, FusedDoraConv
from tinct_core.engine.speed.adapters.loha import FusedLoha, FusedLohaConv
from tinct_core.engine.speed.adapters.lokr import FusedLokr, FusedLokrConv
from tinct_core.engine.speed.adapters.lora import FusedLora

FUSED: dict[type, type] = {
    lora.Linear: FusedLora,
    loha.Linear: FusedLoha,
    loha.Conv2d: FusedLohaConv,
    lokr.Linear: FusedLokr,
    lokr.Conv2d: FusedLokrConv,
}
FUSED_DORAS: dict[type, type] = {lora.Linear: FusedDora, lora.Conv2d: FusedDoraConv}


def fuse_adapters(model: nn.Module, device: torch.device | None = None) -> None:
    """Fuses the adapters of a model that will compute on `device`. Its base must be quantized, but not yet sharded.

    The class is swapped, and not the instance's `forward`, so that one compilation serves all like blocks.
    """
    for _, layer in adapter_layers(model):
        is_dora = MAGNITUDE in matrices(layer)
        layer.__class__ = (FUSED_DORAS if is_dora else FUSED).get(type(layer), type(layer))
        if is_dora:
            layer.cache_norms(device)
