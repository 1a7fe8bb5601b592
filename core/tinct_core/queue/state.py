"""The state machine of a submitted job. No file, process or clock is touched here.

Each time that a job is placed, it gets an attempt, which has one allocation for each machine. When all allocations have
ended, the attempt's exit reason decides the job's next status. The fields' names are stored in state.json.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel

from tinct_core.config.job import Hardware, Job
from tinct_core.planner.execution_plan import Footprint
from tinct_core.queue.names import ACTIVE, ENDED, Status
from tinct_core.system.errors import Conflict, FailureKind
from tinct_core.system.stored import Stored

MAX_INTERRUPTIONS = 5
"""A job fails after this many interruptions in a row with no new checkpoint between them."""


class Requirements(BaseModel, frozen=True):
    """The hardware that a job must have."""

    machines: int = 1
    devices: int = 1
    """The number of devices on each machine. With 0, it works on a machine's CPU, beside that machine's jobs."""
    bf16: bool = False
    footprints: tuple[Footprint, ...] = ()
    """The memory that each possible plan takes, the fastest first. One must fit. With none, any device will do."""
    disk: int = 0
    """The bytes that must be free before it starts. It is 0 after a start, unless the engine found too few."""

    @classmethod
    def of(cls, hardware: Hardware, footprints: tuple[Footprint, ...] = (), disk: int = 0) -> Self:
        bf16 = hardware.precision == "bf16"
        return cls(machines=hardware.machines, devices=hardware.devices, bf16=bf16, footprints=footprints, disk=disk)

    def with_disk(self, disk: int) -> Self:
        return self.model_copy(update={"disk": disk})


class Allocation(BaseModel):
    """The devices of one machine that an attempt was given. They are busy until it has ended."""

    machine: str
    devices: list[str]
    claimed: bool = False
    """Whether a supervisor has taken its lock. From then on, a free lock proves that all its processes are gone."""
    ended: bool = False


class ExitReason(BaseModel, frozen=True):
    """Why an allocation ended. After `lost` (a process died) or `stalled` (no heartbeat), the job is retried."""

    kind: Literal["done", "stopped", "lost", "stalled", "failed"]
    cause: str = ""
    error_kind: FailureKind | None = None
    disk: int = 0
    """If it stopped for lack of disk space, the free bytes that the job must wait for."""


STOPPED = ExitReason(kind="stopped")


class Attempt(BaseModel):
    """One execution of a job, from its placement until all of its processes are gone."""

    token: str
    """A random id, which tells this attempt's processes from those of earlier ones."""
    shares: list[Allocation]
    """The allocations, by machine rank."""
    rendezvous: tuple[str, int] | None = None
    """The host and port at which its machines meet."""
    ending: ExitReason | None = None
    """The exit reason of the first allocation to go wrong. What the others report later is only its consequence."""


