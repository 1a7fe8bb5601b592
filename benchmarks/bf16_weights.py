"""Shows that bf16 weights learn as fp32 ones do, at a learning rate at which rounding to nearest stalls.

    uv run python benchmarks/bf16_weights.py SMALL FOLDER [--subject dog6] [--steps 150]

Fully fine-tunes the base that small_base.py made on a subject that it has not seen, three times on the same noise.
"""

import argparse
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from small_base import MODEL
from small_base_lora import lora_job

from tinct_core.config.job_file import parse_job
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.optim import piecewise
from tinct_core.engine.tasks.train import execute
from tinct_core.runs.run import Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import open_run
from tinct_core.system.settings import Settings

LEARNING_RATE = 1e-5
NEAREST = patch.object(piecewise, "round_stochastically_", lambda values, bits: values.bfloat16().float())
VARIANTS = {"fp32": nullcontext(), "bf16": nullcontext(), "bf16, rounded to nearest": NEAREST}


def update(run: Run, base: Path) -> torch.Tensor:
    """Returns what the run added to the denoiser's matrices, as one vector."""
    start = load_file(base / MODEL / "transformer" / "diffusion_pytorch_model.safetensors")
    weights = sorted(Checkpoint(run.checkpoint_folders()[run.steps]).weights())
    moved = (weight.double() - start[name.partition(".")[2]].to(weight.dtype) for name, weight in weights)
    return torch.cat([each.flatten() for each in moved if each.squeeze().ndim > 1])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("small", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--subject", default="dog6")
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    base, settings, runs = arguments.small.absolute(), Settings(arguments.folder.absolute()), {}
    for index, (name, rounding) in enumerate(VARIANTS.items()):
        train = {"weights": name[:4], "steps": arguments.steps, "batch_size": 2, "learning_rate": LEARNING_RATE}
        tables = {"method": {"kind": "full"}, "samples": {"prompts": []}, "validation": {"every": arguments.steps}}
        job = parse_job(lora_job(base, arguments.subject, 0, {"train": train}, tables))
        shutil.rmtree(folder := arguments.folder.absolute() / f"run-{index}", ignore_errors=True)
        with rounding, open_run(job, folder, FileAccess(settings, submitted=False)) as (runs[name], _):
            execute(runs[name], settings)

    print(
        "| Weights | Validation loss, first step | Last step | Update along fp32's | Across it |\n|---|---|---|---|---|"
    )
    expected = update(runs["fp32"], base)
    for name, run in runs.items():
        first, last = (row["validation_loss"] for row in run.metrics() if "validation_loss" in row)
        along = (moved := update(run, base)) @ expected / (expected @ expected)
        across = (moved - along * expected).norm() / expected.norm()
        print(f"| {name} | {first:.4f} | {last:.4f} | {along:.3f} | {across:.2f} |")


if __name__ == "__main__":
    main()
