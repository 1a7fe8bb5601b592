"""Tests `tinct check` and `tinct train` as real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from PIL import Image

from tests.hub import COMMIT, GATED, fake_hub
from tests.support import TINCT, small_job, tinct, wait_for, write_job
from tinct_core.runs.run import Report, Run
from tinct_core.system.files import sha256


def steps_done(run):
    return [row["step"] for row in run.metrics()]


@pytest.mark.parametrize(
    "code",
    [
        "from tinct_cli.main import main; sys.argv[1:] = ['--help']; main()",
        "import tinct_cli.up, tinct_cli.check, tinct_cli.submit, tinct_cli.train, tinct_worker.slot",
    ],
)
def test_the_commands_start_without_torch(code):
    guard = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    result = subprocess.run([sys.executable, "-c", f"{guard}; {code}"], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"


def test_check_describes_the_job_and_writes_previews(bases, photos, tmp_path):
    (photos / "Thumbs.db").touch()
    job = write_job(tmp_path / "job.toml", small_job(bases("sdxl"), "photos"))
    check = json.loads(tinct("check", job, "--json", "--preview", tmp_path / "seen", check=True).stdout)
    assert (check["family"], check["steps"], check["skipped"][0]["file"]) == ("sdxl", 3, "Thumbs.db")
    image = check["images"][4]
    assert Image.open(image.pop("preview")).size == (32, 128)
    assert image == {
        "file": "4.png",
        "caption": "sks toy, view 4",
        "repeats": 1,
        "width": 32,
        "height": 128,
        "masked": False,
    }
    assert "would be trained on" in tinct("check", job, "--preview", photos / "seen").stderr
    assert "5 pictures: 3 at 64x64, 2 at 32x128" in tinct("check", job, check=True).stdout


@pytest.mark.parametrize("command", [["check"], ["train", "--output", "run"], ["submit"]])
def test_a_bad_job_is_refused_with_status_2_and_no_traceback(bases, photos, tmp_path, command):
    job = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos, train={"steps": -1}))
    result = tinct(*command, job, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "train.steps: must be at least 1\n")
    assert not (tmp_path / "run").exists()


def test_an_output_that_is_unwritable_or_holds_other_files_is_refused(bases, photos, tmp_path):
    job = write_job(tmp_path / "job.toml", small_job(bases("sd15"), photos))
    before = job.read_text()
    for output, cause in ((job / "run", "cannot be written"), (tmp_path, "job.toml would be lost")):
        result = tinct("train", job, "--output", output)
        assert (result.returncode, cause in result.stderr) == (2, True)
    assert job.read_text() == before


@pytest.mark.exhaustive  # tests/worker/test_faults.py covers this through the queue.
def test_a_run_killed_mid_epoch_and_started_again_ends_bit_identical(bases, photos, tmp_path):
    fields = small_job(
        bases("sd15"),
        photos,
        data=[{"path": str(photos), "flip": True, "repeats": 5}],
        method={"text_encoder": True},
        train={"steps": 60, "checkpoint_every": 7, "schedule": "cosine"},
    )
    job = write_job(tmp_path / "job.toml", fields)
    unbroken, broken = Run(tmp_path / "unbroken"), Run(tmp_path / "broken")
    tinct("train", job, "--output", unbroken.path, check=True)

    for step, number in ((9, signal.SIGKILL), (24, signal.SIGINT)):
        with subprocess.Popen([*TINCT, "train", job, "--output", broken.path], stderr=subprocess.PIPE) as process:
            wait_for(lambda step=step: step in steps_done(broken))
            process.send_signal(signal.SIGSTOP)
            second = tinct("train", job, "--output", broken.path)
            if number == signal.SIGINT:  # Export while the run is locked, and may prune checkpoints at any moment.
                exported = tinct("export", broken.path, "--step", 21, check=True).stdout.split()
                assert exported[-1] == str(broken.exports / "step-000021" / "model.safetensors")
                assert sorted(path.name for path in broken.exports.iterdir()) == [f"step-{n:06d}" for n in (7, 14, 21)]
                assert tinct("export", broken.path, "--step", 22).returncode == 2
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            assert b"Traceback" not in process.stderr.read()
        assert (second.returncode, "another process" in second.stderr) == (2, True)
        assert (process.returncode, broken.output.exists()) == (1 if number == signal.SIGINT else -number, False)
    tinct("train", broken.job_file, "--output", broken.path, check=True)

    assert steps_done(broken) == list(range(1, 61))
    assert broken.log_file.read_text().count("Resuming after step") == 2
    for file in ("output/model.safetensors", "checkpoints/step-000060/optimizer-0000.safetensors"):
        assert sha256(broken.path / file) == sha256(unbroken.path / file)


@pytest.mark.exhaustive  # It loads torch in a new process for one sentence.
def test_a_failed_run_exits_with_status_1_and_one_sentence(bases, photos, tmp_path):
    fields = small_job(
        bases("sd15"),
        photos,
        train={"learning_rate": 100, "optimizer": "sgd", "max_grad_norm": 0, "steps": 50},
        method={"kind": "full"},
    )
    result = tinct("train", write_job(tmp_path / "job.toml", fields), "--output", tmp_path / "run")
    assert result.returncode == 1
    assert result.stderr.count("NaN or infinite at step") == 1
    assert "Traceback" not in result.stderr


ISOLATED_TINCT = """
import os, sys
sys.modules.update(dict.fromkeys(["gradio", "fastapi", "starlette", "redis", "rq"]))
sys.addaudithook(lambda event, arguments: event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1" and os._exit(9))
from tinct_cli.main import main
main()
"""
"""The command, without the service's libraries. It ends if it looks up any host but the stand-in for the Hub."""


def test_a_hub_base_and_vae_download_only_what_is_needed_and_then_work_offline(bases, photos, tmp_path):
    base = shutil.copytree(bases("sd15"), tmp_path / "repository")
    unet = base / "unet" / "diffusion_pytorch_model.safetensors"
    unet.rename(unet.with_suffix(".fp16.safetensors"))  # Some repositories hold only the fp16 variant.
    index = json.loads((base / "model_index.json").read_text())
    index |= {"safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"], "requires_safety_checker": True}
    (base / "model_index.json").write_text(json.dumps(index))
    for unneeded in ("v1-5.safetensors", "unet/diffusion_pytorch_model.bin", "safety_checker/model.safetensors"):
        (base / unneeded).parent.mkdir(exist_ok=True)
        (base / unneeded).write_bytes(unneeded.encode())
    job = write_job(tmp_path / "job.toml", small_job("owner/base", photos, model={"vae": "owner/vae"}))

    with fake_hub({"owner/base": base, "owner/vae": bases("sd2") / "vae"}, tmp_path / "hub") as (online, downloads):
        tinct("check", job, env=online, check=True)
        assert not [file for file in downloads if "safetensors" in file]
        command = [sys.executable, "-c", ISOLATED_TINCT, "train", job, "--output", tmp_path / "run"]
        subprocess.run(command, env=os.environ | online, check=True)
        for repository, cause in ((GATED, "is gated"), ("owner/typo", "check the spelling")):
            result = tinct("check", write_job(tmp_path / "bad.toml", small_job(repository, photos)), env=online)
            assert (result.returncode, cause in result.stderr) == (2, True)
    assert sorted(file for file in downloads if not file.endswith(".json")) == [
        "diffusion_pytorch_model.safetensors",
        "text_encoder/model.safetensors",
        "unet/diffusion_pytorch_model.fp16.safetensors",
    ]
    run = Run(tmp_path / "run")
    assert (run.read(Report).verified, run.manifest.base.source.revision) == (True, COMMIT)
    assert "base_model: owner/base" in (run.output / "README.md").read_text()

    offline = online | {"HF_HUB_OFFLINE": "1"}
    assert tinct("check", job, env=offline).returncode == 0
    assert "check the network" in tinct("check", tmp_path / "bad.toml", env=offline).stderr
