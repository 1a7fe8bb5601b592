"""Keeps a DoRA's magnitudes right when the base model is quantized, or has rows of zeros.

A DoRA scales each row of the adapted weight to a learned magnitude. So magnitudes start at the norms of the base that
training computes with, and must be converted for the unquantized base that users load.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tinct_core.engine.model.adapters.kinds import MAGNITUDE, adapter_layers, matrices
from tinct_core.engine.model.packed import materialize
from tinct_core.engine.model.quantization import CODECS, NF4_BLOCK, Codec, codec_of
from tinct_core.runs.run import Run

ROWS_AT_ONCE = NF4_BLOCK
"""So few rows stay in a CPU's cache, which is much faster than a whole layer. They are whole NF4 blocks too."""


def row_norms(weight: Tensor) -> Tensor:
    """Returns the fp32 norm of each output's weights: [outputs, ...] -> [outputs]."""
    return torch.cat([torch.linalg.vector_norm(rows.float().flatten(1), dim=1) for rows in weight.split(ROWS_AT_ONCE)])


def adapted_norms(base: Tensor, up: Tensor, down: Tensor, codec: Codec = CODECS["none"]) -> Tensor:
    """Returns the row norms of `base + up @ down`, with the base as `codec` quantizes it."""
    chunks = zip(base.flatten(1).split(ROWS_AT_ONCE), up.flatten(1).split(ROWS_AT_ONCE), strict=True)
    return torch.cat([row_norms(codec.round_trip(rows).addmm(ups, down.flatten(1))) for rows, ups in chunks])


def _dora_layers(model: nn.Module, run: Run, device: torch.device) -> Iterator[tuple[str, Any, Tensor, Codec]]:
    """Yields each DoRA layer's name, the layer, its base weight on `device`, and the codec that training gives that.

    The model's own base must not be quantized yet.
    """
    for name, layer in adapter_layers(model):
        if MAGNITUDE in matrices(layer):
            quantize = run.job.model.quantize if name.partition(".")[0] in run.manifest.base.entry.denoisers else "none"
            base = layer.base_layer
            yield name, layer, materialize(base.weight.detach(), device), codec_of(name, base, quantize)


def start_magnitudes(model: nn.Module, run: Run, device: torch.device) -> None:
    """Initializes the magnitudes, so that each DoRA layer starts out computing what its base layer does."""
    for _, layer, base, codec in _dora_layers(model, run, device):
        magnitude = matrices(layer)[MAGNITUDE]
        magnitude.data = row_norms(codec.round_trip(base)).view_as(magnitude).cpu()


def without_rows_of_zeros(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns `weights` with an update for each row whose magnitude is zero, which changes no output.

    Such a row is all zeros in the base and never trains. Other programs would divide its magnitude by a norm of zero.
    """
    changed = dict(weights)
    for key in (key for key in weights if MAGNITUDE in key):
        up = weights[up_key := key.replace(MAGNITUDE, "lora_B")]
        changed[up_key] = up.masked_fill(weights[key].view(-1, *[1] * (up.ndim - 1)) == 0, 1)
    return changed


def for_unquantized_base(
    model: nn.Module, run: Run, device: torch.device, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Returns `weights` with magnitudes that scale each unquantized row as training scaled the quantized one."""
    converted = dict(weights)
    for name, layer, base, codec in _dora_layers(model, run, device):
        up, down = (weights[f"{name}.{key}.default.weight"].to(device) for key in ("lora_B", "lora_A"))
        up = up * layer.scaling["default"]
        ratio = adapted_norms(base, up, down) / adapted_norms(base, up, down, codec)
        key = f"{name}.{MAGNITUDE}.default.weight"
        converted[key] = weights[key] * ratio.cpu().view_as(weights[key])
        run.heartbeat()  # On a CPU, a large base takes minutes.
    return converted
