"""Times each command, route and page poll of a real `tinct up`, on a small home and on a large one.

    uv run python -m benchmarks.interfaces [--rounds 2] [--only small|large] [--no-commands]

The commands and routes to cover come from the Typer app and the OpenAPI schema. It fails if one is neither timed nor
listed in `LEFT_OUT`. The worker is stopped once its start is timed, so that the tasks that are queued take no CPU.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import typer

from benchmarks import interfaces_cases as cases
from benchmarks.interfaces_home import LARGE, SMALL, Scale, finish, plant_datasets, plant_jobs, write_pictures
from benchmarks.service import tiny_service
from tests import tiny
from tests.engine.tasks.support import save
from tests.service import Server
from tests.support import tinct, wait_for
from tinct_cli.main import app
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.queue.machines import Machines, connect
from tinct_core.system.settings import Settings
from tinct_core.uploads.datasets.store import Datasets
from tinct_web.api.dependencies import PREFIX

OUTSIDE_THE_API = ("/healthz", "/metrics")
IDLE_SECONDS = 5


class Stopwatch:
    """Makes the calls to one server, and keeps their times by name. A name has `{...}` for each argument."""

    def __init__(self, server: Server) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._api, self._versions = server.api, defaultdict(list)
        self._environment = {
            "TINCT_SERVER": server.url,
            "TINCT_TOKEN": server.token,
            "TINCT_HOME": str(server.home),
        }
        self._gradio = server.api.get("/config").json()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name].append(time.perf_counter() - started)
        print(f"{self.seconds[name][-1]:8.3f} s  {name}", file=sys.stderr)

    def route(self, name: str, *arguments: object, **options: Any) -> Any:
        """Sends a request, reads all of the answer, and returns it if it is JSON."""
        method, path = filled(name, iter(arguments)).split(" ", 1)
        url = path if path in OUTSIDE_THE_API else PREFIX + path
        with self.timing(name), self._api.stream(method, url, timeout=600, **options) as response:
            is_json = "json" in response.headers.get("content-type", "")
            response.read() if is_json else sum(map(len, response.iter_raw()))
        if not response.is_success:
            sys.exit(f"{name}: {response.status_code} {response.text if is_json else ''}")
        return response.json() if is_json and response.content else None

    def command(self, name: str, *arguments: object) -> str:
        values = iter(arguments)
        with self.timing(f"tinct {name}"):
            result = tinct(*(filled(word, values) for word in name.split()), env=self._environment)
        if result.returncode:
            sys.exit(f"tinct {name}: {result.stderr}")
        return result.stdout.strip()

    def poll(self, page: str, query: str = "") -> None:
        """Sends the request with which an open page asks for the regions that it does not have yet."""
        own = (
            item for item in self._gradio["dependencies"] if item["id"] in self._gradio["page"][page]["dependencies"]
        )
        index = next(listener["id"] for listener in own if "tick" in (event for _, event in listener["targets"]))
        context = json.dumps({"query": query, "versions": self._versions[page]})
        with self.timing(f"A poll of the page /{page}"):
            response = self._api.post("/gradio_api/run/predict", json={"fn_index": index, "data": [context]})
        self._versions[page] += re.findall(r'data-version=\\"([\w-]+)', response.raise_for_status().text)
        if not self._versions[page] or "empty missing" in response.text:
            sys.exit(f"/{page}: {response.text}")


def filled(name: str, values: Iterator[object]) -> str:
    return re.sub("{.*?}", lambda _: str(next(values)), name)


def all_interfaces(server: Server) -> list[str]:
    """Returns the name of each route and each command."""

    def commands(name: str, command: Any) -> list[str]:
        children = getattr(command, "commands", {})
        return [leaf for word in children for leaf in commands(f"{name} {word}", children[word])] or [name]

    paths = server.api.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path.removeprefix(PREFIX)}" for path in paths for method in paths[path]]
    return routes + commands("tinct", typer.main.get_command(app))


def is_timed(interface: str, names: list[str]) -> bool:
    return any(re.match(rf"{re.escape(interface)}($|[ ?])", name) for name in names)


@contextmanager
def worker_stopped(server: Server) -> Iterator[None]:
    """Prints what the worker takes, and then stops it, while its machine stays announced."""
    wait_for(lambda: server.api.get(f"{PREFIX}/workers").json()["items"], 300)
    worker, done = server.running("tinct_cli worker")[0], threading.Event()

    def cpu_seconds(process: psutil.Process) -> float:
        return sum(process.cpu_times()[:2])

    to_start = cpu_seconds(worker)
    wait_for(lambda: worker.cpu_percent(1) < 20, 300)  # Its first clean-up.
    idle, mebibytes = worker.cpu_percent(IDLE_SECONDS), worker.memory_info().rss / 2**20
    print(f"The worker is present after {to_start:.1f} s of CPU. Idle: {idle}% of a core, {mebibytes:.0f} MiB.")
    machines = Machines(connect(replace(Settings.from_environment(), redis_url=worker.environ()["TINCT_REDIS_URL"])))
    [machine] = machines.present()

    def announce() -> None:
        while not done.wait(2):
            machines.announce(machine)

    worker.suspend()
    threading.Thread(target=announce).start()
    try:
        yield
    finally:
        done.set()
        worker.resume()


def make_inputs(server: Server, scale: Scale, job: dict[str, Any], template: Path, ids: Any) -> cases.Inputs:
    (scratch := server.home.parent / scale.name).mkdir()
    pictures = write_pictures(scratch / "pictures", scale.pictures)
    archive = Path(shutil.make_archive(str(scratch / "pictures"), "zip", pictures))
    dataset = server.api.post(f"{PREFIX}/datasets", files={"files": ("a.zip", archive.read_bytes())}).json()["id"]
    fields = job | {"data": [{"path": f"dataset:{dataset}"}], "hardware": {"devices": 2}}
    finish(run := SubmittedRun(template.with_name(server.submit(fields))), template, scale)
    models = save("blip", scratch / "blip"), tiny.save_single_file(job["model"]["base"], scratch / "base.safetensors")
    return cases.Inputs(scale, scratch, pictures, archive, dataset, *models, fields, run, *ids)


def measure(scale: Scale, job: dict[str, Any], template: Path, options: Any) -> tuple[Stopwatch, list[str]]:
    """Adds the scale's jobs and data sets to the template's home, and times all on it. Also returns what there is."""
    home = template.parents[1]
    ids = plant_jobs(template, scale)
    plant_datasets(Datasets(replace(Settings.from_environment(), home=home)), scale)
    started, server = time.perf_counter(), Server(home, home.parent)
    try:
        to_start, watch = time.perf_counter() - started, Stopwatch(server)
        watch.seconds["tinct up (until it answers)"].append(to_start)
        with worker_stopped(server):
            given = make_inputs(server, scale, job, template, ids)
            queries = dict.fromkeys(["job", "try"], f"id={given.run.id}") | {"dataset": f"id={given.dataset}"}
            queries |= {"compare": "&".join(f"id={id}" for id in [given.run.id, *given.ended[:7]])}
            for _ in range(options.rounds):
                for series in (cases.job_routes, cases.dataset_routes, cases.model_routes):
                    series(watch.route, given)
                for path in OUTSIDE_THE_API:
                    watch.route(f"GET {path}")
                for page in ("jobs", "job", "try", "compare", "datasets", "dataset", "workers") * 2:
                    watch.poll(page, queries.get(page, ""))
            if options.commands:
                cases.commands(watch.command, given)
            cases.cleaning_routes(watch.route, given)
        return watch, all_interfaces(server)
    finally:
        server.close()


def print_table(watches: dict[str, Stopwatch]) -> None:
    """Prints the slowest first. The median is that of the calls after the first, if there are any."""

    def cells(seconds: list[float]) -> list[str]:
        return [f"{1000 * seconds[0]:,.0f}", f"{1000 * statistics.median(seconds[1:]):,.0f}" if seconds[1:] else ""]

    largest = [*watches.values()][-1].seconds
    print("| ms", *(f"{scale}: first | then" for scale in watches), sep=" | ", end=" |\n")
    print("|---" * (1 + 2 * len(watches)), end="|\n")
    for name in sorted(largest, key=lambda name: -largest[name][-1]):
        print(
            f"| {name}",
            *(cell for watch in watches.values() for cell in cells(watch.seconds[name])),
            sep=" | ",
            end=" |\n",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="how often the routes are called")
    parser.add_argument("--only", choices=["small", "large"])
    parser.add_argument("--commands", action=argparse.BooleanOptionalAction, default=True)
    options, watches = parser.parse_args(), {}
    with tiny_service() as (first, job):
        first.wait_until_ended(template := first.submit(job))
        first.close()
        for scale in (SMALL, LARGE):
            if options.only in (None, scale.name.lower()):
                print(scale, flush=True)
                watches[scale.name], interfaces = measure(scale, job, first.home / "runs" / template, options)
    print_table(watches)
    timed = [name for watch in watches.values() for name in watch.seconds]
    for name, reason in cases.LEFT_OUT.items():
        print(f"Left out: {name}, since {reason}.")
    missed = [name for name in interfaces if not (is_timed(name, timed) or name in cases.LEFT_OUT)]
    if missed and options.commands:
        sys.exit(f"Not timed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
