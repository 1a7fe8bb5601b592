"""What a CUDA graph does, on a CPU: it runs the same kernels on the same memory, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, given=(), named=None):
        if kernel in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default):
            raise RuntimeError("called a synchronizing CUDA operation")  # A value is read, or comes from the host.
        made = kernel(*given, **named or {})
        if not kernel.is_view:
            self.calls.append((kernel, given, named or {}, made))
        return made

    @torch.no_grad()
    def replay(self):
        for kernel, given, named, made in self.calls:
            for old, new in zip(tree_leaves(made), tree_leaves(kernel(*given, **named)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapeRecorder:
    def rehearse(self, work):
        self.record(work)

    def record(self, work):
        with _Tape() as tape:
            work()
        return tape.replay
