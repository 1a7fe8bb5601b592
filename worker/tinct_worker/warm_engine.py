"""Keeps an engine with its libraries imported, from which each job's engine is forked (`system/fork_server.py`)."""

import logging
import os
import socket
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil

from tinct_core.system.fork_server import KEEPER
from tinct_core.system.processes import engine_environment, python_module, spawn

log = logging.getLogger(__name__)

FORK_SERVER = "TINCT_FORK_SERVER"
"""The environment variable in which a worker tells its slots the server's address. The tests' workers share one."""
MAX_EARLY_DEATHS = 3
EARLY_DEATH_SECONDS = 60


class WarmEngine:
    """The fork server's process. While it starts, jobs wait for it. Once it is given up, they start without it."""

    def __init__(self) -> None:
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # Once its file is removed, the socket is reached only through this process's descriptor. So no other user can
        # connect, and a worker that is killed leaves nothing behind.
        with tempfile.TemporaryDirectory(prefix="tinct-", dir="/tmp") as folder:
            self._listener.bind(f"{folder}/engine.sock")
            self._file = os.open(f"{folder}/engine.sock", os.O_PATH)
        self._listener.listen()
        self.address = f"/proc/{os.getpid()}/fd/{self._file}"
        self._early_deaths = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def _start(self) -> None:
        listener = self._listener.fileno()
        command = python_module("tinct_core.engine.tasks.warm_start", str(listener))
        self._process, self._started = spawn(command, env=engine_environment(), pass_fds=[listener]), time.monotonic()

    def keep_running(self) -> None:
        """Starts the server again if it was killed, unless that keeps happening. One that exits would do so again."""
        if self._process is None or (status := self._process.poll()) is None:
            return
        self._early_deaths = self._early_deaths + 1 if time.monotonic() - self._started < EARLY_DEATH_SECONDS else 0
        if status < 0 and self._early_deaths <= MAX_EARLY_DEATHS:
            self._start()
        else:
            log.warning("The warm engine ended with status %d. From now on, each job imports its libraries.", status)
            self._process = None
            self._listener.close()  # That also turns away the jobs that wait for it.

    def process_ids(self) -> list[int]:
        """Returns the server's id, and those of a dead server's keepers, whose jobs go on in this process's care."""
        ids = [self._process.pid] if self._process else []
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.name().startswith(KEEPER) and child.status() != psutil.STATUS_ZOMBIE:
                    ids.append(child.pid)
        return ids
