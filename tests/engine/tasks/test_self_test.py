"""The self-test's trials, with the real engine."""

import json
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.engine import pretend_cuda, ranks
from tests.engine.recording import TapeRecorder
from tests.support import cases, tinct
from tinct_core.doctor import self_test, trials
from tinct_core.doctor.diagnosis import diagnose
from tinct_core.engine.model import quantization
from tinct_core.engine.speed import compiling, cuda_graphs
from tinct_core.engine.tasks import train as train_task
from tinct_core.engine.tasks.demo_base import TEXT_WIDTH
from tinct_core.engine.tasks.self_test import paths, rates
from tinct_core.engine.tasks.self_test.__main__ import run_trial
from tinct_core.planner import feedback
from tinct_core.planner.calibration import Calibration
from tinct_core.planner.devices import Rates, cpu_spec
from tinct_core.planner.search import Planner

PLANTED = """
import os, runpy, signal, time
from tinct_core.engine.model import quantization
from tinct_core.engine.speed import compiling

def plant(name, unpack):
    quantization.CODECS[name] = quantization.CODECS[name]._replace(unpack=unpack)

right = quantization.CODECS["nf4"].unpack
compiling.BACKEND = "eager"
plant("nf4", lambda *args: right(*args).flip(0))
{more}
runpy.run_module("tinct_core.engine.tasks.self_test", run_name="__main__")
"""
CRASH_AND_HANG = """
plant("int8", lambda *_: os.kill(os.getpid(), signal.SIGSEGV))
plant("fp8", lambda *_: time.sleep(600))
"""


@pytest.fixture(scope="module")
def plain_folders():
    return []


