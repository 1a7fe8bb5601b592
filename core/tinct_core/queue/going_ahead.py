"""Chooses the training job that stops at a checkpoint, so that a waiting task can go ahead of it."""

from collections.abc import Collection
from itertools import takewhile

from tinct_core.queue.names import TASK
from tinct_core.queue.placement import place_jobs
from tinct_core.queue.snapshot import QueueSnapshot
from tinct_core.queue.state import Requirements, State


def can_go_ahead(id: str, task: State, snapshot: QueueSnapshot) -> bool:
    """Says whether a task waits behind a training job, which either runs or is ahead of it in the queue."""
    if not (task.is_waiting and task.needs.devices) or snapshot.obstacle or id in snapshot.placement.starts:
        return False
    before = takewhile(lambda other: other != id, snapshot.positions)
    is_behind_a_job = any(not other.startswith(TASK) for other in before) and bool(snapshot.machines)
    return is_behind_a_job or job_to_stop_for(task.needs, snapshot) is not None


def job_to_stop_for(needs: Requirements, snapshot: QueueSnapshot) -> str | None:
    """Returns the id of the one job that must stop for a task with these needs, if one must and that would help.

    None must if the task can have a device that is free, is being freed, or runs another task, which is short. Else it
    is the job with the fewest devices, and of those the last in the queue.
    """
    trainings: dict[str, set[str]] = {}
    for device, id in snapshot.job_by_device.items():
        if not (id.startswith(TASK) or snapshot.states[id].is_stopping):
            trainings.setdefault(id, set()).add(device)
    held = {device for devices in trainings.values() for device in devices}

    def starts_beside(taken: Collection[str]) -> bool:
        return bool(place_jobs({"": needs}, snapshot.machines, taken).starts)

    if snapshot.obstacle or starts_beside(held):
        return None
    by_cost = sorted(trainings, key=lambda id: (len(trainings[id]), -snapshot.states[id].turn))
    return next((id for id in by_cost if starts_beside(held - trainings[id])), None)
