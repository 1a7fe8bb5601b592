"""Tests what a process that is forked from the warm engine can do, on a CPU and on a GPU."""

import ctypes.util
import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support import warm_engine
from tinct_core.system.fork_server import ForkedProcess, Request


# Marked `gpu`, False is an export's case: the warm engine has seen a GPU that its fork must not use.
@pytest.mark.parametrize("gpu", [False, *(pytest.param(gpu, marks=pytest.mark.gpu) for gpu in (True, False))])
def test_a_fork_gets_its_own_threads_and_devices_and_forks_its_ranks(tmp_path, gpu):
    # As in a worker, the warm engine sees every GPU, and the job's environment says which it may use.
    address, output = warm_engine().address, tmp_path / "output"
    environment = os.environ | {"OMP_NUM_THREADS": "3"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    request = Request("tests.engine.fork_probe", [], environment, {})
    with closing(ForkedProcess(address)) as process, output.open("wb") as file:
        assert process.is_ready(120)
        process.start(request, file.fileno())
        assert process.wait(60) == 7, output.read_text()
    *found, after_computing = json.loads(output.read_text().splitlines()[-1])
    assert found == [["diffusers"], 3, gpu, 0, "fork"]
    if gpu or not ctypes.util.find_library("cuda"):  # A driver that shows no GPU may count as initialised or not.
        assert after_computing == ("spawn" if gpu else "fork")


@pytest.mark.exhaustive  # Each imports the libraries anew.
@pytest.mark.parametrize("first", ["diffusers", "tinct_core.engine"])
def test_bitsandbytes_is_imported_without_the_package_that_fetches_code_whichever_library_comes_first(first):
    code = f"""
import {first}, tinct_core.engine, bitsandbytes.backends.cpu.ops as ops
assert not hasattr(ops, "get_kernel")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
