"""Starts the engine's process for a supervisor: by a fork of the worker's warm engine, or else from cold."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tinct_core.system.fork_server import ForkedProcess, Request, inherited_variables
from tinct_core.system.processes import python_module, spawn
from tinct_worker.warm_engine import FORK_SERVER

POLL_SECONDS = 0.1
SECONDS_FOR_IMPORTS = 120
"""How long a job waits for a warm engine that is still importing, or hangs."""

EngineProcess = ForkedProcess | subprocess.Popen[bytes]


@contextmanager
def engine_process(request: Request, log_file: Path, is_wanted: Callable[[], bool]) -> Iterator[EngineProcess | None]:
    """Yields the running engine, or None if `is_wanted` turned false while the warm engine was importing.

    A forked engine is killed with its descendants on exit. Any other is a descendant, which the caller ends.
    """
    with ExitStack() as stack:
        with log_file.open("ab") as output:
            engine: EngineProcess | None = _forked(request, output.fileno(), is_wanted, stack)
            if engine is None and is_wanted():
                engine = spawn(
                    python_module(request.module, *request.arguments),
                    env={**request.environment, **inherited_variables(request.inherited)},
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    pass_fds=[number for numbers in request.inherited.values() for number in numbers],
                )
        yield engine


def _forked(request: Request, output: int, is_wanted: Callable[[], bool], stack: ExitStack) -> ForkedProcess | None:
    if not (address := os.environ.get(FORK_SERVER)):
        return None
    try:
        engine = stack.enter_context(closing(ForkedProcess(address)))
        for _ in range(round(SECONDS_FOR_IMPORTS / POLL_SECONDS)):
            if engine.is_ready(POLL_SECONDS):
                engine.start(request, output)
                stack.callback(engine.kill_and_wait)
                return engine
            if not is_wanted():
                break
    except OSError:
        pass  # The worker has given its warm engine up, and has logged that.
    return None
