"""Measures the memory that the frozen base takes with each `model.quantize`.

    uv run python benchmarks/quantised.py FOLDER

Trains one step of a LoRA in bf16 at 256 px, on a FLUX.1 of the real width with 3 of its 57 blocks and random weights.
`Base` is every frozen tensor of the denoiser as training holds it. `Whole FLUX.1` takes the blocks' share 19 times.
"""

import shutil
import sys
from pathlib import Path

import tinct_core.engine  # noqa: F401 (without it first, diffusers has bitsandbytes ask the Hub for a kernel)

# isort: split
import tomli_w
import torch
from diffusers import FluxTransformer2DModel
from scale import measure

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny
from tests.support import write_photos
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.training_module import load_mapped_module, restore_module
from tinct_core.engine.runtime.device import choose_device
from tinct_core.runs.run import Run

REAL_WIDTH = {"num_attention_heads": 24, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}


def frozen_gib(module: torch.nn.Module) -> float:
    packed = (tensor for layer in module.modules() for tensor in getattr(layer, "packed", ()))
    return sum(tensor.nbytes for tensor in (*packed, *module.parameters()) if not tensor.requires_grad) / 2**30


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    torch.manual_seed(0)
    pipeline = tiny.pipeline("flux1")
    config = pipeline.transformer.config
    pipeline.transformer = FluxTransformer2DModel.from_config(config, num_single_layers=2, **REAL_WIDTH).bfloat16()
    pipeline.save_pretrained(folder / "base")
    print(f"{pipeline.transformer.num_parameters():,} parameters.")
    del pipeline
    write_photos(folder / "photos", [(256, 256)])

    print("| Format | Base (GiB) | Whole FLUX.1 (GiB) | First loss | Gradient norm | The process's own peak (GiB) |")
    print("|---|---|---|---|---|---|")
    for quantize in ("none", "fp8", "int8", "nf4"):
        job = {
            "model": {"base": "./base", "quantize": quantize},
            "data": [{"path": "photos"}],
            "train": {"steps": 1, "batch_size": 1, "resolution": 256},
            "samples": {"prompts": []},
            "hardware": {"precision": "bf16"},
        }
        (folder / "job.toml").write_text(tomli_w.dumps(job))
        shutil.rmtree(folder / "run", ignore_errors=True)
        _, _, peaks = measure(folder, "train", "job.toml", "--output", "run")
        run = Run(folder / "run")
        files = ModelFiles.fetch(run.manifest.base, run.job.model)
        training_module = load_mapped_module(run, files, choose_device(run.job.hardware))
        restore_module(training_module, run, files, None, 0)
        training_module.to_device(training_module)
        model, [row] = training_module.transformer, run.metrics()
        base = frozen_gib(model)
        blocks = frozen_gib(model.transformer_blocks) + frozen_gib(model.single_transformer_blocks)
        figures = f"{base:.2f} | {base + 18 * blocks:.1f} | {row['loss']:.4f} | {row['grad_norm']:.4f}"
        print(f"| {quantize} | {figures} | {max(peaks.values()) / 1024:.2f} |", flush=True)


if __name__ == "__main__":
    main()
