"""Times a real `tinct up` on loopback: a large log, a large file, many watchers, and a start.

uv run python -m benchmarks.service
"""

import asyncio
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests import tiny
from tests.service import Server, upload
from tests.support import small_job, write_photos
from tinct_cli.private_redis import find_server
from tinct_core.queue.job_store import SubmittedRun
from tinct_core.runs.run import Progress
from tinct_core.system.settings import Settings

JOBS = "/api/v1/jobs"
WATCHERS = 50
MIB = 2**20


def spread(seconds: list[float]) -> str:
    return f"median {1000 * statistics.median(seconds):.0f} ms, most {1000 * max(seconds):.0f} ms"


def timed(call: Callable[[], httpx2.Response], times: int = 30, pause: float = 0.3) -> str:
    """Times repeated calls. The pause outlasts the server's cached view of the queue, so no call gains from it."""
    seconds = []
    for _ in range(times):
        time.sleep(pause)
        started = time.perf_counter()
        call().raise_for_status()
        seconds.append(time.perf_counter() - started)
    return spread(seconds)


def streamed(server: Server, route: str) -> str:
    [web], done, size = server.running("tinct_cli web"), threading.Event(), 0
    samples = [web.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(web.memory_info().rss)

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    with server.api.stream("GET", route) as response:
        size = sum(map(len, response.raise_for_status().iter_raw()))
    done.set()
    growth = (max(samples) - samples[0]) / MIB
    return f"{size / 1e6:,.0f} MB in {time.perf_counter() - started:.1f} s; the web process grew by {growth:.0f} MiB"


def time_job(server: Server, job: dict[str, object]) -> tuple[SubmittedRun, dict[str, float]]:
    """Returns a new job's run, and the seconds from its submission to each of its stages and to its download."""
    sent, reached = time.perf_counter(), {}
    run = SubmittedRun(server.home / "runs" / server.submit(job))
    while run.state.status in ("queued", "running"):
        reached.setdefault(run.read_or_default(Progress).stage, time.perf_counter() - sent)
        if run.metrics_file.exists() and run.metrics_file.stat().st_size:
            reached.setdefault("the end of its first step", time.perf_counter() - sent)
        time.sleep(0.02)
    server.api.get(f"{JOBS}/{run.id}/artifacts/output/model.safetensors").raise_for_status()
    return run, reached | {"its downloaded file": time.perf_counter() - sent}


def time_starts(server: Server, job: dict[str, object]) -> SubmittedRun:
    """Times five jobs on an idle worker. Each has to encode its pictures and captions."""
    seconds: dict[str, list[float]] = {}
    for _ in range(5):
        for kind in ("latents", "text"):
            shutil.rmtree(server.home / "cache" / kind)
        time.sleep(2)
        run, reached = time_job(server, job)
        for moment, elapsed in reached.items():
            seconds.setdefault(moment, []).append(elapsed)
    for moment, elapsed in sorted(seconds.items(), key=lambda item: statistics.median(item[1])):
        print(f"From submission to {moment}: {spread(elapsed)}")
    return run


async def watch_together(server: Server, id: str) -> None:
    async def watch(client: httpx2.AsyncClient) -> tuple[list[int], float]:
        steps = []
        async with client.sse(f"{JOBS}/{id}/events") as events:
            async for event in events:
                steps += [json.loads(event.data)["step"]] if event.event == "metrics" else []
        return steps, time.time()

    [web], started = server.running("tinct_cli web"), time.perf_counter()
    used = sum(web.cpu_times()[:2])
    async with httpx2.AsyncClient(base_url=server.url, headers=server.api.headers, timeout=300) as client:
        reading = asyncio.to_thread(timed, lambda: server.api.get(f"{JOBS}/{id}"))
        meanwhile, *seen = await asyncio.gather(reading, *(watch(client) for _ in range(WATCHERS)))
    share = (sum(web.cpu_times()[:2]) - used) / (time.perf_counter() - started)
    steps, ended = server.job(id)["steps"], (server.home / "runs" / id / "state.json").stat().st_mtime
    complete = sum(received == list(range(1, steps + 1)) for received, _ in seen)
    print(
        f"{complete} of {WATCHERS} watchers got each of {steps} steps once, and the end within "
        f"{max(when for _, when in seen) - ended:.1f} s. "
        f"The web process took {share:.0%} of a core; reading the job meanwhile: {meanwhile}"
    )


@contextmanager
def tiny_service() -> Iterator[tuple[Server, dict[str, object]]]:
    """Yields a server on a new home, and a job of three steps for it."""
    os.environ["PATH"] += f"{os.pathsep}{find_server(Settings.from_environment().folder('tools')).parent}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base = tiny.save("sd15", folder / "base")
        server = Server(folder / "home", base, OMP_NUM_THREADS="1")
        try:
            yield server, small_job(base, upload(server.api, write_photos(folder / "photos")))
        finally:
            server.close()


def measure(server: Server, job: dict[str, object]) -> None:
    server.wait_until_ended(server.submit(job))  # This waits for the warm engine, and traces the base.
    run = time_starts(server, job)
    with run.log_file.open("w") as log:
        log.writelines(f"2027-01-01 00:00:00 {number:079d}\n" for number in range(10**6))
    with (run.output / "large.safetensors").open("wb") as file:
        file.writelines([os.urandom(10**6)] * 2000)
    print(f"The last 200 lines of a 100 MB log: {timed(lambda: server.api.get(f'{JOBS}/{run.id}/logs?tail=200'))}")
    print(f"All of it: {streamed(server, f'{JOBS}/{run.id}/logs')}")
    print(f"All of it as events: {streamed(server, f'{JOBS}/{run.id}/events')}")
    print(f"A download: {streamed(server, f'{JOBS}/{run.id}/artifacts/output/large.safetensors')}")
    print(f"The same in a zip: {streamed(server, f'{JOBS}/{run.id}/output.zip')}")
    asyncio.run(watch_together(server, server.submit(job | {"train": {"steps": 600, "resolution": 64}})))


if __name__ == "__main__":
    with tiny_service() as service:
        measure(*service)
