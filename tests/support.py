"""Helpers that need neither torch nor a server."""

import functools
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from PIL import Image

TINCT = [sys.executable, "-m", "tinct_cli"]


def picture(width=64, height=64, seed=0):
    """Returns a picture of smooth random colours, different in every corner."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_photos(folder, sizes=((64, 64),) * 3 + ((64, 160),) * 2, captions=True, seed=0):
    folder.mkdir(parents=True)
    for index, size in enumerate(sizes):
        picture(*size, seed=seed + index).save(folder / f"{index}.png")
        if captions:
            (folder / f"{index}.txt").write_text(f"sks toy, view {index}")
    return folder


def write_parquet(path, captions, image_column="image", caption_column="text", seed=0):
    """Writes a parquet file, as `datasets` writes an image data set for the Hub."""
    import datasets

    path.parent.mkdir(parents=True, exist_ok=True)
    images = [picture(80, 64, seed + index) for index in range(len(captions))]
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({image_column: images, caption_column: captions}).to_parquet(str(path))
    return path


def cases(every, usual):
    """Returns the parameters for a test, of which those that are not `usual` run only with --exhaustive."""
    return [pytest.param(*case, marks=[] if usual(*case) else [pytest.mark.exhaustive]) for case in every]


def usually(every, *usual):
    """Returns the values of one test parameter, of which those not in `usual` run only with --exhaustive."""
    return cases([(value,) for value in every], lambda value: value in usual)


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def small_job(base, data, /, **changes):
    """Returns the fields of a job of a few quick steps. In `changes`, None removes a key."""
    job = {
        "model": {"base": str(base)},
        "data": [{"path": str(data)}],
        "train": {"steps": 3, "batch_size": 2, "resolution": 64, "learning_rate": 1e-3},
        "samples": {"prompts": []},
    }
    return merged(job, changes)


def write_job(path, fields):
    path.write_text(tomli_w.dumps(fields))
    return path


def tinct(*arguments, env=None, **options):
    command = [*TINCT, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, **options)


@functools.cache
def warm_engine():
    """Returns the one warm engine that tests share, so that their workers need not each import the libraries."""
    from tinct_worker.warm_engine import WarmEngine

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        root = Path(__file__).parents[1]  # Its forks may run a module of the tests, also where Tinct is not installed.
        paths = str(root), str(root / "core"), os.environ.get("PYTHONPATH")
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
        return WarmEngine()


def require_mounts():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition}"
        time.sleep(0.05)
    return result
