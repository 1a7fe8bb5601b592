"""The engine trains, exports and samples from one run folder. It is a process of its own, with no Redis or HTTP.

Importing this package imports the large libraries first, quietly, and so that the process can still be forked.
"""

import importlib
import logging
import os
import sys
from contextlib import nullcontext

from tinct_core.engine.runtime.imports import hidden, hide_from, importing_libraries

# These come first, since the libraries warn about features that Tinct does not use while they are imported.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
hide_from("bitsandbytes", "kernels")  # On some CPUs it would download and run code from the Hub through `kernels`.

# Importing bitsandbytes takes seconds and initialises CUDA. Only Tinct's own code needs it, and only for some jobs.
# A library that was imported earlier may have seen that it is installed, and would then fail without it.
_is_first = not {"diffusers", "transformers", "peft"} & sys.modules.keys()
with importing_libraries(), hidden("bitsandbytes") if _is_first else nullcontext():
    for library in ("diffusers.loaders.lora_pipeline", "diffusers.pipelines.pipeline_utils"):
        importlib.import_module(library)
    importlib.import_module("peft.import_utils").is_bnb_available()  # peft remembers the answer.

for library in ("diffusers", "transformers"):
    importlib.import_module(f"{library}.utils.logging").disable_progress_bar()
