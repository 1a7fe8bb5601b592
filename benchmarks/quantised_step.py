"""Times a LoRA's forward and backward pass with each `model.quantize`, as a multiple of an unquantized bf16 base's.

    uv run python benchmarks/quantised_step.py [--side 256] [--text 256] [--compile] [FORMAT ...]

The model is one double and one single block of FLUX.1 at their real width, with random weights, at batch 1. The formats
take turns in one process, and each one's best round counts. It exits with 1 if a format misses its target.
"""

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel
from peft import LoraConfig

from tinct_core.config.job import Hardware
from tinct_core.engine.model.quantization import quantize_and_offload, use_int8_arithmetic
from tinct_core.engine.runtime.device import choose_device
from tinct_core.engine.speed.compiling import CompiledBlocks
from tinct_core.engine.speed.kernels import fast_kernels
from tinct_core.engine.speed.layers import fuse_loras, use_half_precision_norms

TARGETS = {"w8a8": 0.6 if torch.cuda.is_available() else 0.8, "int8": 1.2, "fp8": 1.3, "nf4": None}
ROUNDS = 4


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time() / torch.get_num_threads()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("formats", nargs="*", default=list(TARGETS))
    parser.add_argument("--side", type=int, default=256, help="the picture's side in pixels")
    parser.add_argument("--text", type=int, default=256, help="the number of text tokens")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    device = choose_device(Hardware(precision="bf16"))
    place, tokens = device.torch_device, (options.side // 16) ** 2

    with torch.device("meta"):
        base = FluxTransformer2DModel(num_layers=1, num_single_layers=1).bfloat16()
    base.to_empty(device=place).requires_grad_(False)
    for weight in base.parameters():  # Drawing every weight would take longer than the measurement.
        weight.copy_(0.02 * torch.randn(weight.shape[-1], device=place))
    layers = [name for name, layer in base.named_modules() if type(layer) is torch.nn.Linear and "blocks" in name]
    base.add_adapter(LoraConfig(r=16, target_modules=[name for name in layers if ".norm" not in name]))
    models = {}
    for name in ("none", *options.formats):
        model = models[name] = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
        if name != "none":
            quantize_and_offload(model, place, device.dtype, name, on_host=0)
        if name == "w8a8":
            use_int8_arithmetic(model, ())
        fuse_loras(model)
        use_half_precision_norms(model)
    shapes = {
        "hidden_states": (1, tokens, 64),
        "encoder_hidden_states": (1, options.text, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (tokens, 3),
        "txt_ids": (options.text, 3),
    }
    inputs = {name: torch.randn(shape, device=place) for name, shape in shapes.items()}

    best = dict.fromkeys(models, float("inf"))
    with fast_kernels(device), tempfile.TemporaryDirectory() as cache:
        for model in models.values() if options.compile else ():
            CompiledBlocks(model, Path(cache))
        for _ in range(ROUNDS):
            for name, model in models.items():
                started = now()
                with device.autocast():
                    prediction = model(**inputs).sample
                prediction.float().square().mean().backward()
                best[name] = min(best[name], now() - started)

    print(f"{device.name}: bf16 takes {best['none']:.4f} s.\n\n| Format | Multiple of bf16 | Target |\n|---|---|---|")
    ratios = {name: best[name] / best["none"] for name in options.formats}
    for name, ratio in ratios.items():
        print(f"| `{name}` | {ratio:.2f} | {TARGETS[name] or ''} |")
    sys.exit(any(ratio > (TARGETS[name] or ratio) for name, ratio in ratios.items()))


if __name__ == "__main__":
    main()