@pytest.fixture
def attempt(plain_folders, tmp_path_factory, monkeypatch):
    """`attempt(trial)` runs it in this process, beside a plain run that the tests share."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    if not plain_folders:
        plain_folders.append(tmp_path_factory.mktemp("self-test"))
        assert run_trial("plain", plain_folders[0]).status == "passed"

    def attempt(trial):
        shutil.rmtree(plain_folders[0] / trial, ignore_errors=True)
        return run_trial(trial, plain_folders[0])

    return attempt


@pytest.mark.parametrize(
    ("more", "failed"),
    [("", ["nf4"]), pytest.param(CRASH_AND_HANG, ["fp8", "int8", "nf4"], marks=pytest.mark.exhaustive)],
    ids=["wrong", "crash and hang"],
)
def test_faults_in_the_real_engine_turn_their_paths_off(settings, monkeypatch, more, failed):
    monkeypatch.setattr(trials, "ENGINE", [sys.executable, "-c", PLANTED.format(more=more)])
    monkeypatch.setattr(trials, "SECONDS_A_TRIAL", 45 if more else 200)
    monkeypatch.setattr(self_test, "TRIALS", [name for name in self_test.TRIALS if name != "rates"])
    diagnosis = diagnose(settings, print)
    results = diagnosis.devices[0].trials
    assert (diagnosis.can_train, sorted(cpu_spec().failed_paths)) == (True, failed), results
    assert results["compile"].status == "passed"
    assert "from the plain one" in results["nf4"].detail


@pytest.mark.parametrize(
    ("path", "factor"),
    cases([("int8", 1.1), ("fp8", 1.2), ("nf4", 1.5), ("int8", torch.nan)], lambda path, _: path == "int8"),
)
def test_a_format_passes_and_one_with_a_wrong_scale_fails(attempt, path, factor, monkeypatch):
    assert attempt(path).status == "passed"
    codec = quantization.CODECS[path]
    monkeypatch.setitem(quantization.CODECS, path, codec._replace(unpack=lambda *args: factor * codec.unpack(*args)))
    assert attempt(path).status == "failed"


def test_w8a8_passes_and_fails_with_a_wrong_backward_product(attempt, monkeypatch):
    assert (result := attempt("w8a8")).status == "passed", result
    product = quantization.int8_product
    monkeypatch.setattr(quantization, "int8_product", lambda *args: product(*args) * (0.5 if args[-1] else 1))
    assert attempt("w8a8").status == "failed"


@pytest.mark.parametrize("path", ["compile", "w8a8", "offload_base"])
def test_a_path_that_silently_did_not_run_fails(attempt, path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(quantization, "is_block_layer", lambda name: False)
    result = attempt(path)
    assert (result.status, result.detail) == ("failed", "The run did not take this path, and gave no reason.")


def test_a_path_that_fell_back_fails_with_the_cause(attempt, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C compiler")

    monkeypatch.setattr(compiling, "BACKEND", broken)
    result = attempt("compile")
    assert result.status == "failed"
    assert "no C compiler" in result.detail


def test_graphs_are_really_replayed_and_skipped_where_no_plan_takes_them(attempt, monkeypatch):
    assert attempt("cuda_graphs").status == "skipped"
    pretend_gpu = cpu_spec().model_copy(update={"is_gpu": True, "has_bf16": True})
    monkeypatch.setattr(Planner, "precision", "fp32")  # As in the plain run.
    monkeypatch.setattr(paths, "current_device_spec", lambda devices: pretend_gpu)
    monkeypatch.setattr(cuda_graphs, "Recorder", TapeRecorder)
    assert (result := attempt("cuda_graphs")).status == "passed", result
    monkeypatch.setattr(TapeRecorder, "record", lambda self, work: lambda: None)
    assert "No CUDA graph could be made" in attempt("cuda_graphs").detail


def test_a_full_gpu_is_not_held_against_a_path(attempt, monkeypatch):
    def full(weight):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(quantization.CODECS, "int8", quantization.CODECS["int8"]._replace(pack=full))
    assert attempt("int8").status == "skipped"


def test_rates_are_work_over_time(attempt, monkeypatch):
    def two_seconds(work, device):
        work()
        return 2

    monkeypatch.setattr(rates, "_seconds", two_seconds)
    monkeypatch.setattr(rates, "CPU_SIZE", rates.SmallFlux(0, 1, 1, 64))
    monkeypatch.setitem(rates.MATRIX_SIDE, "cpu", 100)
    measured = attempt("rates").rates
    assert measured.keys() - Rates.model_fields.keys() == {"rate"}
    assert (measured["rate"], measured["gain_of_int8"]) == (100**3, 1)
    tokens, width = 16 + 512, 128
    weights_times_tokens = 12 * width**2 * tokens + TEXT_WIDTH * width * 512  # The block, and the text's embedder.
    flops = 2 * 2 * weights_times_tokens + 14 * tokens**2 * width
    assert measured["rate"] * measured["share_of_rate"] == pytest.approx(flops / 2, rel=0.01)
    assert measured["host_seconds_a_layer"] == 2 / (3 * 14 + 6 * 6 + 10)  # Ten layers lie outside the blocks.


@pytest.mark.export(False)
def test_a_finished_job_corrects_the_rates_unless_it_is_tiny_or_short(train, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(feedback, "FEWEST_STEPS", 3)
    job = {"train": {"buckets": False}}
    train(**job)
    monkeypatch.setattr(feedback, "FEWEST_WEIGHTS", 0)
    train(into="short", train={"buckets": False, "steps": 2})
    train(into="short", train={"buckets": False, "steps": 4})  # Only two steps were timed since it was resumed.
    assert cpu_spec().rates == Rates()
    train(**job)
    assert [len(values) for values in Calibration.of(cpu_spec().id).observed.values()] == [1]
    assert train_task.current_device_spec(1).rates != Rates()


def on_a_pretend_gpu(folder):
    rates.GPU_SIZE = rates.LAUNCHES_ONLY = rates.SmallFlux(1, 1, 1, 32, text_tokens=4)
    rates.MATRIX_SIDE["cuda"] = rates.COPIED_BYTES = rates.LAYER_BYTES = rates.UPDATED_WEIGHTS = 64
    rates.FEWEST_TIMINGS, rates.LEAST_SECONDS = 1, 0
    # The compiler does not run under the pretence, so this covers only how `compile_rates` sets it up.
    trials.result_file(folder, "compile").write_text('{"status": "passed"}')
    torch.compile = lambda function, **_: function
    names = ("plain", "cuda_graphs", "offload_base", "int8", "nf4", "rates", "compile_rates")
    results = {name: run_trial(name, folder) for name in names}
    assert all(result.status == "passed" for result in results.values()), results
    assert pretend_cuda.NAME in results["plain"].detail
    measured = results["rates"].rates | results["compile_rates"].rates
    assert measured.keys() ^ Rates.model_fields.keys() == {"rate", "unet_share_of_rate"}


def test_the_trials_of_a_gpu_keep_their_tensors_on_the_right_device(tmp_path):
    with ProcessPoolExecutor(1, ranks.WARM) as pool:
        assert pool.submit(pretend_cuda.call, on_a_pretend_gpu, tmp_path).result()


@pytest.mark.exhaustive
def test_several_ranks_are_compared_with_one(attempt, in_ranks, monkeypatch):
    """Over gloo, where a GPU has NCCL."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert (result := attempt("nccl")).status == "passed", result
    in_ranks(ranks.never_synchronise)
    assert "from the plain one" in (result := attempt("nccl")).detail
    assert result.status == "failed"


@pytest.mark.exhaustive
def test_the_command_passes_on_a_cpu_with_the_real_compiler():
    done = tinct("doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(done.stdout)["devices"][0]["trials"]
    assert {results[name]["status"] for name in ("plain", "compile", "w8a8", "int8", "fp8", "nf4")} == {"passed"}, (
        results
    )


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_every_trial_passes_on_a_gpu(settings, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # The checkout may not be installed.
    monkeypatch.setattr(self_test, "MOST_LOAD", 1)  # Other tests keep the device busy.
    diagnosis = diagnose(settings, print)
    assert diagnosis.can_train, diagnosis
    for device in diagnosis.devices:
        lacks = {"nccl": len(diagnosis.devices) == 1, "cuda_graphs": device.capability < (8, 0)}
        expected = {name: "skipped" if lacks.get(name) else "passed" for name in self_test.TRIALS}
        assert {name: result.status for name, result in device.trials.items()} == expected, device.trials
        assert [name for name, rate in device.rates.items() if rate.source != "measured"] == ["unet_share_of_rate"]
