"""Chooses the device and the precision that this process computes with, and explains a GPU that cannot be used."""

import gc
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch

from tinct_core.config.job import Hardware
from tinct_core.config.values import Precision
from tinct_core.engine.runtime.allocator import configure_allocators
from tinct_core.engine.runtime.heap import trim_heap
from tinct_core.engine.runtime.out_of_memory import is_out_of_memory
from tinct_core.planner.devices import DeviceSpec, choose_precision, cpu_spec, gpu_spec, weakest
from tinct_core.system.errors import Refusal
from tinct_core.system.gpus import Gpu, visible_gpus

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ComputeDevice:
    """A torch device, with its name for users and the precision that autocast uses on it."""

    torch_device: torch.device
    name: str
    precision: Precision

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        # In training, autocast's cache would keep a cast copy of every trained weight, even in checkpointed blocks.
        cache = not torch.is_grad_enabled()
        return torch.autocast(self.torch_device.type, self.dtype, enabled=self.precision != "fp32", cache_enabled=cache)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor in pinned memory if the device is a GPU, which can then copy it asynchronously."""
        return tensor.pin_memory() if self.torch_device.type == "cuda" else tensor

    def memory_in_use(self, *, with_graphs: bool = False) -> int:
        """Returns the peak bytes of VRAM since the last call. On a CPU, it returns the process's resident memory."""
        if self.torch_device.type != "cuda":
            return int(psutil.Process().memory_info().rss)
        # torch counts the tensors within a CUDA graph as reserved, and not as allocated.
        peak = (torch.cuda.max_memory_reserved if with_graphs else torch.cuda.max_memory_allocated)(self.torch_device)
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        return peak


HOST = ComputeDevice(torch.device("cpu"), "CPU", "fp32")


def current_device_spec(devices: int) -> DeviceSpec:
    """Describes the weakest of this machine's first `devices` GPUs, or its CPU, with the memory that is free now.

    Call it before this process has a CUDA context, whose memory would be counted as another program's.
    """
    if not torch.cuda.is_available():
        return cpu_spec(as_free_now=True)
    gpus = map(torch.cuda.get_device_properties, range(min(devices, torch.cuda.device_count())))
    describe = partial(gpu_spec, as_free_now=True)
    return weakest([describe(f"GPU-{gpu.uuid}", gpu.name, (gpu.major, gpu.minor), gpu.total_memory) for gpu in gpus])


def choose_device(hardware: Hardware, index: int = 0) -> ComputeDevice:
    """Selects GPU `index`, or the CPU if the machine has no GPU. Refuses if there is one that torch cannot use."""
    if torch.cuda.is_available() and torch.cuda.device_count() < hardware.devices:
        cause = f"is {hardware.devices}, but this machine shows {torch.cuda.device_count()} GPU(s)"
        raise Refusal.of("hardware.devices", cause)
    if not _cuda_works(index):
        if gpus := visible_gpus():
            raise Refusal.of("GPU", _advice(gpus[0]))
        return replace(HOST, precision=choose_precision(hardware.precision, is_gpu=False, has_bf16=False))

    name, has_bf16 = torch.cuda.get_device_name(), torch.cuda.is_bf16_supported(including_emulation=False)
    if hardware.precision == "bf16" and not has_bf16:
        raise Refusal.of("hardware.precision", f"the {name} has no bf16; use fp16 or auto")
    precision = choose_precision(hardware.precision, is_gpu=True, has_bf16=has_bf16)
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its gradients can be wrong; see speed/cudnn_attention.py.
    return ComputeDevice(torch.device("cuda", index), name, precision)


def _cuda_works(index: int) -> bool:
    if not torch.cuda.is_available():
        return False
    try:
        torch.cuda.set_device(index)
        configure_allocators(torch.device("cuda", index))
        # A torch build with no kernels for this GPU says that CUDA is available, and fails at the first kernel.
        return bool(torch.ones(1, device="cuda").add(1).item())
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise Refusal.of("GPU", "its memory is full; stop the other programs that use it") from None
        return False


def _advice(gpu: Gpu) -> str:
    """Tells the user which torch build or NVIDIA driver this GPU needs."""
    major, minor = gpu.capability
    version = torch.__version__.partition("+")[0]
    # torch's CUDA 13 build serves Turing and later; its CUDA 12.6 build, Maxwell to Hopper.
    if gpu.capability >= (7, 5) and gpu.driver_cuda >= 13000:
        remedy = f"Install its CUDA 13 build: uv pip install --reinstall --torch-backend cu130 torch=={version}"
    elif gpu.capability < (10, 0) and gpu.driver_cuda >= 12000:
        remedy = f"Install its CUDA 12.6 build: uv pip install --reinstall --torch-backend cu126 torch=={version}"
    else:
        remedy = "Update the NVIDIA driver to release 580 or later"
    return (
        f"torch {torch.__version__} cannot drive the {gpu.name} (compute capability {major}.{minor}, driver for "
        f"CUDA {gpu.driver_cuda // 1000}.{gpu.driver_cuda % 1000 // 10}). {remedy}, then start Tinct with "
        '`uv run --no-sync`. To train on the CPU, set CUDA_VISIBLE_DEVICES="".'
    )


def release_memory() -> None:
    """Returns unused VRAM and host RAM to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()
