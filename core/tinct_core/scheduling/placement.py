"""Which waiting jobs start now, and where. A pure function of the line, the machines and the devices in use."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from tinct_core.scheduling.machines import Kind, Machine
from tinct_core.scheduling.state import Needs, Share
from tinct_core.wording import counted


@dataclass
class Placement:
    starts: dict[str, list[Share]] = field(default_factory=dict)
    waits: dict[str, str] = field(default_factory=dict)
    """What each of the other jobs waits for."""


def place(line: Mapping[str, Needs], machines: Sequence[Machine], taken: Collection[str]) -> Placement:
    """Goes down the line. A job that cannot start yet holds back the free devices that bring it closest.

    So no later job can undo its progress, and none starves. One that no present machine could run holds nothing.
    """
    placement, owned = Placement(), _owned(machines)
    free = {name: [device for device in devices if device not in taken] for name, devices in owned.items()}
    able = {needs: _able(needs, machines, owned) for needs in set(line.values())}
    ahead = 0
    for id, needs in line.items():
        if not able[needs]:
            placement.waits[id] = _missing(needs, owned)
            continue
        options = (_closest(needs, group, free) for group in able[needs])
        closest = max(options, key=lambda chosen: sum(map(len, chosen.values())))
        for name, devices in closest.items():
            free[name] = free[name][len(devices) :]
        if all(len(devices) == needs.devices for devices in closest.values()):
            placement.starts[id] = [Share(machine=name, devices=devices) for name, devices in closest.items()]
        else:
            placement.waits[id] = _size(needs, "free ") + (f", behind {counted(ahead, 'job')}" if ahead else "")
            ahead += 1
    return placement


def _owned(machines: Sequence[Machine]) -> dict[str, list[str]]:
    """Two workers on one host may both see a GPU. It counts for the first."""
    owners = {device.id: machine.name for machine in reversed(machines) for device in machine.devices}
    return {each.name: [device.id for device in each.devices if owners[device.id] == each.name] for each in machines}


def _able(needs: Needs, machines: Sequence[Machine], owned: Mapping[str, list[str]]) -> list[list[str]]:
    """The groups of like machines that could run such a job once they are free, the fastest kind first."""
    kinds = [kind for kind in get_args(Kind) if not (needs.bf16 and kind == "gpu without bf16")]
    large_enough = [machine for machine in machines if len(owned[machine.name]) >= needs.devices]
    groups = ([machine.name for machine in large_enough if machine.kind == kind] for kind in kinds)
    return [group for group in groups if len(group) >= needs.machines]


def _closest(needs: Needs, group: Sequence[str], free: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Of the machines that have enough, those with the least to spare, which leaves room for large jobs."""
    ranked = sorted(group, key=lambda name: (max(0, needs.devices - len(free[name])), len(free[name])))
    return {name: free[name][: needs.devices] for name in ranked[: needs.machines]}


def _missing(needs: Needs, owned: Mapping[str, list[str]]) -> str:
    if not owned:
        return "a worker; none is running"
    large_enough = sum(len(devices) >= needs.devices for devices in owned.values())
    if not large_enough:
        return f"a worker with {counted(needs.devices, 'device')}; the largest has {max(map(len, owned.values()))}"
    if large_enough < needs.machines:
        return f"{_size(needs)}; only {counted(large_enough, 'such worker')} can be had"
    return f"{_size(needs)}, {'with bf16' if needs.bf16 else 'all of one kind'}; the present workers do not have that"


def _size(needs: Needs, adjective: str = "") -> str:
    devices = counted(needs.devices, f"{adjective}device")
    return devices if needs.machines == 1 else f"{devices} on each of {needs.machines} machines"
