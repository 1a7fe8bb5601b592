"""Trains one run folder. Runs as its own process, and knows nothing of Redis or HTTP."""

import importlib
import logging
import os
import sys
from contextlib import suppress

# Set before the libraries load, since they start warning of parts that Tinct does not use while they do.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")


def _import_bitsandbytes_without_remote_code() -> None:
    """diffusers imports it, and on some CPUs it then fetches a kernel from the Hub through `kernels` and runs it."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if "kernels" not in sys.modules:
        sys.modules["kernels"] = None  # type: ignore[assignment]
        with suppress(ModuleNotFoundError):
            importlib.import_module("bitsandbytes")
        del sys.modules["kernels"]


_import_bitsandbytes_without_remote_code()
