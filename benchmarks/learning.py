"""Shows that training works, with no pretrained diffusion model.

    uv run python benchmarks/learning.py PHOTOS OTHER_PHOTOS --output FOLDER [--flow]

Trains the demo's base fully on PHOTOS, then a LoRA on that result with OTHER_PHOTOS. At each preview it prints the
mean DINOv2 similarity of the samples to either set, and it saves all samples as FOLDER/samples.png. With --flow the
base is a small random Z-Image over the same VAE, and there is no LoRA.
"""

import argparse
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import tinct_core.engine  # noqa: F401 (without it first, diffusers has bitsandbytes ask the Hub for a kernel)

# isort: split
import numpy as np
import tomli_w
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, ZImageTransformer2DModel
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny
from tinct_core.data.listing import list_folder
from tinct_core.data.pictures import decode
from tinct_core.engine.inference.scorers import Embedder
from tinct_core.engine.tasks.demo_base import VAE, save_demo_base

PROMPT = "a photo of sks"
SAMPLES, SIDE = 8, 128


def save_flow_base(folder: Path) -> None:
    torch.manual_seed(0)
    pipeline = tiny.pipeline("z-image")
    shape = {"in_channels": 4, "dim": 192, "n_layers": 3, "n_heads": 4, "n_kv_heads": 4, "axes_dims": [8, 20, 20]}
    transformer = ZImageTransformer2DModel.from_config(pipeline.transformer.config, **shape)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    vae = AutoencoderKL.from_pretrained(VAE.fetch("--flow"), shift_factor=0.0)
    pipeline.register_modules(transformer=transformer, vae=vae, scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0))
    pipeline.save_pretrained(folder)


def train(
    run: Path, base: Path, photos: Path, method: dict[str, object], steps: int, lr: float, guidance: float = 1
) -> None:
    job = {
        "model": {"base": str(base)},
        "data": [{"path": str(photos), "prompt": PROMPT}],
        "method": method,
        "train": {"steps": steps, "batch_size": 4, "resolution": SIDE, "learning_rate": lr},
        "samples": {"prompts": [PROMPT] * SAMPLES, "every": steps // 3, "steps": 15, "guidance": guidance},
    }
    job_file = run.with_suffix(".toml")
    job_file.write_text(tomli_w.dumps(job))
    subprocess.run([sys.executable, "-m", "tinct_cli", "train", job_file, "--output", run], check=True)


def embed(dino: Embedder, paths: list[Path]) -> torch.Tensor:
    return torch.stack([dino(decode(path)) for path in paths])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs=2, type=lambda text: Path(text).resolve())
    parser.add_argument("--output", required=True, type=lambda text: Path(text).resolve())
    parser.add_argument("--flow", action="store_true")
    arguments = parser.parse_args()
    output, (first, second) = arguments.output, arguments.photos

    if not (output / "base").exists():
        (save_flow_base if arguments.flow else save_demo_base)(output / "base")
    if arguments.flow:
        train(output / "full", output / "base", first, {"kind": "full"}, steps=1500, lr=1e-3, guidance=0)
    else:
        train(output / "full", output / "base", first, {"kind": "full"}, steps=600, lr=1e-3)
        # This base has seen one subject and nothing else, so an adapter needs far longer than on a real one.
        train(output / "lora", output / "full/output/model", second, {"kind": "lora", "rank": 32}, steps=2400, lr=2e-3)

    dino = Embedder("facebook/dinov2-small")
    references = [embed(dino, list(list_folder("photos", folder).pictures)) for folder in (first, second)]
    print(f"| Run | Step | {first.name} | {second.name} |\n|---|---|---|---|")
    rows = []
    for run in ["full"] if arguments.flow else ["full", "lora"]:
        for step, paths in groupby(sorted((output / run / "samples").iterdir()), lambda path: path.name.split("-")[1]):
            samples = list(paths)
            embedded = embed(dino, samples)
            print(f"| {run} | {int(step)} |", *(f"{(embedded @ reference.T).mean():.2f} |" for reference in references))
            rows.append(np.hstack([decode(path) for path in samples]))
    Image.fromarray(np.vstack(rows)).save(output / "samples.png")


if __name__ == "__main__":
    main()
