"""The fork server, with a small library in place of the engine's."""

import os
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

from tests.support import wait_for
from tinct_core.system.fork_server import ForkedProcess, Request
from tinct_core.system.processes import spawn, stop

SERVER = """
import library, socket, sys
from tinct_core.system.fork_server import serve
serve(socket.socket(fileno=int(sys.argv[1])), lambda: None)
"""
WAITS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(os.getppid(), flush=True)
signal.sigwait([signal.SIGTERM])
sys.exit(3)
"""


@pytest.fixture
def listener(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("socket")
        listener.listen(1)
        yield listener


@pytest.fixture
def start(listener, tmp_path):
    """`start(code, **environment)` runs the code in a fork, and returns that and the first line that it prints."""
    (tmp_path / "library.py").write_text("VERSION = 1")
    (tmp_path / "program.py").write_text("import library, os, sys; exec(sys.argv[1])")

    def start(code, **environment):
        process, (reader, writer) = stack.enter_context(closing(ForkedProcess("socket"))), os.pipe()
        assert process.is_ready(30)
        process.start(Request("program", [code], environment, {}), writer)
        os.close(writer)
        return process, stack.enter_context(os.fdopen(reader)).readline().strip()

    with ExitStack() as stack:
        command = [sys.executable, "-B", "-c", SERVER, str(listener.fileno())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        stack.callback(stop, spawn(command, env=environment, pass_fds=[listener.fileno()]), grace=0)
        yield start


def test_nothing_of_one_program_is_left_for_the_next(start):
    shows = "print(os.environ, os.getcwd(), library.VERSION, len(os.listdir('/proc/self/fd')), flush=True)"
    _, first = start(shows)
    start(f"library.VERSION = 5; os.chdir('/'); exec({WAITS!r})", TOKEN="secret")
    assert start(shows)[1] == first


def test_after_an_upgrade_the_next_program_has_the_new_code_and_a_running_one_goes_on(start, tmp_path):
    running, _ = start(WAITS)
    (tmp_path / "library.py").write_text("VERSION = 20")
    assert start("print(library.VERSION)")[1] == "20"
    running.terminate()
    assert running.wait(30) == 3


def test_a_shutdown_that_signals_every_process_lets_the_program_end_in_order(start):
    process, parent = start(WAITS)
    keeper = psutil.Process(int(parent))
    wait_for(lambda: keeper.num_threads() == 2)
    keeper.terminate()
    assert process.wait(30) == 3


def test_a_program_starts_although_the_clients_folder_cannot_be_entered(start, monkeypatch, tmp_path):
    monkeypatch.setattr(Path, "cwd", lambda: tmp_path / "library.py")
    assert start("print(os.getcwd())")[1] == str(tmp_path)


@pytest.mark.timeout(10)
def test_a_server_that_hangs_does_not_hold_up_clients_for_ever(listener):
    for _ in range(2):  # Linux lets one more wait than it is told.
        ForkedProcess("socket").close()
    with pytest.raises(BlockingIOError):
        ForkedProcess("socket")
