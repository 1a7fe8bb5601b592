"""The calls that benchmarks/interfaces.py times. Each series leaves the home much as it was, so it can be repeated."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.interfaces_home import Scale
from tests.exports import plant_export
from tests.support import picture, write_job
from tinct_core.queue.job_store import SubmittedRun

LEFT_OUT = {
    "tinct train": "it trains; see benchmarks/speed.py and benchmarks/scale.py",
    "tinct export": "it runs the model to verify it",
    "tinct doctor": "it trains for about two minutes",
    "tinct web": "its start is part of that of `tinct up`",
    "tinct worker": "its start is timed under `tinct up`",
}
KOHYA = 'network_module = "networks.lora"\nnetwork_dim = 8\nmax_train_steps = 100\nresolution = "64,64"\n'


@dataclass
class Inputs:
    """What the calls work on."""

    scale: Scale
    scratch: Path
    pictures: Path
    """A folder of pictures, which is also at `archive`, and is uploaded as `dataset`."""
    archive: Path
    dataset: str
    captioner: Path
    single_file: Path
    fields: dict[str, Any]
    """A job on `dataset` that no worker can start."""
    run: SubmittedRun
    """That job, as if it had trained for long."""
    ended: list[str]
    waiting: list[str]

    def new_picture(self) -> Path:
        picture(96, 64, seed=10**6).save(path := self.scratch / "new.jpg")
        return path


def job_routes(call: Callable[..., Any], given: Inputs) -> None:
    job, steps = given.run.id, given.scale.steps
    for route in ("/bases", "/workers", "/queue", "/jobs", "/jobs?search=job-1&status=succeeded", "/storage"):
        call(f"GET {route}")
    for route in (
        *("", "/request", "/logs", "/logs?tail=200", "/metrics", "/curves", "/scores", "/events", "/events?tail=200"),
        *("/artifacts", "/checkpoints", "/exports", "/output.zip", "/tries"),
    ):
        call(f"GET /jobs/{{id}}{route}", job)
    call("GET /jobs/{id}/metrics?after={last 10}", job, steps - 10)
    call("GET /comparison?{8 jobs}", "&".join(f"id={id}" for id in [job, *given.ended[:7]]))
    call("GET /jobs/{id}/artifacts/{path}", job, "output/large.safetensors")
    call("GET /jobs/{id}/thumbnails/samples/{name}", job, "step-000000-00.png")
    call("GET /jobs/{id}/checkpoints/{step}/export.zip", job, 10)
    call("GET /jobs/{id}/exports/{name}.zip", job, "step-000010")
    call("POST /jobs/{id}/checkpoints/{step}/export", job, 10)
    call("DELETE /jobs/{id}/exports/{name}", job, "step-000010")
    plant_export(given.run.exports / "step-000010", 10)
    call("DELETE /jobs/{id}/checkpoints", job)

    trial = call("POST /jobs/{id}/tries", job, json={"prompt": "a toy"})["id"]
    call("POST /jobs/{id}/go-ahead", trial)
    for task in (trial, call("POST /jobs/{id}/exports", job, json={"dtype": "fp32"})["id"]):
        call("POST /jobs/{id}/cancel", task)
    call("POST /jobs/{id}/move", given.waiting.pop(), json={"position": 1})

    base, data = given.fields["model"]["base"], f"dataset:{given.dataset}"
    call("POST /jobs/draft", json={"data": data, "base": base, "subject": "sks toy"})
    call("POST /jobs/import", json={"texts": {"config.toml": KOHYA}, "base": base, "data": data})
    call("POST /jobs/check", json=given.fields)
    new = call("POST /jobs", json=given.fields)["id"]
    call("POST /jobs/{id}/pause", new)
    call("POST /jobs/{id}/resume", new)
    call("POST /jobs/{id}/extend", new, json={"steps": 10})
    sweep = call("POST /jobs/sweep", json={"job": given.fields, "setting": "method.rank", "values": [2]})
    for id in (new, sweep["items"][0]["id"], call("POST /jobs/{id}/clone", job)["id"]):
        call("POST /jobs/{id}/cancel", id)
        call("DELETE /jobs/{id}", id)


def dataset_routes(call: Callable[..., Any], given: Inputs) -> None:
    id, first = given.dataset, "1_part0/0.jpg"
    call("DELETE /datasets/{id}", call("POST /datasets", files={"files": ("a.zip", given.archive.read_bytes())})["id"])
    call("GET /datasets")
    call("PATCH /datasets/{id}", id, json={"name": "toys"})
    for route in ("", "/pictures", "/pictures?search=view 1&only_warnings=true", "/files.zip"):
        call(f"GET /datasets/{{id}}{route}", id)
    call("GET /datasets/{id}/thumbnails/{file}", id, first)
    call("PATCH /datasets/{id}/captions/{file}", id, first, json={"caption": "a toy, one"})
    call("PATCH /datasets/{id}/captions", id, json={first: "a toy, two"})
    for kind, body in (("trigger", {"trigger": "ohwx"}), ("replace", {"find": "ohwx, ", "replacement": ""})):
        call(f"POST /datasets/{{id}}/captions/{kind}/preview", id, json=body)
        call(f"POST /datasets/{{id}}/captions/{kind}", id, json=body)
    call("POST /datasets/{id}/files", id, files={"files": ("new.jpg", given.new_picture().read_bytes())})
    call("POST /datasets/{id}/pictures/remove", id, json={"files": ["new.jpg"]})
    for _ in ("the removal", "the addition"):
        call("POST /datasets/{id}/undo", id)
    call("GET /datasets/{id}/history", id)
    call("DELETE /datasets/{id}/history", id)
    captioning = {"model": str(given.captioner), "overwrite": True}
    call("POST /datasets/{id}/captionings/preview", id, json=captioning)
    call("POST /jobs/{id}/cancel", call("POST /datasets/{id}/captionings", id, json=captioning)["id"])
    call("GET /datasets/{id}/captionings", id)


def model_routes(call: Callable[..., Any], given: Inputs) -> None:
    plant_export(given.scratch / "model", 1)
    content = (given.scratch / "model" / "model.safetensors").read_bytes()
    content += os.urandom(10**6) * given.scale.model_megabytes
    file = {"name": "a.safetensors", "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    call("PUT /models/files/{sha256}", file["sha256"], content=content)
    call("POST /models", json={"name": file["name"], "files": [file]})
    call("DELETE /models/{id}", call("GET /models")["items"][0]["id"])
    for route in ("stamp?path={file}", "parts?base={file}"):
        call(f"GET /models/{route}", given.single_file)


def cleaning_routes(call: Callable[..., Any], _: Inputs) -> None:
    """These come last, since they delete the cache that the others are to find."""
    call("DELETE /storage/checkpoints")
    call("DELETE /storage/cache")


def commands(run: Callable[..., str], given: Inputs) -> None:
    job, waiting, scratch = given.run.id, given.waiting.pop(), given.scratch
    for command in ("--help", "jobs", "queue", "workers", "uploads", "clean"):
        run(command)
    for command in ("logs {id}", "logs {id} --tail 200", "exports {id}", "scores {id}"):
        run(command, job)
    for command in ("exports {folder}", "scores {folder}"):
        run(command, given.run.path)
    run("download {id} --output {folder}", job, scratch / "download")
    for command in ("pause {id}", "resume {id}", "move {id} 1", "cancel {id}", "delete {id}"):
        run(command, waiting)
    clone = run("clone {id}", job)
    run("extend {id} --steps 10", clone)

    file = write_job(scratch / "job.toml", given.fields | {"data": [{"path": str(given.pictures)}]})
    run("check {job}", file)
    run("submit {job}", file)
    (scratch / "config.toml").write_text(KOHYA)
    run(
        "import --base {base} --data {folder} {file}",
        given.fields["model"]["base"],
        given.pictures,
        scratch / "config.toml",
    )

    run("datasets list")
    id = run("datasets upload {folder}", given.pictures)
    for command in ("show {id}", "trigger {id} ohwx", "replace {id} toy doll", "history {id}", "rename {id} dolls"):
        run(f"datasets {command}", id)
    run("datasets add {id} {picture}", id, given.new_picture())
    run("datasets remove {id} new.jpg", id)
    run("datasets undo {id}", id)
    run("datasets download {id} --output {folder}", id, scratch)
    run("go-ahead {id}", run("datasets caption {id} --overwrite --model {folder}", id, given.captioner))
    run("datasets delete {id}", id)
