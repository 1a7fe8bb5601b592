"""Compares the fused layers of each kind of adapter with peft's, on this device and in its precision."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from tinct_core.config.job_file import parse_job
from tinct_core.doctor.trials import TrialResult
from tinct_core.engine.model.adapters.dora import row_norms
from tinct_core.engine.model.adapters.kinds import MAGNITUDE, Shape, add_adapters, matrices
from tinct_core.engine.runtime.device import HOST, ComputeDevice, choose_device
from tinct_core.engine.runtime.rng import generator, normal
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.tasks.self_test.paths import ROUNDING
from tinct_core.system.wording import ADAPTER_TITLES

WIDTH = 128
RANKS = (4, 32)
"""At the second, a LoHa is multiplied out and a LoKr's second factor is whole."""


def try_fused_adapters() -> TrialResult:
    """Passes if every layer's output and gradients are near those that peft gives on the CPU in fp32."""
    errors = {
        title: torch.stack([_error(kind, rank, kernel) for rank in RANKS for kernel in ((), (3, 3))]).max()
        for kind, title in ADAPTER_TITLES.items()
    }
    worst = max(errors, key=lambda title: float(errors[title].nan_to_num(torch.inf)))
    error = float(errors[worst])
    detail = f"The worst, {worst}, is {error:.1%} from peft's, where {ROUNDING:.0%} is allowed."
    return TrialResult(status="passed" if error <= ROUNDING else "failed", detail=detail)


def _error(kind: str, rank: int, kernel: tuple[int, ...]) -> Tensor:
    """Returns the largest relative error of a linear layer, or of a convolution with this kernel."""
    job = parse_job({"model": {"base": "none"}, "data": [{"path": "none"}], "method": {"kind": kind}})
    rng, device = generator("adapters"), choose_device(job.hardware)
    plain: Any = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3) if kernel else nn.Linear(WIDTH, WIDTH))
    add_adapters(plain.requires_grad_(False), "layer", {"0": Shape(rank, rank)}, job)
    for weight in plain.eval().parameters():
        weight.data = normal(rng, tuple(weight.shape)) / 10
    if (magnitude := matrices(plain[0]).get(MAGNITUDE)) is not None:
        # As in training, a DoRA's magnitudes are near its base's norms. The fused layer's rounding is made for that.
        magnitude.data = (1 + magnitude.data) * row_norms(plain[0].base_layer.weight).view_as(magnitude)
    fused = deepcopy(plain).to(device.torch_device)
    fuse_adapters(fused, device.torch_device)
    input = normal(rng, (2, WIDTH, 8, 8) if kernel else (2, 32, WIDTH))
    pairs = zip(_results(fused[0], input, device), _results(plain[0], input, HOST), strict=True)
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max()


def _results(layer: nn.Module, input: Tensor, device: ComputeDevice) -> list[Tensor]:
    """Returns the output, and the gradients of the input and of the adapter's weights, on the CPU."""
    input = input.to(device.torch_device, copy=True).requires_grad_()
    with device.autocast():
        output = layer(input).float()
    gradients = torch.autograd.grad(output.norm(), [input, *matrices(layer).values()])
    return [tensor.detach().cpu() for tensor in (output, *gradients)]
