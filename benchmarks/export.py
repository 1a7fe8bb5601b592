"""Measures the time and the memory of exporting and verifying a run's newest checkpoint.

    uv run python benchmarks/export.py RUN

The run may have trained a single step, on a base of `real_size.py`. The export goes to its `exports/`. The RAM is the
process's own: the pages of mapped files, which the kernel drops as it needs, do not count.
"""

import sys
import threading
import time
from pathlib import Path

import psutil
import torch

from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.export.exporter import export_kept_checkpoint
from tinct_core.engine.model.family import family_class
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.runtime.device import choose_device
from tinct_core.runs.run import Run
from tinct_core.system.settings import GIB, Settings


def main() -> None:
    run, own_bytes = Run(Path(sys.argv[1])), [0]
    model = ModelFiles.fetch(run.manifest.base, run.job.model, Settings.from_environment().folder("cache"))
    checkpoint, device = latest_checkpoint(run), choose_device(run.job.hardware)
    if not checkpoint:
        sys.exit("The run has no checkpoint.")
    model.fingerprint()  # A job has hashed the base and imported its pipeline by now.
    family_class(model.base.family)

    def watch() -> None:
        while True:
            memory = psutil.Process().memory_info()
            own_bytes.append(memory.rss - memory.shared)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    export_kept_checkpoint(run, checkpoint, model, device)
    vram = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    print(f"{time.perf_counter() - started:.1f} s, {max(own_bytes) / GIB:.2f} GiB of RAM, {vram / GIB:.2f} GiB of VRAM")


if __name__ == "__main__":
    main()
