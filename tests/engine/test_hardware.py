"""The choice of device, with the absent GPU and its driver mocked."""

import pytest
import torch

from tinct_core import gpus
from tinct_core.engine.hardware import choose_device
from tinct_core.errors import Refusal
from tinct_core.job import Hardware


@pytest.fixture
def plug_in(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return lambda *gpu: monkeypatch.setattr(gpus, "_installed", lambda: [gpus.Gpu("GPU-1", *gpu)])


@pytest.mark.parametrize(
    ("gpu", "advice"),
    [
        (("Tesla V100", (7, 0), 13000), "--torch-backend cu126"),
        (("RTX 3090", (8, 6), 12040), "--torch-backend cu126"),
        (("RTX 4090", (8, 9), 13000), "--torch-backend cu130"),
        (("RTX 5090", (12, 0), 12080), "Update the NVIDIA driver"),
    ],
)
def test_a_gpu_that_torch_cannot_drive_is_never_a_silent_run_on_the_cpu(plug_in, gpu, advice):
    plug_in(*gpu)
    with pytest.raises(Refusal, match=f"cannot drive the {gpu[0]}.*{advice}"):
        choose_device(Hardware())


def test_a_build_that_finds_the_gpu_but_has_no_kernels_for_it_is_refused(plug_in, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    plug_in("Tesla V100", (7, 0), 13000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(Refusal, match="cu126"):
        choose_device(Hardware())


def test_hiding_the_gpu_asks_for_the_cpu(plug_in, monkeypatch):
    plug_in("Tesla V100", (7, 0), 13000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (choose_device(Hardware()).name, choose_device(Hardware()).precision) == ("CPU", "fp32")


@pytest.mark.gpu
def test_cuda_is_used_when_it_is_there():
    device = choose_device(Hardware())
    assert (device.place.type, device.precision != "fp32") == ("cuda", True)
    assert gpus.visible_gpus()[0].name == device.name
