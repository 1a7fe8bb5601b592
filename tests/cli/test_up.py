"""Tests `tinct up` and `tinct submit`, with real processes and a real Redis."""

import socket
import stat

import psutil
import pytest
from redis import Redis

from tests.hub import fake_hub
from tests.service import alive
from tests.support import small_job, tinct, wait_for, write_job, write_photos


def test_only_the_web_port_listens_and_redis_is_private_and_persistent(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    listening = [
        connection.laddr
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert {f"http://{host}:{port}" for host, port in listening} == {server.url}
    url = server.running("tinct_cli worker")[0].environ()["TINCT_REDIS_URL"]
    assert Redis.from_url(url).config_get("appendonly") == {"appendonly": "yes"}
    for path in (server.home / url.removeprefix("unix://"), server.home, server.home / "secrets" / "token"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert not [process for process in processes if server.token in " ".join(process.cmdline())]


def test_a_second_up_is_refused(server, tmp_path):
    same_home = tinct("up", "--port", 0, env={"TINCT_HOME": str(server.home)}, timeout=60)
    assert (same_home.returncode, "another `tinct up`" in same_home.stderr) == (2, True)
    same_port = tinct("up", "--port", server.url.rpartition(":")[2], timeout=60)
    assert (same_port.returncode, "--port: cannot listen" in same_port.stderr) == (2, True)


@pytest.mark.parametrize("command", ["web", "worker"])
def test_web_and_worker_need_a_redis_that_answers(command, tmp_path):
    assert "TINCT_REDIS_URL: is not set" in tinct(command).stderr
    result = tinct(command, env={"TINCT_REDIS_URL": f"unix://{tmp_path}/none"})
    assert (result.returncode, "Redis does not answer" in result.stderr) == (2, True)


def test_submit_uploads_the_pictures_alone_and_follows_the_job(server, bases, photos, tmp_path):
    (photos / "passwords.doc").write_text("private")
    write_photos(tmp_path / "class", sizes=[(64, 64)], captions=False)
    fields = small_job(bases("sd15"), "photos", prior={"prompt": "a toy", "path": "class", "images": 1})
    job = write_job(tmp_path / "job.toml", fields)
    result = tinct("submit", job, "--server", server.url, "--follow", env={"TINCT_HOME": str(server.home)})
    assert (result.returncode, "Verified output/model.safetensors" in result.stderr) == (0, True)
    assert server.job(result.stdout.strip())["status"] == "succeeded"
    assert not list(server.home.rglob("passwords.doc"))


def test_submit_passes_on_refusals_and_leaves_no_upload_behind(tinct, server, bases, photos, tmp_path, monkeypatch):
    (photos / "0.txt").unlink()
    job = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos))
    before = server.api.get("/api/v1/datasets").json()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for token, url, cause in (
            (server.token, server.url, "data[0].prompt: 0.png has no caption"),
            ("wrong", server.url, "does not accept this token"),
            ("", server.url, "TINCT_TOKEN: is not set"),
            ("any", f"http://127.0.0.1:{unused.getsockname()[1]}", "does not answer"),
        ):
            monkeypatch.setenv("TINCT_TOKEN", token)
            status, _, errors = tinct("submit", job, "--server", url)
            assert (status, cause in errors) == (2, True), errors
    assert server.api.get("/api/v1/datasets").json() == before


def test_the_demo_trains_and_ctrl_c_leaves_no_process_and_loses_no_step(start_server, bases, tmp_path):
    with fake_hub({"stabilityai/sd-vae-ft-mse": bases("sd15") / "vae"}, tmp_path / "hub") as (online, _):
        server = start_server("--demo", **online)
    [job] = server.api.get("/api/v1/jobs").json()["items"]
    server.wait_for_step(job["id"], 3)
    for command in ("tinct_cli web", "tinct_cli worker", "tinct_worker.slot"):
        assert "libtorch" not in str(server.running(command)[-1].memory_maps())
    processes = server.descendants()
    assert server.press_ctrl_c() == 0
    assert alive(processes) == []

    run = server.home / "runs" / job["id"]
    [checkpoint] = (run / "checkpoints").iterdir()
    step = int(checkpoint.name.removeprefix("step-"))
    assert step == len((run / "metrics.jsonl").read_text().splitlines())
    assert (run / "samples" / "step-000000-00.png").exists()

    again = start_server("--demo")
    assert again.token == server.token
    wait_for(lambda: again.job(job["id"])["status"] == "running")  # tests/worker shows that it then resumes exactly.
    assert again.api.get("/api/v1/jobs").json()["total"] == 1

    processes = again.descendants()
    again.process.kill()
    wait_for(lambda: not alive(processes), 30)
