"""`tinct up` and `tinct web`."""

import logging
import os
import signal
from contextlib import ExitStack, suppress
from dataclasses import replace
from urllib.parse import urlencode

from tinct_cli.demo import queue_demo
from tinct_cli.private_redis import private_redis
from tinct_core.errors import Failure
from tinct_core.processes import python_module, spawn, stop
from tinct_core.queue import JobQueue
from tinct_core.settings import Settings
from tinct_web.auth import SIGN_IN, ensure_token
from tinct_web.server import address, listen, serve
from tinct_worker.devices import find_devices
from tinct_worker.worker import SECONDS_TO_STOP

log = logging.getLogger(__name__)


def run_web(settings: Settings, host: str, port: int) -> None:
    JobQueue(settings).require_redis()
    token = ensure_token(settings)
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        _interrupt_on_termination()
        # No link with the token here: this output usually ends up in a service's log.
        where = "TINCT_TOKEN" if settings.token else f"the token in {settings.token_file}"
        print(f"Tinct is at {address(listener)}. Sign in with {where}.", flush=True)
        serve(settings, token, listener, None)


def run_everything(settings: Settings, host: str, port: int, devices: int | None, *, demo: bool) -> None:
    find_devices(devices)  # Refused here, and not by the worker once all else has started.
    token = ensure_token(settings)
    _interrupt_on_termination()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(listen(host, port))
        children = {}
        if settings.redis_url is None:
            url, children["Redis"] = stack.enter_context(private_redis(settings))
            settings = replace(settings, redis_url=url)
        queue = JobQueue(settings)
        queue.require_redis()

        command = python_module("tinct_cli", "worker", *(["--devices", str(devices)] if devices else []))
        environment = os.environ | {"TINCT_REDIS_URL": str(settings.redis_url)}
        children["The worker"] = spawn(command, when_orphaned=signal.SIGTERM, env=environment)
        stack.callback(stop, children["The worker"], SECONDS_TO_STOP + 5)
        stack.callback(log.info, "Stopping. A running job saves a checkpoint and goes on at the next start.")
        if demo:
            queue_demo(queue)

        def check_children() -> None:
            for name, child in children.items():
                if child.poll() is not None:
                    raise Failure(f"{name} stopped, with status {child.returncode}. Start `tinct up` again.")

        print(f"Open {address(listener)}{SIGN_IN}?{urlencode({'token': token})}", flush=True)
        serve(settings, token, listener, check_children)


def _interrupt_on_termination() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # A closed terminal, except under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
