"""Times a training step of each family, adapter, quantisation and optimizer, at real width with random weights.

    uv run python -m benchmarks.steps FOLDER [PATTERN ...] [--at-once N]

A pattern, such as 'eager/*', picks rows of benchmarks/steps_rows.py. Each row is a real job of the default length,
ended after its timed steps. A GPU trains at the family's own resolution, and a CPU at 256 px. FOLDER/steps.jsonl keeps
all the figures, with each step's largest kernels, and FOLDER/NAME/ the run.

With `--at-once`, several rows load and compile side by side, as far as their VRAM allows, and all the others are
suspended while one is timed. A first step's time is then not that of a quiet machine.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from benchmarks.steps_rows import CPU_AIMS, ROWS, Row
from tests.support import merged, write_photos
from tinct_core.planner.known_gpus import described_device
from tinct_core.planner.memory import CUDA_OVERHEAD
from tinct_core.planner.search import Candidate, Planner
from tinct_core.system.files import locked
from tinct_core.system.gpus import read_gpu, visible_gpus
from tinct_core.system.settings import GIB, Settings

WARM_UP, KERNELS_KEPT = 3, 40
REAL_SIZE = Path(__file__).with_name("real_size.py")
PROCESSES = multiprocessing.get_context("spawn")


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.folder, self.driver = args.folder.absolute(), os.getpid()
        self.gpu = next(iter(visible_gpus()), None)
        self.blocks, self.timed = (3, 5) if self.gpu else (2, 3)
        self.results = self.folder / "steps.jsonl"

    def base(self, row: Row) -> Path:
        """Returns the row's base, and builds it unless it is there."""
        blocks = None if row.is_whole else self.blocks
        base = self.folder / "bases" / f"{row.family}-{blocks or 'whole'}"
        with locked(base.with_suffix(".lock"), wait=True):
            if not base.exists():  # Another process builds it, so that this one has not used the GPU yet.
                command = [sys.executable, REAL_SIZE, row.family, base.with_suffix(".partial"), "--thin"]
                subprocess.run(command + [f"--blocks={blocks}"] * bool(blocks), check=True)
                base.with_suffix(".partial").rename(base)
        return base

    def run(self, row: Row) -> None:
        """Trains the row's job in this process, which ends once the steps are timed."""
        folder = self.folder / row.name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with (folder / "console.log").open("w") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        job = {
            "model": {"base": str(self.base(row)), "quantize": "none"},
            "data": [{"path": str(self.folder / "photos"), "prompt": "a photo of sks noise"}],
            "train": {"batch_size": 1} | ({} if self.gpu else {"resolution": 256}),
            "samples": {"prompts": []},
        }
        (folder / "job.toml").write_text(tomli_w.dumps(merged(job, row.job)))
        self._plan_for(row)
        self._time_steps(row)
        from tinct_cli.train import train_job

        train_job(Settings.from_environment(), folder / "job.toml", folder / "run", None, None)

    def _plan_for(self, row: Row) -> None:
        """Has the planner see the row's GPU and take the row's plan, and holds torch to that GPU's memory."""
        import torch

        from tinct_core.engine.tasks import train
        from tinct_core.planner import devices

        if self.gpu:
            spec = described_device(row.card) if row.card else devices.local_device_spec(1)
            spec = spec.model_copy(update={"memory": row.gib * GIB, "id": ""})
            train.current_device_spec = lambda _: spec
            devices.gpu_spec = lambda *_, **__: spec
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1, (spec.memory - CUDA_OVERHEAD) / total))
        choose = Planner.choose

        def forced(planner: Planner, *limit: float, without: Any = (), **limits: float) -> Any:
            plan = choose(planner, *limit, without=without, **limits).plan
            plan = plan.model_copy(
                update=row.plan | dict.fromkeys([*without, *["cuda_graphs"] * (not self.gpu)], False)
            )
            return Candidate(plan, planner.memory.footprint(plan), planner.step_time.step_seconds(plan))

        Planner.choose = forced

    def _time_steps(self, row: Row) -> None:
        import torch

        from tinct_core.engine.training.step import Trainer

        train_step = Trainer.train_step

        def all_steps(trainer: Trainer, _: int) -> None:
            first, *_ = (train_step(trainer, step) for step in range(1, WARM_UP + 1))
            activity = torch.profiler.ProfilerActivity.CUDA if self.gpu else torch.profiler.ProfilerActivity.CPU
            profile = torch.profiler.profile(activities=[activity])
            with self._alone():
                timed = [train_step(trainer, WARM_UP + step) for step in range(1, self.timed + 1)]
                profile.start()
                train_step(trainer, WARM_UP + self.timed + 1)
            profile.stop()
            field = "self_device_time_total" if self.gpu else "self_cpu_time_total"
            kernels = Counter({(each.key[:120], each.count): getattr(each, field) for each in profile.key_averages()})
            fallback = trainer._executor.fallback
            result = {
                "name": row.name,
                "seconds": statistics.median(metrics.seconds for metrics in timed),
                "predicted_seconds": fallback.candidate.step_seconds,
                "first_seconds": first.seconds,
                "kernel_seconds": kernels.total() / 1e6,
                "memory": max(metrics.memory for metrics in timed) + CUDA_OVERHEAD * bool(self.gpu),
                "predicted_memory": fallback.candidate.footprint.device,
                "host_memory": psutil.Process().memory_info().rss,
                "flops": fallback.planner.step_time.flops,
                "layers": fallback.planner.workload.layers,
                "loss": timed[-1].loss,
                "quantize": fallback.planner.workload.job.model.quantize,
                "plan": fallback.plan.model_dump(exclude_defaults=True),
                "kernels": [[*kernel, round(spent)] for kernel, spent in kernels.most_common(KERNELS_KEPT)],
            }
            with locked(self.folder / "results.lock", wait=True), self.results.open("a") as file:
                print(json.dumps(result), file=file)
            for child in psutil.Process().children(recursive=True):  # The compiler's workers.
                child.kill()
            os._exit(0)

        Trainer.train_step = all_steps

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Suspends all the benchmark's other processes within the block."""
        me = psutil.Process()
        with locked(self.folder / "timing.lock", wait=True):
            others = set(psutil.Process(self.driver).children(recursive=True)) - {me, *me.parents()}
            try:
                for process in others:
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()
                yield
            finally:
                for process in others:
                    with suppress(psutil.NoSuchProcess):
                        process.resume()

    def run_all(self, rows: list[Row], at_once: int, deadline: float) -> None:
        """Runs each row in a process of its own. A later row starts ahead of one that waits for VRAM."""
        room = (read_gpu(self.gpu.uuid).memory or 0) / GIB if self.gpu else float("inf")
        waiting, running = list(rows), dict[Any, Row]()
        while (waiting or running) and time.monotonic() < deadline:
            running = {process: row for process, row in running.items() if process.is_alive()}
            free = room - sum(row.gib for row in running.values())
            row = next((row for row in waiting if row.gib <= free or not running), None)
            if row and len(running) < at_once:
                waiting.remove(row)
                running[process := PROCESSES.Process(target=self.run, args=(row,))] = row
                process.start()
            time.sleep(0.05)
        for process in running:
            process.kill()

    def table(self, rows: list[Row]) -> Iterator[str]:
        results = {result["name"]: result for result in map(json.loads, self.results.read_text().splitlines())}
        yield "| Row | Step (s) | Ratio | Predicted | In kernels | TFLOP/s | GiB | Predicted | First step (s) |"
        yield "|---" * 9 + "|"
        firsts: dict[str, float] = {}
        for row in rows:
            if not (result := results.get(row.name)):
                yield f"| {row.name} | no result: see its console.log |"
                continue
            seconds = result["seconds"]
            ratio = seconds / firsts.setdefault(row.name.partition("/")[0], seconds)
            aim = CPU_AIMS.get(row.name) if "eager/lora" in results and not self.gpu else None
            cells = [
                f"{seconds:.3f} | {ratio:.2f}" + f" (aim {aim})" * bool(aim),
                f"{result['predicted_seconds']:.3f} | {result['kernel_seconds']:.3f}",
                f"{result['flops'] / seconds / 1e12:.3g}",
                f"{result['memory'] / GIB:.1f} | {result['predicted_memory'] / GIB:.1f}",
                f"{result['first_seconds']:.0f}",
            ]
            yield f"| {row.name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["eager/*"], metavar="PATTERN")
    parser.add_argument("--at-once", type=int, default=1, metavar="N")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="the deadline")
    args = parser.parse_args()
    rows = list({row.name: row for text in args.patterns for row in ROWS if fnmatch(row.name, text)}.values())
    if not rows:
        parser.error(f"no row matches; there are {', '.join(row.name for row in ROWS)}")
    bench = Bench(args)
    os.environ |= {"TINCT_HOME": str(bench.folder / "home"), "HF_HUB_OFFLINE": "1"}
    if not (bench.folder / "photos").exists():
        write_photos(bench.folder / "photos", [(1024, 1024)] * 4)
    (bench.folder / "bases").mkdir(exist_ok=True)
    bench.results.write_text("")
    bench.run_all(rows, args.at_once, time.monotonic() + 60 * args.minutes)
    print("\n".join(bench.table(rows)))


if __name__ == "__main__":
    main()
