"""Keeps this process fit to be forked, which saves a new process the seconds of its imports."""

import ctypes
import os
import threading
from contextlib import suppress

import psutil
import torch

from tinct_core.engine.runtime.device import current_device_spec
from tinct_core.planner.devices import DeviceSpec

CUDA_ERROR_NOT_INITIALIZED = 3
OMP_PAUSE_SOFT = 1


def why_not_fork() -> str | None:
    """Readies this process for a fork, and returns why the fork could still not train, if so."""
    if _driver_is_initialized():
        return "CUDA has been initialised"
    if threading.active_count() > 1:
        return "a thread is running"
    if not _end_openmp_threads():
        return "OpenMP's threads cannot be ended"
    return None


def device_spec_from_a_fork(devices: int) -> DeviceSpec:
    """Returns `current_device_spec`, which initialises CUDA, and leaves this process as fit to be forked as it was."""
    if why_not_fork():
        return current_device_spec(devices)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, current_device_spec(devices).model_dump_json().encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return DeviceSpec.model_validate_json(answer) if answer else current_device_spec(devices)  # That raises its error.


def _end_openmp_threads() -> bool:
    """Ends the pool for whose threads a fork would wait for ever. OpenMP starts another when it needs one."""
    try:
        return bool(ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT) == 0)
    except AttributeError:  # That function came with OpenMP 5.
        return bool(psutil.Process().num_threads() == 1)


def _driver_is_initialized() -> bool:
    """Asks the driver, since torch does not count a mere `is_available` as initialising, though it spoils a fork."""
    with suppress(OSError):
        status = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        return bool(status != CUDA_ERROR_NOT_INITIALIZED)
    return False
