"""Measures the peak memory of two CPU ranks under each strategy.

    uv run python benchmarks/memory.py FOLDER [STRATEGY ...]

Fully fine-tunes an SD 1.5 of half the width with AdamW in bf16, at 64 px so that activations do not count: two steps
and a checkpoint, then a resume for one more. It reports each rank's own memory (RssAnon), sampled every 5 ms. Weights
that are only mapped from files are left out, since all ranks share one copy of those.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import real_size
import tomli_w
from PIL import Image

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]


def peak_of_ranks(folder: Path, hardware: dict[str, object], steps: int) -> float:
    """Trains the job, and returns the largest peak of any rank in GiB."""
    job = {
        "model": {"base": "./base"},
        "data": [{"path": "photos", "prompt": "grey"}],
        "method": {"kind": "full"},
        "train": {"steps": steps, "resolution": 64},
        "samples": {"prompts": []},
        "hardware": hardware,
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    # glibc would keep freed tensors, and the figures would show its habits rather than the strategy's needs.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tinct_cli", "train", "job.toml", "--output", "run"]
    launcher = psutil.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while launcher.poll() is None:
        with suppress(OSError, psutil.Error):
            for pid in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
                match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                peak = max(peak, int(match[1]) if match else 0)
        time.sleep(0.005)
    if launcher.returncode:
        sys.exit(f"{hardware} failed; see {folder}/run/train.log")
    return peak / 2**20


def main() -> None:
    folder = Path(sys.argv[1])
    real_size.save("sd15", folder / "base", block_out_channels=(160, 320, 640, 640))
    (folder / "photos").mkdir(exist_ok=True)
    Image.new("RGB", (64, 64), "grey").save(folder / "photos" / "grey.png")

    print("| Strategy | Start (GiB) | Resume (GiB) |\n|---|---|---|")
    for strategy in sys.argv[2:] or STRATEGIES:
        shutil.rmtree(folder / "run", ignore_errors=True)
        hardware = {"strategy": strategy, "devices": 2, "precision": "bf16"}
        peaks = [f"{peak_of_ranks(folder, hardware, steps):.2f} |" for steps in (2, 3)]
        print(f"| {strategy} |", *peaks, flush=True)


if __name__ == "__main__":
    main()
