"""Times the pages in Chromium: a job with 100,000 steps and 500 previews, and a data set of 5,000 pictures.

uv run python -m benchmarks.pages
"""

import io
import threading
import time

from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.interfaces_home import PROMPTS, lengthen, metrics_line
from benchmarks.service import spread, tiny_service
from tests.service import Server
from tests.support import picture
from tests.web.conftest import QUIET, find_chromium
from tinct_core.queue.job_store import SubmittedRun

STEPS, PREVIEWS, PICTURES = 100_000, 500, 5000
WATCH = """() => new Promise((done) => {
    let longest = 0, last = performance.now();
    const tick = () => { longest = Math.max(longest, performance.now() - last); last = performance.now(); };
    const timer = setInterval(tick, 10);
    setTimeout(() => { clearInterval(timer); done(longest); }, 10000);
})"""


def long_run(server: Server, job: dict[str, object]) -> SubmittedRun:
    run = SubmittedRun(
        server.home / "runs" / server.submit(job | {"samples": {"prompts": ["a"] * PROMPTS, "steps": 1}})
    )
    server.wait_until_ended(run.id)
    lengthen(run, STEPS, PREVIEWS)
    return run


def opened(browser: Browser, server: Server, path: str, shown: str) -> Page:
    """Times five visits to a page with an empty browser cache, and five with a warm one. Returns the page."""
    for kind in ("A first visit", "A later visit"):
        seconds = []
        for _ in range(5):
            if kind == "A first visit":
                for context in browser.contexts:
                    context.close()
                page = browser.new_page(base_url=server.url)
                page.request.get(server.link, max_redirects=0)
            page.goto("about:blank")
            started = time.perf_counter()
            page.goto(path, wait_until="commit")
            page.wait_for_function("selector => document.querySelector(selector)", arg=shown)
            seconds.append(time.perf_counter() - started)
        print(f"{kind} to {path.partition('?')[0]}: {spread(seconds)}")
    return page


def watch(page: Page, run: SubmittedRun, title: str) -> None:
    """Measures how busy the browser's main thread is for ten seconds, while the run gains ten steps a second."""
    done = threading.Event()

    def grow() -> None:
        step = sum(1 for _ in run.metrics_file.open())
        while not done.wait(0.1):
            with run.metrics_file.open("a") as file:
                file.write(metrics_line(step := step + 1))

    def busy() -> float:
        return next(
            metric["value"]
            for metric in tools.send("Performance.getMetrics")["metrics"]
            if metric["name"] == "TaskDuration"
        )

    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    threading.Thread(target=grow).start()
    before, longest = busy(), page.evaluate(WATCH)
    done.set()
    print(f"{title}: the main thread is {(busy() - before) / 10:.0%} busy, for at most {longest:.0f} ms at once")


def measure(browser: Browser, server: Server, job: dict[str, object]) -> None:
    run = long_run(server, job)
    page = opened(browser, server, f"/job?id={run.id}", "#curves polyline")
    watch(page, run, "While it grows")
    page.get_by_text("Show all").last.click()
    page.wait_for_function(f"document.querySelectorAll('#previews img').length == {PREVIEWS}")
    watch(page, run, "With all previews shown")

    def jpeg(seed: int) -> bytes:
        picture(1024, 768, seed).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    files = [("files", (f"{number}.jpg", jpeg(number))) for number in range(PICTURES)]
    id = server.api.post("/api/v1/datasets", files=files).json()["id"]
    page, started = opened(browser, server, f"/dataset?id={id}", ".gallery .tile"), time.perf_counter()
    page.get_by_label("Caption of 0.jpg").fill("a caption")
    page.keyboard.press("Enter")
    page.get_by_text("Saved.").wait_for()
    print(f"Typing and saving a caption: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    with tiny_service() as service, sync_playwright() as playwright:
        measure(playwright.chromium.launch(executable_path=find_chromium(), args=QUIET), *service)