class State(Stored):
    """What the queue knows of a job or a task."""

    FILE = "state.json"
    NEWEST = 2
    format: int = NEWEST
    name: str
    steps: int
    created: datetime
    turn: float
    """The queue's sort key: a lower one starts first. It begins as the time of submission."""
    needs: Requirements = Requirements()
    status: Status = "queued"
    error: str | None = None
    error_kind: FailureKind | None = None
    request: Literal["pause", "cancel"] | None = None
    """A pause or a cancellation that waits for the job's processes to end."""
    gives_way_to: str | None = None
    """The id of a task for which the job stops at a checkpoint, to be queued again. Its next attempt clears this."""
    attempt: Attempt | None = None
    interruptions: int = 0
    """How many attempts in a row were lost or stalled without a new checkpoint."""
    interrupted_after: int = 0
    """The newest checkpoint's step when the job was last interrupted."""
    stalls: int = 0
    """How many attempts stalled, in all."""

    @property
    def is_waiting(self) -> bool:
        return self.status == "queued" and self.attempt is None

    @property
    def is_stopping(self) -> bool:
        """Whether it holds devices, but is about to free them."""
        return bool(self.attempt and (self.request or self.gives_way_to or self.attempt.ending))

    def attempt_for(self, token: str) -> Attempt | None:
        """Returns the attempt with this token, or None if it is over."""
        return self.attempt if self.attempt and self.attempt.token == token else None

    def begin_attempt(self, token: str, allocations: list[Allocation]) -> None:
        self.attempt, self.gives_way_to = Attempt(token=token, shares=allocations), None

    def claim(self, token: str, index: int) -> bool:
        """Claims an allocation. It succeeds only once, so a repeated or late message from Redis does nothing."""
        attempt = self.attempt_for(token)
        if attempt is None or attempt.shares[index].claimed or attempt.shares[index].ended:
            return False
        attempt.shares[index].claimed, self.status = True, "running"
        self.needs = self.needs.with_disk(0)  # What it writes from now on lowers its need.
        return True

    def end_allocation(self, token: str, index: int, ending: ExitReason, checkpoint: int) -> None:
        """Ends one allocation, and the attempt if that was its last. `checkpoint` is the newest checkpoint's step."""
        attempt = self.attempt_for(token)
        if attempt is None or attempt.shares[index].ended:
            return
        attempt.shares[index].ended = True
        if ending.kind != "done":
            attempt.ending = attempt.ending or ending
            for allocation in attempt.shares:
                allocation.ended |= not allocation.claimed
        elif index == 0:  # The first machine has verified the model, whatever became of the others.
            attempt.ending = ending
        if all(allocation.ended for allocation in attempt.shares):
            self._conclude(attempt.ending or ending, checkpoint)

    def withdraw(self, token: str) -> None:
        """Ends the allocations that no machine has claimed, which stops the attempt. That costs the job no retry."""
        if attempt := self.attempt_for(token):
            for index in [index for index, allocation in enumerate(attempt.shares) if not allocation.claimed]:
                self.end_allocation(token, index, STOPPED, self.interrupted_after)

    def _conclude(self, ending: ExitReason, checkpoint: int) -> None:
        """Drops the attempt, and sets the status that follows from its exit reason and from any stop request."""
        request, self.request, self.attempt = self.request, None, None
        if ending.disk:
            self.needs = self.needs.with_disk(ending.disk)
        if ending.kind == "done":
            self.status = "succeeded"
        elif request == "cancel":
            self.status = "cancelled"
        elif ending.kind == "failed":
            self.status, self.error, self.error_kind = "failed", ending.cause, ending.error_kind
        elif request == "pause":
            self.status = "paused"
        elif ending.kind == "stopped":
            self.status = "queued"
        else:
            self._interrupt(ending, checkpoint)

    def _interrupt(self, ending: ExitReason, checkpoint: int) -> None:
        self.interruptions = 1 if checkpoint > self.interrupted_after else self.interruptions + 1
        self.interrupted_after = checkpoint
        self.stalls += ending.kind == "stalled"
        if self.interruptions < MAX_INTERRUPTIONS:
            self.status = "queued"
        else:
            cause = f"The job was interrupted {self.interruptions} times in a row; fix the cause and resume it."
            self.status, self.error = "failed", f"{cause} The last time: {ending.cause}"

    def request_stop(self, request: Literal["pause", "cancel"]) -> None:
        """Pauses or cancels the job: at once if it has no processes, or else when they have ended."""
        if self.status == "cancelled" and request == "cancel":
            return
        self._require_not(*ENDED)
        if request == "pause" and self.request == "cancel":
            raise Conflict("the job is being cancelled")
        self.request = request
        if self.attempt:
            self.withdraw(self.attempt.token)
        else:
            self._conclude(STOPPED, self.interrupted_after)

    def give_way(self, task: str) -> bool:
        """Has the job free its devices for a task, and stay queued. That costs no retry. Returns if it had any."""
        if not self.attempt:
            return False
        self.gives_way_to = task
        self.withdraw(self.attempt.token)
        return True

    def resume(self) -> None:
        """Queues a paused, failed or cancelled job again, or takes back a pause that is still pending."""
        if self.request == "pause":
            self.request = None  # Its engine may still stop, and then it is queued.
        elif self.status not in ACTIVE:
            self._require_not("succeeded")
            self.queue_again()
        elif self.request:
            raise Conflict("the job is being cancelled; resume it when that is done")

    def queue_again(self) -> None:
        self.status, self.error, self.error_kind, self.interruptions = "queued", None, None, 0

    def finish_again(self) -> None:
        """Takes back an extension on which no work was done."""
        self.status, self.error, self.error_kind, self.interruptions = "succeeded", None, None, 0

    def _require_not(self, *statuses: str) -> None:
        if self.status in statuses:
            raise Conflict(f"the job has already {'been ' * (self.status == 'cancelled')}{self.status}")


def upgraded_state(stored: dict[str, Any], job: Callable[[], Job]) -> dict[str, Any]:
    """Converts a state.json of format 1 to the present format. `job` is called only if it must convert.

    Format 1 ordered jobs by age alone, and had no attempts: a job ran for as long as the run's lock was held.
    """
    if stored.get("format") != 1:
        return stored
    running = stored["status"] == "running"
    allocation = {"machine": "an earlier release's worker", "devices": [], "claimed": True}
    return stored | {
        "format": 2,
        "turn": datetime.fromisoformat(stored["created"]).timestamp(),
        "needs": Requirements.of(job().hardware),
        "request": "cancel" if running and stored["cancel_requested"] else None,
        "attempt": {"token": "", "shares": [allocation]} if running else None,
    }
