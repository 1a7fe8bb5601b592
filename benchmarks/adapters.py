"""Times each kind of adapter on two blocks of FLUX.1's real width, fused and as peft has it, against a LoRA.

    uv run python benchmarks/adapters.py [--side 256] [--rounds 3] [--no-peft]

A pass is the forward and backward pass of one example in bf16, on random weights. The kinds take turns, and the best
round of each counts. It exits with an error if one misses its target.
"""

import argparse
import copy
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

from tinct_core.config.job import Method, Model
from tinct_core.engine.model.adapters.kinds import Shape, add_adapters
from tinct_core.engine.model.adapters.targets import chosen_layers
from tinct_core.engine.model.family import family_class
from tinct_core.engine.runtime.device import ComputeDevice
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.speed.kernels import fast_kernels
from tinct_core.engine.speed.layers import use_half_precision_norms
from tinct_core.families.catalog import FAMILIES

METHODS = {
    "LoRA": (Method(), 1.0),
    "DoRA": (Method(kind="dora"), 1.3),
    "LoKr": (Method(kind="lokr"), 1.2),
    "LoKr, factor 8, whole": (Method(kind="lokr", factor=8, rank=1024), None),
    "LoHa": (Method(kind="loha"), None),
}
"""Each method, with the most that it may take as a multiple of a LoRA's time."""
DEVICE = ComputeDevice(torch.device("cuda" if torch.cuda.is_available() else "cpu"), "", "bf16")


def adapted(base: Any, method: Method, *, fused: bool) -> Any:
    """Returns the family with a copy of the base, which shares its weights, under this adapter."""
    model = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
    pipeline = SimpleNamespace(**dict.fromkeys(FAMILIES["flux1"].components) | {"transformer": model})
    family = family_class("flux1")(pipeline, Model(base="random"))
    shapes = dict.fromkeys(chosen_layers(family, "transformer", method), Shape(method.rank, method.rank))
    add_adapters(model, "transformer", shapes, SimpleNamespace(seed=0, method=method))
    use_half_precision_norms(model.to(DEVICE.torch_device))
    if fused:
        fuse_adapters(model, DEVICE.torch_device)
    return family


def one_pass(family: Any, side: int) -> tuple[float, int]:
    """Returns the seconds of a pass, and the bytes that it saves besides the base's weights."""
    device, model, saved = DEVICE.torch_device, family.component("transformer"), {}
    latents = torch.randn(1, family.latent_channels, side // 8, side // 8, device=device)
    text = {name: torch.randn(1, *shape, device=device).bfloat16() for name, shape in family.text_shapes(64).items()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    clock = time.perf_counter if device.type == "cuda" else time.process_time
    started = clock()
    with DEVICE.autocast(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = family.predict(latents, torch.full((1,), 500.0, device=device), text).float().square().mean()
    loss.backward()
    loss.item()  # This waits for a GPU.
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return clock() - started, sum(size for address, size in saved.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peft", action="store_true")
    options = parser.parse_args()
    with torch.device("meta"):
        base = FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16().requires_grad_(False).eval()
    for weight in base.to_empty(device=DEVICE.torch_device).parameters():
        weight.uniform_(-0.03, 0.03)
    ways = (True,) if options.no_peft else (True, False)
    families = {(name, fused): adapted(base, METHODS[name][0], fused=fused) for name in METHODS for fused in ways}
    with fast_kernels(DEVICE):
        rounds = [{key: one_pass(families[key], options.side) for key in families} for _ in range(options.rounds)]
    best = {key: min(passes[key] for passes in rounds) for key in families}
    lora = best["LoRA", True][0]
    print(f"A LoRA's pass takes {lora:.3f} s.\n\n| Adapter | Layers | Time | Saved, MiB |\n|---|---|---|---|")
    for (name, fused), (seconds, saved) in best.items():
        print(f"| {name} | {'fused' if fused else 'peft'} | {seconds / lora:.2f} | {saved / 2**20:.0f} |")
    if missed := [name for name, (_, target) in METHODS.items() if target and best[name, True][0] > target * lora]:
        sys.exit(f"Over its target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
