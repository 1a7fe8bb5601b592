"""Finds the profile of a component: in its family's folder, else in the cache, else by having the engine trace it.

A profile (`models/profile.py`) lists a model's layers, FLOPs and activations. Only the settings that a family's
`profiles.json` names reach the tracer, so a config cannot name code to run.
"""

import hashlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib import metadata, resources
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from tinct_core.families.entry import Config, FamilyEntry
from tinct_core.models.profile import Profile
from tinct_core.system.files import locked, write_text
from tinct_core.system.processes import engine_environment, python_module, spawn, stop
from tinct_core.system.settings import Settings

TRACER = "tinct_core.engine.tasks.trace.component"
TRACED_WITH = ("torch", "diffusers", "transformers", "peft")
SHARED_CACHE = "TINCT_PROFILE_CACHE"
"""A variable that names another folder for traced profiles. The tests, which have a home each, share one."""
SECONDS_TO_TRACE = 180
TOO_SLOW = "tracing its model took over {} s"
SECONDS_REMEMBERED = 600
"""How long, at most, a tracer's answer is used again, though it is not in the cache."""
MOST_BLOCKS, LARGEST_SIZE, LONGEST_SETTINGS = 1000, 10**6, 20_000
_traces_here = ContextVar("traces_here", default=False)


class TraceError(ValueError):
    """The config describes no model that can be built and run."""


class KnownProfiles(BaseModel):
    """The profiles of one component in a family's known bases."""

    defaults: dict[str, Any]
    """The settings of its class that can change a profile, with their default values."""
    profiles: dict[str, Profile]
    """The profiles, by the `settings_key` of each."""


SHIPPED = TypeAdapter(dict[str, KnownProfiles])
"""The format of a family's `profiles.json`, which is keyed by component."""
TRACED = TypeAdapter(dict[str, Profile])
"""The format of the line that the tracer prints."""


def profiles_of(entry: FamilyEntry, configs: Mapping[str, Config]) -> dict[str, Profile]:
    """Returns the profile of each of the family's denoisers and text encoders whose config.json is given by its name.

    Raises `TraceError` if a config is damaged. Configs that no known base has take seconds at first.
    """
    shipped = shipped_profiles(entry)
    settings = {name: changed_settings(config, shipped[name].defaults) for name, config in configs.items()}
    profiles, files = {}, {}
    for name in configs:
        if profile := shipped[name].profiles.get(settings_key(settings[name])):
            profiles[name] = profile
        else:
            _check_plausible(settings[name], shipped[name].defaults)
            files[name] = _cache_file(entry, name, settings[name])
    profiles |= _cached(files)
    if missing := {name: file for name, file in files.items() if name not in profiles}:
        with locked(next(iter(missing.values())).with_name("tracing.lock"), wait=True):
            profiles |= _cached(missing)  # Of several ranks or requests, only the first traces.
            untraced = {name: settings[name] for name in missing if name not in profiles}
            for name, profile in _traced(entry, untraced).items():
                profiles[name] = profile
                with suppress(OSError):  # On a full disk, the profile is only not cached.
                    write_text(files[name], profile.model_dump_json())
    return profiles


def profile_of(entry: FamilyEntry, component: str, config: Config) -> Profile:
    return profiles_of(entry, {component: config})[component]


def folder_profiles(entry: FamilyEntry, folder: Path) -> dict[str, Profile]:
    """Returns the profiles of the denoisers and text encoders of a diffusers folder, which needs only its configs."""
    configs = {}
    for component in (*entry.denoisers, *entry.text_encoders):
        try:
            configs[component] = json.loads((folder / component / "config.json").read_bytes())
        except (OSError, ValueError, RecursionError):
            raise TraceError(f"the {component}'s cannot be read") from None
    return profiles_of(entry, configs)


def shipped_file(entry: FamilyEntry) -> Path:
    return Path(str(resources.files(entry.package) / "profiles.json"))


