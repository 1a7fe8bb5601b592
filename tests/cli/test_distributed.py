"""Tests `tinct train` on several machines and under torchrun, as real commands."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack

import psutil
import pytest
from diffusers import DiffusionPipeline

from tests.founding import COMMANDS
from tests.service import alive
from tests.support import TINCT, free_port, small_job, tinct, wait_for, write_job
from tinct_core.runs.run import Report, Run


@pytest.fixture
def start_machine(tmp_path, bases, photos):
    """Starts one machine's launcher, with its own home, copy of the data and run folder."""
    with ExitStack() as stack:

        def start(number, rendezvous, prefix=(), **changes):
            folder = tmp_path / f"machine-{number}"
            shutil.copytree(photos, folder / "photos", dirs_exist_ok=True)
            write_job(folder / "job.toml", small_job(bases("sd15"), "photos", **changes))
            flags = ["--output", "run", "--machine-rank", str(number), "--rendezvous", rendezvous]
            variables = os.environ | {"TINCT_HOME": str(folder / "home"), "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen([*prefix, *TINCT, "train", "job.toml", *flags], cwd=folder, env=variables)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def two_hosts():
    """Creates two network namespaces joined by a veth pair, and yields the command prefix that enters each."""
    names = [f"tinct-{os.getpid()}-{number}" for number in (0, 1)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names):
            for command in (f"address add 192.0.2.{number + 1}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.mark.exhaustive  # The torchrun case below trains on two machines too.
def test_saving_under_ddp_on_two_machines_and_the_saved_keys_load(start_machine, bases, tmp_path):
    """Imports and trains a DreamBooth LoRA with one device on each machine, with checkpoints and previews."""
    command = COMMANDS["two_machines"].format(base=bases("sd15"), data="photos", steps=4, resolution=64)
    job = tomllib.loads(tinct("import", "--", *shlex.split(command.replace("\\\n", "")), check=True).stdout)
    job["samples"] |= {"steps": 2, "every": 2}
    rendezvous = f"127.0.0.1:{free_port()}"
    launchers = [start_machine(number, rendezvous, **job) for number in (1, 0)]
    assert [launcher.wait(200) for launcher in launchers] == [0, 0]

    run = Run(tmp_path / "machine-0" / "run")
    report = run.read(Report)
    assert (report.verified, report.strategy, report.world_size) == (True, "ddp", 2)
    assert (len(list(run.checkpoints.iterdir())), len(list(run.samples.iterdir()))) == (2, 3)
    assert not list((tmp_path / "machine-1" / "run").rglob("*.safetensors"))
    pipeline = DiffusionPipeline.from_pretrained(bases("sd15"))
    pipeline.load_lora_weights(run.output, weight_name="model.safetensors")
    assert any(weight.any() for name, weight in pipeline.unet.named_parameters() if "lora_B" in name)


@pytest.mark.exhaustive  # tests/engine/parallel/test_machines.py has two machines on loopback.
def test_two_network_namespaces_train_and_resume_one_model(start_machine, two_hosts, bases, photos, tmp_path, settings):
    from tests.engine.weights import column, relative_error

    recipe = {"train": {"steps": 30, "batch_size": 3, "optimizer": "sgd", "learning_rate": 0.02}}
    run = Run(tmp_path / "machine-0" / "run")

    def start(strategy):
        job = {**recipe, "hardware": {"machines": 2, "strategy": strategy}}
        return [start_machine(number, "192.0.2.1:29500", prefix, **job) for number, prefix in enumerate(two_hosts)]

    launchers = start("fsdp")
    wait_for(lambda: len(column(run, "step")) >= 3, 200)
    launchers[1].send_signal(signal.SIGINT)
    assert [launcher.wait(30) for launcher in launchers] == [1, 1]
    assert [launcher.wait(200) for launcher in start("zero2")] == [0, 0]

    assert "Resuming after step" in run.log_file.read_text()
    assert (column(run, "step"), run.read(Report).verified) == (list(range(1, 31)), True)
    alone = write_job(tmp_path / "alone.toml", small_job(bases("sd15"), photos, **recipe))
    tinct("train", alone, "--output", tmp_path / "alone", check=True)
    assert relative_error(run, Run(tmp_path / "alone")) < 1e-4


def torchrun(stack, job, output, *flags, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", *map(str, flags)]
    command += [*TINCT[1:], "train", job, "--output", output]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options))
    stack.callback(process.terminate)
    return process


@pytest.mark.parametrize(("machines", "devices"), [pytest.param(1, 2, marks=pytest.mark.exhaustive), (2, 1)])
def test_it_runs_under_torchrun_and_ignores_an_accelerate_config(bases, photos, tmp_path, machines, devices):
    config = tmp_path / "hub" / "accelerate" / "default_config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text("distributed_type: DEEPSPEED\nmixed_precision: fp16\ndeepspeed_config: {zero_stage: 3}\n")
    stray = {"HF_HOME": str(tmp_path / "hub"), "ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_MIXED_PRECISION": "fp16"}
    job = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos))
    flags = ["--nnodes", machines, "--nproc-per-node", devices, "--master-port", free_port(), "--node-rank"]
    with ExitStack() as stack:
        agents = [torchrun(stack, job, tmp_path / "run", *flags, n, env=os.environ | stray) for n in range(machines)]
        for agent in agents:
            errors = agent.communicate()[1]
            assert agent.returncode == 0, errors
    report = Run(tmp_path / "run").read(Report)
    assert (report.verified, report.strategy, report.world_size, report.precision) == (True, "ddp", 2, "fp32")


def test_torchrun_shows_a_refusal_as_the_root_cause(bases, photos, tmp_path):
    job = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos, hardware={"devices": 4}))
    with ExitStack() as stack:
        agent = torchrun(stack, job, tmp_path / "run", "--nproc-per-node", 2, "--master-port", free_port())
        assert "hardware.devices: is 4, but torchrun started 2" in agent.communicate()[1].partition("Root Cause")[2]


@pytest.mark.exhaustive  # It starts an engine from cold.
def test_ranks_that_are_still_starting_do_not_outlive_a_killed_launcher(bases, photos, tmp_path):
    job = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos, hardware={"strategy": "ddp"}))
    with psutil.Popen([*TINCT, "train", job, "--output", tmp_path / "run"]) as launcher:
        [rank] = wait_for(lambda: [child for child in launcher.children() if child.name() == "tinct-rank"])
        launcher.kill()
    wait_for(lambda: not alive([rank]))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
