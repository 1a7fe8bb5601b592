"""Configures torch's CUDA and pinned-memory allocators, which must happen before the first tensor is on the GPU."""

import os
import platform
from pathlib import Path

import torch

from tinct_core.system.gpus import read_gpu
from tinct_core.system.settings import GIB

EXACT_PINNED_SIZES = "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:256"
"""Without these settings, torch rounds each pinned buffer up to a power of two and keeps it when it is freed."""
LIBRARY_RESERVE = GIB // 2
"""The bytes left for cuBLAS, cuDNN and compiled kernels, which take VRAM that torch does not count."""
WSL_GPU = Path("/dev/dxg")


def configure_allocators(device: torch.device) -> None:
    """Applies Tinct's allocator settings, apart from those that the user has set in the environment."""
    under_wsl = "microsoft" in platform.release().lower() or WSL_GPU.exists()
    user_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
    if user_settings or under_wsl:  # With some of WSL's drivers, expandable segments fail to grow.
        _set(user_settings)
    else:
        _use_expandable_segments(device)
    if under_wsl and "per_process_memory_fraction" not in (user_settings or ""):
        _cap_at_free_memory(device)


def free_memory(device: torch.device) -> int:
    """Returns the bytes that torch may still reserve. The driver's own figure knows nothing of the process's cap."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, allowed - torch.cuda.memory_reserved(device))


def _set(settings: str | None) -> None:
    # The pinned sizes come first, so that the user's own settings override them.
    pinned = EXACT_PINNED_SIZES if torch.__version__ >= "2.14" else None  # A GPU image's own torch may lack the keys.
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, (pinned, settings))))


def _use_expandable_segments(device: torch.device) -> None:
    """Turns expandable segments on where they work. Without them, buckets of many shapes fragment the VRAM.

    They do not work with tensors shared between processes, or with collectives in a CUDA graph. Tinct has neither.
    """
    _set("expandable_segments:True")
    try:
        torch.empty(1, device=device)
    except RuntimeError:  # A virtual GPU may be unable to map memory.
        _set("expandable_segments:False")


def _cap_at_free_memory(device: torch.device) -> None:
    """Caps the process at the VRAM that is free now.

    Windows spills what does not fit into host RAM. A plan that is too large would crawl, with no OOM to fall back on.
    """
    free, total = torch.cuda.mem_get_info(device)
    used = read_gpu(f"GPU-{torch.cuda.get_device_properties(device).uuid}").memory_used or 0
    room = min(free, total - used) + torch.cuda.memory_reserved(device) - LIBRARY_RESERVE
    torch.cuda.set_per_process_memory_fraction(max(room, 0) / total, device)
