"""Trains one run folder. Runs as its own process, and knows nothing of Redis or HTTP."""

import importlib
import logging
import os
from contextlib import suppress

from tinct_core.engine.imports import hidden

# Set before the libraries load, since they start warning of parts that Tinct does not use while they do.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)

# diffusers imports bitsandbytes, which on some CPUs then asks the Hub for code to run, through `kernels`.
with hidden("kernels"), suppress(ModuleNotFoundError):
    importlib.import_module("bitsandbytes")
