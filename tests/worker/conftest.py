import json
import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests.service import on_two_cores, sharing_warm_engine
from tests.support import TINCT, merged, small_job
from tinct_core.config.job_file import parse_job
from tinct_core.system.files import sha256


@pytest.fixture
def unbroken(tmp_path, settings, monkeypatch):
    """`unbroken(job)` trains the job with no checkpoints, and returns a check that a run folder has its result."""
    import torch

    from tests.engine import ranks
    from tinct_core.engine.tasks import launcher
    from tinct_core.engine.tasks.train import execute
    from tinct_core.submission.access import FileAccess
    from tinct_core.submission.resume import open_run

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(launcher, "rank_processes", lambda: ranks.WARM)

    def result(folder):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return sha256(folder / "output" / "model.safetensors"), [(row["step"], row["loss"]) for row in rows]

    def train(job):
        folder = tmp_path / f"unbroken-{len(list(tmp_path.iterdir()))}"
        job = merged(job, {"train": {"checkpoint_every": 10**6}})
        with open_run(parse_job(job), folder, FileAccess(settings, submitted=False)) as (run, _):
            execute(run, settings)
        return lambda other: result(other) == result(folder)

    return train


@pytest.fixture
def job(bases, photos):
    def make(steps, **changes):
        return small_job(bases("sd15"), photos, train={"steps": steps, "checkpoint_every": 3}, **changes)

    return make


FAKE_ENGINE = """
import os, sys

def engine(*_, **__):
    {code}

if "tinct_core.engine" in sys.orig_argv:
    sys.argv = sys.orig_argv
    engine()
if "tinct_core.engine.tasks.warm_start" in sys.orig_argv:
    import runpy, socket
    from tinct_core.system.fork_server import serve
    {importing}
    runpy.run_module = engine
    serve(socket.socket(fileno=int(sys.orig_argv[-1])), lambda: None)
"""


@pytest.fixture
def fake_engine(tmp_path):
    """`fake_engine(code)` returns the environment in which a worker's engines run `code` in place of their own.

    The warm engine runs `importing` in place of its imports.
    """

    def variables(code, importing=""):
        (tmp_path / "site").mkdir(exist_ok=True)
        (tmp_path / "site" / "sitecustomize.py").write_text(FAKE_ENGINE.format(code=code, importing=importing))
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))}

    return variables


@pytest.fixture
def start_worker(queue):
    """Starts `tinct worker` on the `queue` fixture's home and Redis."""
    with ExitStack() as stack:

        def start(devices=2, **variables):
            environment = os.environ | {"TINCT_REDIS_URL": queue.settings.redis_url} | sharing_warm_engine(variables)
            command = [*TINCT, "worker", "--devices", str(devices)]
            worker = stack.enter_context(subprocess.Popen(command, env=environment, preexec_fn=on_two_cores))
            stack.callback(worker.send_signal, signal.SIGKILL)
            return worker

        yield start
