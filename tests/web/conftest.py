import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

# The headless shell is Chromium without its own user interface, and takes less CPU.
BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# No name resolves. A route could block other hosts too, but it would turn the cache off, and hold up each of the page's
# requests for as long as the test does anything other than call Playwright.
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # Emulating one costs more than drawing without it.


def find_chromium():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


@contextmanager
def browser_page(server):
    """Yields a Chromium page whose relative URLs lead to the server.

    A request to another host, a script error or an `alert` fails the test.
    """
    if (chromium := find_chromium()) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, OFFLINE, *NO_GPU])
        page = browser.new_page(base_url=server.url, reduced_motion="reduce")
        own = (server.url, "blob:", "data:")
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.confirms_dialogs = True

        def answer(dialog):
            faults.extend([dialog.message] * (dialog.type != "confirm"))
            (dialog.accept if page.confirms_dialogs else dialog.dismiss)()

        page.on("dialog", answer)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        # Only a proxy answers 502, which a test may pretend to be.
        page.on("response", lambda answer: answer.status >= 500 and answer.status != 502 and faults.append(answer.url))
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page
    assert faults == []


@pytest.fixture
def page(server):
    """A page on the shared `tinct up`, which has a worker. It is not signed in."""
    with browser_page(server) as page:
        yield page


@pytest.fixture
def site(queue, bases, monkeypatch):
    from tests.web.site import Site

    bases("sd15")  # Building it later would keep the server's thread from answering an open page.
    monkeypatch.setattr("tinct_web.ui.page.REFRESH_SECONDS", 0.75)
    site = Site(queue)
    yield site
    site.stop()
    site.api.close()


@pytest.fixture
def tab(site):
    """A page that is signed in to `site`."""
    with browser_page(site) as page:
        assert page.request.get(site.link, max_redirects=0).status == 303
        yield page
