"""The Redis that `tinct up` runs: persistent, and on a socket that only this user can reach."""

import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

from redis import Redis, RedisError

from tinct_cli.conda import ensure_program
from tinct_core.errors import Failure, Refusal
from tinct_core.files import locked
from tinct_core.processes import spawn, stop
from tinct_core.settings import Settings
from tinct_core.tail import last_lines

SECONDS_TO_START = 30
SECONDS_TO_STOP = 10


def find_server(tools: Path) -> Path:
    if found := shutil.which("valkey-server") or shutil.which("redis-server"):
        return Path(found)
    try:
        return ensure_program("valkey-server", tools)
    except Exception as error:  # rattler's errors share no base class.
        way_out = "Install valkey-server or redis-server, or set TINCT_REDIS_URL"
        raise Refusal.of("Redis", f"valkey-server could not be fetched from conda-forge ({error}). {way_out}") from None


@contextmanager
def private_redis(settings: Settings) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yields the server's URL and its process."""
    data = settings.folder("redis")
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(data / ".lock", wait=False))
        except BlockingIOError:
            raise Refusal.of("TINCT_HOME", f"another `tinct up` is using {settings.home}; stop it first") from None
        # Not under the home: a socket's path holds about 100 bytes at most.
        socket = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tinct-", dir="/tmp"))) / "redis.sock"
        command: list[str | Path] = [find_server(settings.folder("tools")), "--port", "0", "--save", ""]
        command += ["--unixsocket", socket, "--unixsocketperm", "600", "--appendonly", "yes"]
        with (data / "server.log").open("wb") as log:
            server = spawn(command, when_orphaned=signal.SIGTERM, cwd=data, stdout=log, stderr=subprocess.STDOUT)
        stack.callback(stop, server, SECONDS_TO_STOP)

        url = f"unix://{quote(str(socket))}"
        deadline = time.monotonic() + SECONDS_TO_START
        while not (socket.exists() and _answers(url)):
            if server.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"Redis did not start:\n{last_lines(data / 'server.log', 5)}")
            time.sleep(0.05)
        yield url, server


def _answers(url: str) -> bool:
    try:
        with Redis.from_url(url) as redis:
            return bool(redis.ping())
    except RedisError:
        return False
