"""Simulates a GPU: tensors stay on the CPU, but carry a label that says where CUDA would have them.

It raises where CUDA would: on mixing devices, on NumPy views of VRAM, on a CPU generator for a CUDA tensor, and on a
synchronization while a graph is rehearsed. The kernels, streams and autocast rules are still the CPU's.
Its patches to torch are never undone, so it needs a process of its own.
"""

import contextlib
import functools
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from tinct_core.engine.speed.cuda_graphs import Recorder
from tinct_core.system.settings import GIB

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
NAME = "Pretend GPU"
MEMORY = 24 * GIB

HOST, DEVICE = "host", "device"
EITHER = "either"
"""The label of a tensor that torch made internally from no other tensor. Its device is unknown, so it fits both."""
LABELS = weakref.WeakKeyDictionary()
"""Each storage's label, so that views share it."""

FACTORIES = ["tensor", "as_tensor", "arange", "linspace", "eye", "randint"]
FACTORIES += [name + like for name in ("zeros", "ones", "empty", "full", "rand", "randn") for like in ("", "_like")]
CROSSING = {aten.copy_, aten.set_, aten._has_compatible_shallow_copy_type}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}

state = SimpleNamespace(factories_running=0, may_synchronize=True, matmuls_on_device=0)


def label(tensor):
    return LABELS.get(tensor.untyped_storage(), HOST)


def labelled(tensor, where):
    LABELS[tensor.untyped_storage()] = where
    return tensor


def where(device):
    return DEVICE if isinstance(device, int) or torch.device(device).type == "cuda" else HOST


def synchronize():
    if not state.may_synchronize:
        raise RuntimeError("called a synchronizing CUDA operation")


def tensors_in(values):
    """Returns the tensors among an operation's arguments or results. pytree would take longer than the operation."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class SameDevice(TorchDispatchMode):
    """Checks the labels of each operation's inputs, forward and backward, and labels its results."""

    def __torch_dispatch__(self, kernel, types, arguments=(), kwargs=None):
        inputs = tensors_in([*arguments, *kwargs.values()] if kwargs else arguments)
        labels = set(map(label, inputs))
        if DEVICE in labels:
            self._check(kernel, arguments, inputs, has_host=HOST in labels)
        results = kernel(*arguments, **kwargs or {})
        if DEVICE in labels or (labels <= {EITHER} and not state.factories_running):
            self._label(results, inputs, DEVICE if DEVICE in labels else EITHER)
        return results

    def _check(self, kernel, arguments, inputs, has_host):
        operation = kernel.overloadpacket
        if operation in INDEXING:
            inputs = [arguments[0], *arguments[2:3]]  # CUDA accepts indices that are on the CPU.
            if any(index is not None and index.dtype == torch.bool for index in arguments[1]):
                synchronize()
        if operation in READING:
            synchronize()
        # CUDA accepts a CPU tensor with no axes as a scalar.
        if has_host and operation not in CROSSING and any(label(tensor) == HOST and tensor.ndim for tensor in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {kernel}")
        state.matmuls_on_device += operation in (aten.mm, aten.addmm)

    def _label(self, results, inputs, where):
        input_storages = {tensor.untyped_storage()._cdata for tensor in inputs}
        for result in tensors_in([results]):
            if result.untyped_storage()._cdata not in input_storages or label(result) == EITHER:
                labelled(result, where)


def to(tensor, *arguments, copy=False, **kwargs):
    """Stands in for `Tensor.to`: a move between devices is a copy with the other label."""
    if arguments and isinstance(arguments[0], Tensor):
        arguments = (arguments[0].device, arguments[0].dtype)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **kwargs)
    if device is None or "meta" in (device.type, tensor.device.type):
        return TensorBase.to(tensor, *arguments, copy=copy, **kwargs)
    moves = where(device) != where(tensor.device)
    if moves and not non_blocking:
        synchronize()
    result = TensorBase.to(
        tensor, dtype or tensor.dtype, copy=copy or moves, memory_format=layout or torch.preserve_format
    )
    return labelled(result, where(device)) if moves else result


def numpy(tensor, *, force=False):
    if label(tensor) == DEVICE and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return TensorBase.numpy(tensor, force=force)


def pin_memory(tensor):
    if label(tensor) == DEVICE:
        raise RuntimeError("cannot pin a CUDA tensor, only dense CPU tensors can be pinned")
    return tensor.clone()


def taking_cuda(factory):
    """Wraps a function that makes a tensor, so that it takes `device="cuda"`."""

    @functools.wraps(factory)
    def make(*arguments, device=None, pin_memory=False, **kwargs):
        on_device = device is not None and where(device) == DEVICE
        if on_device and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if on_device and factory.__name__.endswith("tensor"):
            synchronize()
        if device is not None:
            kwargs["device"] = "cpu" if on_device else device
        state.factories_running += 1
        try:
            result = factory(*arguments, **kwargs)
        finally:
            state.factories_running -= 1
        if device is None:
            return result
        return to(result, device) if arguments and result is arguments[0] else labelled(result, where(device))

    return make


def _label_tensors():
    Tensor.device = property(lambda self: CUDA if label(self) == DEVICE else TensorBase.device.__get__(self))
    Tensor.to, Tensor.type_as, Tensor.numpy, Tensor.pin_memory = to, to, numpy, pin_memory
    Tensor.cpu = lambda self: to(self, "cpu")
    _device._device_constructors()  # It remembers the stock factories, for `with torch.device("meta")`.
    for name in FACTORIES:
        setattr(torch, name, taking_cuda(getattr(torch, name)))
    for name in ("new_zeros", "new_ones", "new_empty", "new_full"):
        setattr(Tensor, name, taking_cuda(getattr(TensorBase, name)))
    Tensor.new_tensor = lambda self, values, dtype=None, device=None: torch.tensor(
        values, dtype=dtype or self.dtype, device=device or self.device
    )


def _autocast_as_on_the_cpu():
    def cpu(kind):
        return "cpu" if kind == "cuda" else kind

    start, is_enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.autocast.__init__ = lambda self, device_type, *more, **kwargs: start(self, cpu(device_type), *more, **kwargs)
    torch.is_autocast_enabled = lambda kind="cuda": is_enabled(cpu(kind))
    torch.get_autocast_dtype = lambda kind: dtype(cpu(kind))


def _stub_torch_cuda():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": NAME,
        "get_device_properties": SimpleNamespace(uuid="pretend", name=NAME, major=8, minor=9, total_memory=MEMORY),
        "is_bf16_supported": True,
        "mem_get_info": (MEMORY - GIB, MEMORY),
        "get_per_process_memory_fraction": 1.0,
        "stream": contextlib.nullcontext(),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved", "memory_reserved"], 0),
        **dict.fromkeys(["Event", "Stream", "current_stream"], Mock()),
        **dict.fromkeys(["set_device", "synchronize", "graph_pool_handle", "reset_peak_memory_stats"]),
        "set_per_process_memory_fraction": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(state, "may_synchronize", mode != "error")
    torch.accelerator.current_stream = lambda *_: SimpleNamespace(is_capturing=lambda: False)
    Recorder.record = lambda self, work: work  # recording.py has a stand-in that replays.


def pretend_cuda():
    """Patches torch to see one GPU. Returns the context manager within which devices are checked."""
    _label_tensors()
    _autocast_as_on_the_cpu()
    _stub_torch_cuda()
    return SameDevice()


def call(function, *arguments):
    """Calls the function with the GPU simulated, and returns how many matrix products ran on it."""
    with pretend_cuda():
        function(*arguments)
    return state.matmuls_on_device
