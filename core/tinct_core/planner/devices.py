"""`DeviceSpec`, which describes a GPU or a CPU to the planner, this machine's own specs, and a device's precision."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import psutil
from pydantic import BaseModel

from tinct_core.config.values import Precision
from tinct_core.planner.calibration import Calibration
from tinct_core.system.gpus import core_cycles_per_second, read_gpu, visible_gpus

FLOPS_PER_CYCLE = {(7, 0): 16, (7, 5): 8, (8, 0): 32, (9, 0): 32, (10, 0): 64, (10, 3): 64}
"""The tensor cores' half-precision FLOPs for each CUDA core and cycle, by compute capability. The others do 4."""
UNKNOWN_GPU_RATE = 100e12
CORE_RATE = 90e9
"""The FLOP/s of one CPU core in fp32."""
BF16_GAIN_ON_A_CPU = 4
FEWEST_WEIGHTS_FOR_BF16 = 100_000_000
"""On a CPU, a smaller model would lose as much time in casting as it gained from bf16."""


class Rates(BaseModel, frozen=True):
    """What the time of a step depends on. The defaults are assumed; `tinct doctor` measures a machine's own."""

    share_of_rate: float | None = None
    """How much of `DeviceSpec.rate` a training step reaches. None for the assumed share of a GPU or of a CPU."""
    unet_share_of_rate: float | None = None
    """The same for a UNet, whose layers are smaller than a transformer's. Only finished jobs measure it."""
    gain_of_compiling: float = 1.3
    gain_of_int8: float = 1.2
    """How many times as fast a layer is with `w8a8`. This is an H100's; GeForce cards' int8 rates promise more."""
    seconds_to_compile: float = 45
    """The time of one compilation of a model's blocks."""
    host_seconds_a_layer: float = 0.55e-3
    """The host's time to launch one layer's forward and backward kernels."""
    device_bytes_a_second: float = 700e9
    """The bandwidth of VRAM."""
    link_bytes_a_second: float = 10e9
    """The bandwidth to the host, or to another device."""
    host_updates_a_second: float = 1e9
    """How many weights an offloaded optimizer updates in a second."""


FastPath = Literal[
    "compile",
    "cuda_graphs",
    "offload_base",
    "w8a8",
    "int8",
    "fp8",
    "nf4",
    "bf16_weights",
    "fused_backward",
    "fused_adapters",
    "nccl",
]
"""The optional ways of running that the self-test tries, and that plans avoid where they have failed."""


class DeviceSpec(BaseModel, frozen=True):
    """A device's memory, speed and abilities."""

    name: str
    is_gpu: bool
    has_bf16: bool
    memory: int
    """Its VRAM in bytes. A CPU's is its machine's RAM, which that machine's ranks share."""
    host_memory: int
    rate: float
    """Its FLOP/s in a large matrix product, in its fastest precision."""
    rates: Rates = Rates()
    failed_paths: frozenset[FastPath] = frozenset()
    """The paths that failed its self-test. A plan takes them only if the job asks for them."""
    id: str = ""
    """The id of its `Calibration`. It is empty for a described GPU, and for a spec that stands for several."""


def weakest(specs: Sequence[DeviceSpec]) -> DeviceSpec:
    """Returns a spec of what all of these devices can do, since the ranks of a job run one plan."""
    special = {
        "name": min(specs, key=lambda spec: spec.memory).name,
        "rates": min(specs, key=lambda spec: spec.rate).rates,
        "failed_paths": frozenset().union(*(spec.failed_paths for spec in specs)),
        "id": specs[0].id if len(specs) == 1 else "",
    }
    least = {field: min(getattr(spec, field) for spec in specs) for field in DeviceSpec.model_fields.keys() - special}
    return DeviceSpec.model_validate(least | special)


def choose_precision(
    asked: Precision | Literal["auto"], *, is_gpu: bool, has_bf16: bool, weights: int = 0
) -> Precision:
    """Returns the precision asked for, or else the fastest one on such a device for a model of so many weights."""
    if asked != "auto":
        return asked
    if is_gpu:
        return "bf16" if has_bf16 else "fp16"
    return "bf16" if has_bf16 and weights >= FEWEST_WEIGHTS_FOR_BF16 else "fp32"


def peak_flops(core_cycles_per_second: float, capability: tuple[int, int]) -> float:
    """Estimates a GPU's half-precision FLOP/s from its CUDA cores times their clock rate."""
    return core_cycles_per_second * FLOPS_PER_CYCLE.get(capability, 4)


def local_device_spec(devices: int) -> DeviceSpec:
    """Returns the spec of this machine's first so many GPUs, or of its CPU if it has none."""
    gpus = visible_gpus()[:devices]
    return weakest([gpu_spec(gpu.uuid, gpu.name, gpu.capability) for gpu in gpus]) if gpus else cpu_spec()


def gpu_spec(
    uuid: str, name: str, capability: tuple[int, int], memory: int | None = None, *, as_free_now: bool = False
) -> DeviceSpec:
    """Describes one of this machine's GPUs. With `as_free_now`, the VRAM that is in use does not count."""
    reading, host = read_gpu(uuid), host_memory()
    memory = memory or reading.memory or host  # The driver gives none for a GPU that shares the host's.
    spec = DeviceSpec(
        id=uuid,
        name=name,
        is_gpu=True,
        has_bf16=capability >= (8, 0),
        memory=memory - (reading.memory_used or 0) * as_free_now,
        host_memory=host,
        rate=peak_flops(core_cycles_per_second(uuid) or 0, capability) or UNKNOWN_GPU_RATE,
    )
    return _calibrated(spec)


def cpu_spec(*, as_free_now: bool = False) -> DeviceSpec:
    """Describes this machine's CPU. With `as_free_now`, the RAM that other programs use does not count."""
    has_bf16, memory = bool(cpu_flags() & {"avx512_bf16", "amx_bf16"}), host_memory()
    if as_free_now:
        memory = min(memory, psutil.virtual_memory().available + psutil.Process().memory_info().rss)
    cores = len(os.sched_getaffinity(0))
    rate = cores * CORE_RATE * (BF16_GAIN_ON_A_CPU if has_bf16 else 1)
    id = f"cpu-{host_name()}-{cores}-cores"
    spec = DeviceSpec(id=id, name="CPU", is_gpu=False, has_bf16=has_bf16, memory=memory, host_memory=memory, rate=rate)
    return _calibrated(spec)


def _calibrated(spec: DeviceSpec) -> DeviceSpec:
    """Returns the spec with what its self-test and its finished jobs have shown."""
    calibration = Calibration.of(spec.id)
    rates = calibration.measured | calibration.learned
    failed = {name for name, result in calibration.trials.items() if result.status == "failed"}
    update = {"rate": rates.get("rate", spec.rate), "rates": Rates.model_validate(rates)}
    return spec.model_copy(update=update | {"failed_paths": frozenset(get_args(FastPath)) & failed})


def host_name() -> str:
    """Returns the machine's name in a form that is safe in a file's name."""
    return re.sub(r"[^\w.-]", "-", socket.gethostname())


@cache
def cpu_flags() -> set[str]:
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(flags[1].split()) if flags else set()


def host_memory() -> int:
    """Returns the host RAM in bytes, which in a container is no more than its limit."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):  # Without a limit, the file says "max".
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
