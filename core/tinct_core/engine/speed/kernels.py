"""Turns on the faster kernels and allocator settings that apply to the whole process while it trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from tinct_core.engine.runtime.device import ComputeDevice
from tinct_core.engine.runtime.heap import keeping_freed_memory
from tinct_core.engine.speed import attention, cudnn_attention
from tinct_core.planner.devices import cpu_flags


@contextmanager
def fast_kernels(device: ComputeDevice) -> Iterator[None]:
    """Applies the device's settings within the block.

    Nothing is autotuned, since a resumed run could then pick other kernels and round differently.
    """
    with ExitStack() as stack:
        if device.torch_device.type == "cpu":
            stack.enter_context(keeping_freed_memory())  # malloc reuses it, so each step need not fault it in anew.
            if device.precision == "bf16" and "avx512_bf16" in cpu_flags() and "amx_bf16" not in cpu_flags():
                stack.enter_context(attention.attention_by(attention.attend))  # torch's kernel is slow on such CPUs.
        elif device.precision != "fp32":  # TF32 is for the few fp32 products of a mixed-precision job.
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)  # Restores it on exit.
            matmul.allow_tf32 = True
            if cudnn_attention.gains_from_cudnn(device.torch_device):
                stack.enter_context(attention.attention_by(cudnn_attention.attend))
        yield
