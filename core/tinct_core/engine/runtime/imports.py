"""Imports libraries quickly, without initialising CUDA, and without optional packages that would do harm."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""diffusers looks for a GPU as it is imported. With this variable, torch finds out without initialising CUDA."""


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keeps the imports within the block from spoiling a later fork, and the garbage collector from scanning them.

    What imports create lives on anyway. Scanning it takes a quarter of the import time, and slows later collections.
    """
    was_set = ASK_NVML in os.environ
    os.environ.setdefault(ASK_NVML, "1")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if not was_set:
            del os.environ[ASK_NVML]


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """Makes importing `package` fail within the block, as if it were not installed, unless it is already imported."""
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]


def hide_from(importer: str, package: str) -> None:
    """Makes importing `package` fail while `importer` is being imported, whenever and by whomever that is."""

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            imported = sys.modules.pop(package, None)
            try:
                with hidden(package):
                    super().exec_module(module)
            finally:
                if imported:
                    sys.modules[package] = imported

    class Finder(MetaPathFinder):
        def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
            if name == importer and (spec := PathFinder.find_spec(name)) and spec.origin:
                spec.loader = Loader(name, spec.origin)
                return spec
            return None

    sys.meta_path.insert(0, Finder())
