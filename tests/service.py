"""Starts a real `tinct up` for tests, with a client for it and helpers to find and signal its processes."""

import os
import signal
import subprocess
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

import httpx2
import psutil

from tests.support import TINCT, wait_for, warm_engine
from tinct_core.system.fork_server import KEEPER


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def on_two_cores():
    """Pins the process to two cores.

    Workers divide their cores among devices, and the thread count decides the last bit of a sum.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def descendants(root):
    """Returns the descendants of `root`, and the processes that the tests' shared warm engine runs for them."""
    own = psutil.Process(root.pid).children(recursive=True)
    keepers = {f"{KEEPER}{process.pid}" for process in own}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() in keepers and process not in own:
                own += [process, *process.children(recursive=True)]
    return own


def running(root, word):
    """Returns the descendants of `root` whose name or command line contains `word`, oldest first."""
    matches = []
    for process in alive(descendants(root)):
        with suppress(psutil.NoSuchProcess):
            matches += [process] * (word in " ".join([process.name(), *process.cmdline()]))
    return sorted(matches, key=lambda process: (process.create_time(), process.pid))


def supervisor_of(engine):
    return psutil.Process(int(engine.parent().name().removeprefix(KEEPER)))


def sharing_warm_engine(variables):
    """Adds the address of one warm engine for all tests, unless libraries read some of the variables on import."""
    if all(name.startswith("TINCT_") or name == "OMP_NUM_THREADS" for name in variables):
        return {"TINCT_FORK_SERVER": warm_engine().address} | variables
    return variables


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def upload(api, folder):
    files = [("files", (path.name, path.read_bytes())) for path in sorted(folder.iterdir())]
    response = api.post("/api/v1/datasets", files=files)
    assert response.status_code == 201, response.text
    return f"dataset:{response.json()['id']}"


class Client:
    def __init__(self, url, token):
        self.url, self.token = url, token
        self.api = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=120)

    def submit(self, job):
        response = self.api.post("/api/v1/jobs", json=job)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def job(self, id):
        return self.api.get(f"/api/v1/jobs/{id}").json()

    def act(self, id, action, body=None):
        response = self.api.post(f"/api/v1/jobs/{id}/{action}", json=body)
        assert response.is_success, response.text
        return response.json()

    def log(self, id):
        return self.api.get(f"/api/v1/jobs/{id}/logs").text

    def wait_until_ended(self, id):
        wait_for(lambda: self.job(id)["status"] not in ("queued", "running"), 180)
        return self.job(id)

    def wait_for_step(self, id, step):
        wait_for(lambda: self.job(id)["step"] >= step)


class Server(Client):
    def __init__(self, home, allowed, *arguments, **environment):
        self.home = home
        variables = {"TINCT_HOME": str(home), "TINCT_ALLOWED_PATHS": str(allowed), "CUDA_VISIBLE_DEVICES": ""}
        self.process = subprocess.Popen(
            [*TINCT, "up", "--port", "0", *arguments],
            env=os.environ | variables | sharing_warm_engine(environment),
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=on_two_cores,
        )
        self.link = self.process.stdout.readline().removeprefix("Open ").strip()
        assert self.link, "`tinct up` ended without a link"
        parts = urlsplit(self.link)
        super().__init__(f"http://{parts.netloc}", parse_qs(parts.query)["token"][0])
        assert self.api.get("/healthz").status_code == 200

    def descendants(self):
        return descendants(self.process)

    def running(self, word):
        return running(self.process, word)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def close(self):
        self.api.close()
        if self.process.poll() is None:
            self.press_ctrl_c()
        self.process.stdout.close()
