"""Imports the engine and forks it for each job: `python -m tinct_core.engine.tasks.warm_start LISTENER`.

LISTENER is the descriptor of a listening socket. It exits if an import has made forking unsafe.
"""

import os
import socket
import sys
from importlib import import_module

import torch

from tinct_core.engine.model.family import family_class
from tinct_core.engine.runtime.forking import why_not_fork
from tinct_core.engine.runtime.heap import trim_heap
from tinct_core.engine.runtime.imports import importing_libraries
from tinct_core.families.catalog import FAMILIES
from tinct_core.system.fork_server import serve

THREADS = "OMP_NUM_THREADS"


def main(listener: int) -> None:
    with importing_libraries():
        import_module("tinct_core.engine.tasks.queued_task")
        for family in FAMILIES:
            family_class(family)
    trim_heap()
    if cause := why_not_fork():
        sys.exit(f"The engine cannot be kept ready, since {cause}.")
    threads_at_import = os.environ.get(THREADS)

    def after_fork() -> None:
        if (threads := os.environ.get(THREADS)) and threads != threads_at_import:  # OpenMP has read it already.
            torch.set_num_threads(int(threads))

    serve(socket.socket(fileno=listener), after_fork)


if __name__ == "__main__":
    main(int(sys.argv[1]))
