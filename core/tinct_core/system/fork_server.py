"""Runs a Python module in a fork of a process that has already imported its libraries.

For each client the server forks a *keeper*, which forks the program and stands in for the client as its parent: it
passes on SIGTERM, kills the program's descendants when the program or the client is gone, and then reports the exit
status. multiprocessing's fork server does none of that, and serves only the process that started it.
"""

import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from tinct_core.system.processes import adopt_orphans, die_with, end_descendants, set_name

KEEPER = "keeper-"
"""A keeper's process name is this and its client's process id."""
LONGEST_REQUEST, MOST_DESCRIPTORS = 2**20, 253


class Request(NamedTuple):
    """What a client asks the server to run, as `python -m MODULE ARGUMENTS` would."""

    module: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    inherited: Mapping[str, Sequence[int]]
    """Descriptors for the program, by the environment variable in which it finds their numbers."""


def inherited_variables(inherited: Mapping[str, Sequence[int]]) -> dict[str, str]:
    return {name: " ".join(map(str, descriptors)) for name, descriptors in inherited.items()}


class ForkedProcess:
    """A client's handle on a program that the server runs, with the methods of `subprocess.Popen` that apply.

    Creating it connects to the server, and raises OSError if there is none.
    """

    def __init__(self, address: str) -> None:
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._status: int | None = None
        self._connection.setblocking(False)  # Once a hung server's backlog is full, connecting would wait for ever.
        try:
            self._connection.connect(address)
        except OSError:
            self._connection.close()
            raise
        self._connection.setblocking(True)

    def is_ready(self, timeout: float) -> bool:
        """Waits for the server, which may still be importing. Raises OSError if it has given up."""
        if not _is_readable(self._connection, timeout):
            return False
        if not self._connection.recv(16):
            raise ConnectionResetError
        return True

    def start(self, request: Request, output: int) -> None:
        """Starts the program once the server is ready. Its stdout and stderr go to the descriptor `output`."""
        descriptors = [output, *(number for numbers in request.inherited.values() for number in numbers)]
        message = json.dumps([os.getpid(), str(Path.cwd()), request])
        socket.send_fds(self._connection, [message.encode()], descriptors)

    def terminate(self) -> None:
        with suppress(OSError):
            self._connection.send(b"terminate")

    def wait(self, timeout: float | None = None) -> int:
        """Returns the exit status, which is negative if a signal ended the program."""
        if self._status is None:
            if not _is_readable(self._connection, timeout):
                raise subprocess.TimeoutExpired("the forked program", timeout or 0)
            # The program holds the connection too. So one that ends with no status shows that both have been killed.
            try:
                self._status = int(self._connection.recv(16) or -signal.SIGKILL)
            except ConnectionResetError:  # It comes once, ahead of any status, if a "terminate" was left unread.
                return self.wait()
        return self._status

    def close(self) -> None:
        """Disconnects at once, which kills the program if it runs."""
        self._connection.close()

    def kill_and_wait(self) -> None:
        """Kills the program and its descendants, and waits until they are gone."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        self.wait()


def serve(listener: socket.socket, after_fork: Callable[[], None]) -> NoReturn:
    """Serves clients for ever. A program's process calls `after_fork` first, with the program's environment set.

    If an imported file has changed, this process runs its command again, since a program would mix the old modules with
    the new ones that it imports later. The listener and the waiting clients are kept.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the keepers.
    files = [file for module in list(sys.modules.values()) if (file := getattr(module, "__dict__", {}).get("__file__"))]
    imported = list(map(_version_of, files))
    while True:
        _is_readable(listener, None)
        sys.stdout.flush()
        if list(map(_version_of, files)) != imported:
            listener.set_inheritable(True)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or an import could not learn its own child's exit status.
            os.execv(sys.executable, sys.orig_argv)
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                _exit_after(lambda: _keep(connection, after_fork))


def _version_of(file: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116 (pathlib takes longer than the call.)
        return status.st_mtime_ns, status.st_size
    return None


def _is_readable(connection: socket.socket, timeout: float | None) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))


def _keep(connection: socket.socket, after_fork: Callable[[], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()  # What ends the server's process group must not end the programs.
    adopt_orphans()
    try:
        connection.send(b"ready")
        message, descriptors, _, _ = socket.recv_fds(connection, LONGEST_REQUEST, MOST_DESCRIPTORS)
    except ConnectionError:
        return
    if not message:  # The client did not wait for the server.
        return
    client, folder, fields = json.loads(message)
    keeper = os.getpid()
    set_name(f"{KEEPER}{client}")
    if (program := os.fork()) == 0:
        die_with(keeper)
        set_name("python")
        _exit_after(lambda: _run(Request(*fields), folder, descriptors, after_fork))
    # A shutdown may send SIGTERM to every process. If that ended the keeper, the program would be killed unsaved.
    signal.signal(signal.SIGTERM, lambda *_: _send(program, signal.SIGTERM))
    # The keeper's own copies of the descriptors stay open, so that a lock is held until all descendants are gone.
    threading.Thread(target=_pass_on_signals, args=(connection, program), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    end_descendants()
    for descriptor in descriptors:
        os.close(descriptor)
    with suppress(OSError):
        connection.send(str(status).encode())


def _pass_on_signals(connection: socket.socket, program: int) -> None:
    with suppress(OSError):
        while connection.recv(16):
            _send(program, signal.SIGTERM)
    _send(program, signal.SIGKILL)


def _send(program: int, signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(program, signal_number)


def _run(request: Request, folder: str, descriptors: Sequence[int], after_fork: Callable[[], None]) -> None:
    os.setsid()
    received = iter(descriptors)
    output = next(received)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    inherited = {name: [next(received) for _ in numbers] for name, numbers in request.inherited.items()}
    with suppress(OSError):  # After `sudo -u`, a process may be in a folder that it cannot enter. So is its server.
        os.chdir(folder)
    os.environ.clear()
    os.environ.update({**request.environment, **inherited_variables(inherited)})
    after_fork()
    sys.argv = [request.module, *request.arguments]
    runpy.run_module(request.module, run_name="__main__", alter_sys=True)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Ends a forked process as the interpreter would, so that it never returns into its parent's code."""
    status = 1
    try:
        work()
        status = 0
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            status = exit.code or 0
        else:
            print(exit.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
