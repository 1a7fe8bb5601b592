"""Fixtures for all tests. Nothing here imports Redis or Gradio at the top: the `gpu` tests run without them."""

import atexit
import functools
import gc
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.hub import fake_hub
from tests.support import require_mounts, write_photos
from tinct_core.system.settings import Settings

# Set here, before another conftest imports the libraries that read them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HOME"] = tempfile.mkdtemp()  # Or what this machine has downloaded would decide what tests do.
atexit.register(shutil.rmtree, os.environ["HF_HOME"], ignore_errors=True)
os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from more, and several tests run at a time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process that a test starts would compile Tinct anew.


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Also run the combinations that others cover pairwise.")


def pytest_collection_modifyitems(config, items):
    if not config.option.exhaustive:
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` must work where the service's libraries are not installed."""
    if config.option.markexpr != "gpu" or not (collection_path.is_dir() or collection_path.match("test_*.py")):
        return None
    tests = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any("mark.gpu" in test.read_text() for test in tests) or None


def pytest_configure(config):
    from tinct_core.models.profile_store import SHARED_CACHE  # It imports the Hub's client, so not at the top.

    if not hasattr(config, "workerinput"):  # xdist's workers inherit this environment.
        for name in [name for name in os.environ if name.startswith("TINCT_")]:
            del os.environ[name]
        os.environ[SHARED_CACHE] = tempfile.mkdtemp()  # Each tiny config is then traced once for all tests.
        atexit.register(shutil.rmtree, os.environ[SHARED_CACHE], ignore_errors=True)
    # A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()  # What imports create lives on, and scanning it takes a quarter of their time.


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_setup():
    """The engine collects garbage several times in a run, and would walk through all that earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TINCT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return Settings.from_environment()


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """`bases("sdxl")` is the folder of a tiny pipeline of that family."""
    folder = tmp_path_factory.mktemp("bases")

    @functools.cache
    def base(family):
        from tests import tiny
        from tinct_core.families.catalog import FAMILIES
        from tinct_core.models.profile_store import folder_profiles

        saved = tiny.save(family, folder / family)
        # Tracing here is quick. A command or a server would have to start a process that imports torch.
        folder_profiles(FAMILIES[tiny.DISTILLED.get(family, family)], saved)
        return saved

    base.folder = folder
    return base


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points this process at a stand-in for the Hub, whose `repositories`, `downloads` and `pushed` the test fills."""
    from huggingface_hub import constants, hf_api

    found = SimpleNamespace(repositories={}, pushed={})
    with fake_hub(found.repositories, tmp_path / "hub", found.pushed) as (environment, found.downloads):
        endpoint = environment["HF_ENDPOINT"]
        # The client read its environment when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield found


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def small_disk(settings):
    """`small_disk(name, megabytes)` mounts a file system of that size on a folder of the home, and returns it."""

    def mount(name, megabytes):
        folder = settings.folder(name)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        return folder

    require_mounts()
    with ExitStack() as stack:
        yield mount


@pytest.fixture(scope="session")
def redis_on_path(request):
    """The server that `tinct up` would use, fetched once for all tests if the machine has none."""
    from tinct_cli.private_redis import find_server

    server = find_server(request.config.cache.mkdir("tools"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{server.parent}")
        yield server


@pytest.fixture
def start_server(tmp_path, bases, redis_on_path):
    """Starts `tinct up` on the test's own home."""
    from tests.service import Server

    servers = []

    def start(*arguments, **environment):
        servers.append(Server(tmp_path / "home", bases.folder, *arguments, **environment))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def queue(settings, redis_on_path):
    """On the test's own home and Redis, with no worker."""
    from tinct_cli.private_redis import private_redis
    from tinct_core.queue.job_queue import JobQueue

    with private_redis(settings) as (url, _):
        yield JobQueue(replace(settings, redis_url=url, allowed_paths=(settings.home.parent.parent,)))


@pytest.fixture
def app(queue, monkeypatch):
    """Without Gradio and the pages, which take most of the time to build."""
    from tinct_web.app import create_app

    with monkeypatch.context() as patch:
        patch.setattr("tinct_web.app.mount_site", lambda *_: None)
        return create_app(queue.settings, "a-token")


@pytest.fixture
def api(app):
    """A client of the web app in this process, with no worker."""
    from starlette.testclient import TestClient

    return TestClient(app, headers={"Authorization": "Bearer a-token"})


@pytest.fixture(scope="session")
def server(tmp_path_factory, bases, redis_on_path):
    """One `tinct up` for the tests that leave it as they found it."""
    from tests.service import Server

    running = Server(tmp_path_factory.mktemp("server") / "home", bases.folder)
    yield running
    running.close()