def changed_settings(config: Config, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that matter and are not at their defaults. Configs spell "off" as null, false or []."""
    if not isinstance(config, Mapping) or not isinstance(config := config.get("text_config") or config, Mapping):
        raise TraceError("it is no JSON object")
    stated = json.loads(json.dumps({name: config[name] for name in defaults if name in config}))
    return {name: value for name, value in stated.items() if (value or None) != (defaults[name] or None)}


def settings_key(settings: object) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@cache
def shipped_profiles(entry: FamilyEntry) -> dict[str, KnownProfiles]:
    return SHIPPED.validate_json(shipped_file(entry).read_bytes())


@cache
def _library_versions() -> list[str]:
    return list(map(metadata.version, TRACED_WITH))


def _cache_file(entry: FamilyEntry, component: str, settings: Config) -> Path:
    folder = Path(os.environ.get(SHARED_CACHE) or Settings.from_environment().folder("cache") / "profiles")
    folder.mkdir(exist_ok=True)
    # A release whose tracer or family gives other profiles also ships others for the known bases.
    key = settings_key([settings, shipped_profiles(entry)[component].model_dump_json(), _library_versions()])
    return folder / f"{entry.name}-{component}-{key}.json"


def _cached(files: Mapping[str, Path]) -> dict[str, Profile]:
    """Returns the profiles in those of the files that can be read."""
    profiles = {}
    for component, file in files.items():
        with suppress(OSError):
            os.utime(file)  # The cache is pruned of what was used least recently.
        with suppress(OSError, ValidationError):
            profiles[component] = Profile.model_validate_json(file.read_bytes())
    return profiles


def _check_plausible(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuses what is absurd at a glance, since whoever published the base may have put any number in its config."""
    if len(json.dumps(settings)) > LONGEST_SETTINGS:
        raise TraceError("its settings are too long")
    for name, value in settings.items():
        limit = MOST_BLOCKS if "layers" in name or "blocks" in name else LARGEST_SIZE
        if _largest(value) > limit or (isinstance(value, str) and type(defaults[name]) in (int, float)):
            raise TraceError(f"its {name} is {value!r:.40}")


def _largest(value: Any, depth: int = 2) -> float:
    """Returns the largest magnitude in a setting. No real one is nested deeper than a list of lists."""
    if isinstance(value, list):
        return max((_largest(item, depth - 1) for item in value), default=0) if depth else math.inf
    return abs(value) if isinstance(value, int | float) else 0


@contextmanager
def tracing_in_this_process() -> Iterator[None]:
    """Traces without a second process within the block. It suits a process that will import torch anyway."""
    before = _traces_here.set(True)
    try:
        yield
    finally:
        _traces_here.reset(before)


def _traced(entry: FamilyEntry, settings: Mapping[str, Config]) -> dict[str, Profile]:
    """Traces these components in this process if it is or will be the engine's, and otherwise in one new process.

    Importing torch takes most of that process's time.
    """
    if not settings:
        return {}
    if _traces_here.get() or "tinct_core.engine" in sys.modules:
        trace_components = resolve_name(f"{TRACER}:trace_components")
        with _time_limit() if threading.current_thread() is threading.main_thread() else nullcontext():
            return dict(trace_components(entry, settings))
    answer = _run_tracer(entry.name, json.dumps(settings), period=time.monotonic() // SECONDS_REMEMBERED)
    if isinstance(answer, str):
        raise TraceError(answer)
    return answer


class _TimeIsUp(BaseException):
    """It is no `Exception`, so that the libraries that are being traced do not catch it."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """Raises `TraceError` if the block takes longer than a trace may. Only the main thread can handle the alarm."""

    def interrupt(*_: object) -> None:
        raise _TimeIsUp

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, SECONDS_TO_TRACE)
    try:
        yield
    except _TimeIsUp:
        raise TraceError(TOO_SLOW.format(SECONDS_TO_TRACE)) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


@lru_cache
def _run_tracer(*arguments: str, period: float) -> dict[str, Profile] | str:
    """Returns the profiles, or why there are none.

    `period` serves only as a part of the cache's key. The new-job page checks a job after each edit, and a trace that
    fails must not run again each time.
    """
    environment = engine_environment() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    tracer = spawn(python_module(TRACER, *arguments), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        last_line = tracer.communicate(timeout=SECONDS_TO_TRACE)[0].strip().rpartition(b"\n")[2]
    except subprocess.TimeoutExpired:
        return TOO_SLOW.format(SECONDS_TO_TRACE)
    finally:
        stop(tracer, grace=0)
    if tracer.returncode:
        return last_line.decode(errors="replace") or f"its trace ended with status {tracer.returncode}"
    return TRACED.validate_json(last_line)
