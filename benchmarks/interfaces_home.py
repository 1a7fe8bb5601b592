"""Fills a server's home for benchmarks/interfaces.py and benchmarks/pages.py, at a small or a large scale."""

import json
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tests.exports import plant_export
from tests.support import picture
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.runs.likeness import Likeness
from tinct_core.runs.run import Report
from tinct_core.uploads.datasets.store import Datasets

PROMPTS, KINDS, FOOTPRINTS = 4, 100, 20
"""The waiting jobs have KINDS different requirements, each with as many footprints as a job on a real base."""


@dataclass(frozen=True)
class Scale:
    """How much there is of each thing."""

    name: str
    ended: int
    waiting: int
    tasks: int
    datasets: int
    pictures: int
    """In the data set that is timed. The counts below are those of the job that is timed."""
    steps: int
    log_lines: int
    previews: int
    exports: int
    model_megabytes: int


SMALL = Scale(
    "Small", 10, 10, 2, datasets=2, pictures=20, steps=500, log_lines=500, previews=8, exports=2, model_megabytes=1
)
LARGE = Scale(
    "Large",
    5000,
    5000,
    500,
    datasets=1000,
    pictures=5000,
    steps=200_000,
    log_lines=10**6,
    previews=500,
    exports=200,
    model_megabytes=200,
)


def plant_jobs(template: Path, scale: Scale) -> tuple[list[str], list[str]]:
    """Copies a finished run as hard links. Returns the ids of the ended jobs and of the waiting ones.

    The waiting ones need two devices, so that a worker with one looks at them all and starts none.
    """
    state, ids = json.loads((template / "state.json").read_text()), []
    entries = sorted(path for path in template.rglob("[!.]*") if path.name not in ("state.json", "train.log"))
    is_folder = {str(path.relative_to(template)): path.is_dir() for path in entries}
    for number in range(scale.ended + scale.waiting):
        (folder := template.with_name(f"20250101-{scale.ended:06d}-{number:06d}0000")).mkdir()
        for name in is_folder:
            (folder / name).mkdir() if is_folder[name] else os.link(f"{template}/{name}", f"{folder}/{name}")
        footprints = [{"device": 2**34 // index + number % KINDS, "host": 2**31} for index in range(1, FOOTPRINTS + 1)]
        fields = {"name": f"job-{number}", "turn": 1.7e9 + number, "needs": {"devices": 2, "footprints": footprints}}
        fields["status"] = "succeeded" if number < scale.ended else "queued"
        (folder / "state.json").write_text(json.dumps(state | fields, indent=2))
        for name in (".", "checkpoints", "exports"):
            if (folder / name).exists():
                os.utime(folder / name, (fields["turn"], fields["turn"]))
        ids.append(folder.name)
    for id in ids[: scale.tasks]:
        (folder := template.with_name(f"task-{id}")).mkdir()
        (folder / "task.json").write_text(json.dumps({"subject": id, "trial": {"prompt": "a"}}))
        (folder / "state.json").write_text(json.dumps(state))
    return ids[: scale.ended], ids[scale.ended :]


def plant_datasets(datasets: Datasets, scale: Scale) -> None:
    """Copies a stored data set, as hard links."""
    template = datasets.all()[-1]
    for number in range(scale.datasets):
        id = f"{scale.datasets:08x}{number:08x}"
        shutil.copytree(datasets.files(template.id), datasets.root / id / "files", copy_function=os.link)
        (datasets.root / id / template.FILE).write_text(template.model_copy(update={"id": id}).model_dump_json())


def write_pictures(folder: Path, count: int) -> Path:
    """Writes small captioned JPEGs into ten folders. The first picture and each tenth after it has a mask."""
    for number in range(count):
        (within := folder / f"1_part{number % 10}").mkdir(parents=True, exist_ok=True)
        picture(96, 64, seed=number).save(within / f"{number}.jpg")
        (within / f"{number}.txt").write_text(f"a toy, view {number}, soft colours")
        if number % 10 == 0:
            Image.new("L", (96, 64), 255).save(within / f"{number}-masklabel.png")
    return folder


def metrics_line(step: int) -> str:
    row = {"step": step, "loss": random.random(), "lr": 1e-4, "seconds": 0.5, "grad_norm": 0.1, "memory": 2**33}
    return json.dumps(row) + "\n"


def lengthen(run: SubmittedRun, steps: int, previews: int) -> None:
    """Makes an ended run look as if it had trained that long, with scored previews."""
    with run.changing_state() as state:
        state.status, state.steps = "succeeded", steps
    run.metrics_file.write_text("".join(map(metrics_line, range(1, steps + 1))))
    shutil.rmtree(run.samples, ignore_errors=True)
    run.samples.mkdir()
    picture(1024, 1024).save(first := run.path / "preview.png")
    shown = range(0, steps, steps * PROMPTS // previews)
    for step in shown:
        for prompt in range(PROMPTS):
            os.link(first, run.samples / f"step-{step:06d}-{prompt:02d}.png")
    scores = [Likeness(step=step, score=step / steps, copying=step / steps) for step in shown]
    run.write(run.read(Report).model_copy(update={"likeness": scores, "likeness_error": None}))


def finish(run: SubmittedRun, template: Path, scale: Scale) -> None:
    """Gives a job that waits the results of the trained `template`, and the length and files of `scale`."""
    for name in ("checkpoints", "output"):
        shutil.copytree(template / name, run.path / name)
    shutil.copy(template / Report.FILE, run.path)
    lengthen(run, scale.steps, scale.previews)
    run.log_file.write_text("".join(f"2027-01-01 00:00:00 {number:079d}\n" for number in range(scale.log_lines)))
    (run.output / "large.safetensors").write_bytes(os.urandom(10**6) * scale.model_megabytes)
    for step in range(10, 10 + scale.exports):
        plant_export(run.exports / f"step-{step:06d}", step)
