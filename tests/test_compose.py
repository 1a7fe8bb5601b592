"""Tests compose.yaml as docker-compose reads it. No image is built."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support import TINCT, small_job, wait_for

ROOT = Path(__file__).parent.parent
SECRETS = {"TINCT_TOKEN": "a-token", "REDIS_PASSWORD": "a-password"}
OPTIONAL_SECRETS = {"HF_TOKEN": "hf_a-hub-token", "WANDB_API_KEY": "a-tracker-key"}


def config(*overrides, **variables):
    program = shutil.which("docker-compose")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs docker-compose on PATH")
    files = [argument for file in ("compose.yaml", *overrides) for argument in ("-f", file)]
    command = [program, "--env-file", os.devnull, *files, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def services(*overrides):
    result = config(*overrides, **SECRETS, **OPTIONAL_SECRETS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_there_is_no_default_secret(missing):
    result = config(**{name: value for name, value in SECRETS.items() if name != missing})
    assert (result.returncode != 0, missing in result.stderr) == (True, True)


def test_the_worker_gets_the_gpus_and_only_the_web_app_is_published():
    parsed = services()
    assert parsed["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert {name: [port["host_ip"] for port in service.get("ports", [])] for name, service in parsed.items()} == {
        "redis": [],
        "web": ["127.0.0.1"],
        "worker": [],
    }
    assert all(service["restart"] == "unless-stopped" and service["healthcheck"]["test"] for service in parsed.values())
    assert not any(secret in str(service["command"]) for service in parsed.values() for secret in SECRETS.values())
    assert "deploy" not in services("docker/compose.cpu.yaml")["worker"]


@pytest.mark.parametrize("overrides", [(), ("docker/compose.shared.yaml",)])
def test_one_setting_gives_both_services_the_users_models_to_read(overrides):
    variables = SECRETS | {"TINCT_SHARED": "/mnt/tinct", "TINCT_FIRST": "10.0.0.1"}
    parsed = json.loads(config(*overrides, **variables, TINCT_MODELS="/mnt/d/My ComfyUI").stdout)["services"]
    for name in ("web", "worker"):
        mounts = {volume["target"]: volume for volume in parsed[name]["volumes"]}
        mount = mounts[parsed[name]["environment"]["TINCT_MODELS"]]
        assert (mount["source"], mount["read_only"]) == ("/mnt/d/My ComfyUI", True)
    assert json.loads(config(*overrides, **variables).stdout)["services"]["web"]["environment"]["TINCT_MODELS"] == ""


def test_further_machines_share_the_home_and_reach_redis_at_a_private_address():
    shared = config("docker/compose.shared.yaml", **SECRETS, TINCT_SHARED="/mnt/tinct", TINCT_FIRST="10.0.0.1")
    parsed = json.loads(shared.stdout)["services"]
    for name in ("web", "worker"):
        assert {volume["target"]: volume["source"] for volume in parsed[name]["volumes"]}["/data"] == "/mnt/tinct"
    assert parsed["worker"]["environment"]["TINCT_REDIS_URL"] == "redis://:a-password@10.0.0.1:6379"
    assert [port["host_ip"] for port in parsed["redis"]["ports"]] == ["10.0.0.1"]


@pytest.mark.exhaustive  # `tinct up` runs the same commands in the other tests.
def test_the_services_commands_run_a_job_as_plain_processes(tmp_path, bases, photos, redis_on_path):
    from redis import AuthenticationError, Redis

    from tests.service import Client, running, upload

    parsed, socket = services(), tmp_path.parent / "redis.sock"
    (tmp_path / "valkey-server").symlink_to(redis_on_path)
    # Only the addresses differ from the containers': a socket for `redis:6379`, and a free port on loopback.
    script = parsed["redis"]["command"][-1].replace("$$", "$").replace("\nEND", f"\nport 0\nunixsocket {socket}\nEND")
    local = {"TINCT_REDIS_URL": f"unix://:a-password@{socket}", "TINCT_ALLOWED_PATHS": str(bases.folder)}
    local["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert parsed["worker"]["environment"]["TINCT_REDIS_URL"] == "redis://:a-password@redis:6379"

    with ExitStack() as stack:

        def start(name, *command):
            variables = os.environ | parsed[name]["environment"] | local
            process = subprocess.Popen(command, env=variables, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.send_signal, signal.SIGTERM)
            return process

        def worker_is_healthy():
            command = [sys.executable, *parsed["worker"]["healthcheck"]["test"][2:]]
            return subprocess.run(command, env=os.environ | local, capture_output=True).returncode == 0

        start("redis", "sh", "-c", script)
        wait_for(socket.exists)
        with pytest.raises(AuthenticationError):
            Redis(unix_socket_path=str(socket)).ping()
        announcement = start(
            "web", *TINCT, *parsed["web"]["command"], "--host", "127.0.0.1", "--port", "0"
        ).stdout.readline()
        assert "a-token" not in announcement
        client = Client(announcement.split()[3].rstrip("."), "a-token")
        id = client.submit(small_job(bases("sd15"), upload(client.api, photos)))
        assert not worker_is_healthy()

        worker = start("worker", *TINCT, *parsed["worker"]["command"])
        [engine] = wait_for(lambda: running(worker, "tinct-engine"))
        assert not {"TINCT_TOKEN", "TINCT_REDIS_URL"} & set(engine.environ())
        assert engine.environ()["HF_HUB_DISABLE_TELEMETRY"] in ("1", "True")
        arguments = [word for process in running(psutil.Process(), "tinct") for word in process.cmdline()]
        assert client.wait_until_ended(id)["status"] == "succeeded"
        assert worker_is_healthy()

        secrets = [value.encode() for value in (*SECRETS.values(), *OPTIONAL_SECRETS.values())]
        stored = [path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file()]
        exposed = [" ".join(arguments).encode(), client.api.get("/metrics").content, client.api.get("/config").content]
        assert [secret for secret in secrets for text in (*stored, *exposed) if secret in text] == []
