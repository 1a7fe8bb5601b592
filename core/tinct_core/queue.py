"""Submitting, cancelling and recovering jobs. RQ only delivers their ids; a second delivery does no harm."""

import hashlib
import logging
import secrets
from contextlib import suppress

from redis import Redis, RedisError
from rq import Queue
from rq.serializers import JSONSerializer

from tinct_core.access import Access
from tinct_core.errors import Conflict, NotFound, Refusal
from tinct_core.files import locked, remove_folder, write_text
from tinct_core.job import Job
from tinct_core.jobfile import job_toml
from tinct_core.jobs import ENDED, Jobs, State, SubmittedRun
from tinct_core.plan import Plan, make_plan
from tinct_core.settings import Settings

log = logging.getLogger(__name__)

QUEUE = "tinct"
SUPERVISOR = "tinct_worker.supervisor.supervise"
MAX_INTERRUPTIONS = 5


def connect(settings: Settings, *, timeout: float | None = 5) -> Redis:
    if not settings.redis_url:
        raise Refusal.of("TINCT_REDIS_URL", "is not set; set it, or use `tinct up`, which runs its own Redis")
    try:
        return Redis.from_url(settings.redis_url, socket_connect_timeout=5, socket_timeout=timeout)
    except ValueError:
        raise Refusal.of("TINCT_REDIS_URL", "is not a URL such as redis://:PASSWORD@HOST:6379") from None


class JobQueue:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.jobs = Jobs(settings)
        self.redis = connect(settings)
        self._queue = Queue(QUEUE, connection=self.redis, serializer=JSONSerializer)

    def require_redis(self) -> None:
        try:
            self.redis.ping()
        except RedisError as error:
            raise Refusal.of("TINCT_REDIS_URL", f"Redis does not answer: {error}") from None

    def plan(self, job: Job) -> Plan:
        if job.hardware.machines > 1:
            raise Refusal.of("hardware.machines", "a queued job runs on one machine; use `tinct train` on each")
        return make_plan(job, Access(self.settings, submitted=True))

    def submit(self, job: Job, idempotency_key: str | None = None) -> SubmittedRun:
        if idempotency_key is None:
            return self._submit(job)
        receipt = self.settings.folder("idempotency") / hashlib.sha256(idempotency_key.encode()).hexdigest()
        request = hashlib.sha256(job_toml(job).encode()).hexdigest()
        with locked(receipt.with_suffix(".lock"), wait=True):
            with suppress(FileNotFoundError, NotFound):
                id, first_request = receipt.read_text().split()
                run = self.jobs.get(id)
                if request != first_request:
                    raise Refusal.of("Idempotency-Key", f"was used for a different job, {id}; send a new key")
                return run
            run = self._submit(job)
            write_text(receipt, f"{run.id} {request}")
            return run

    def _submit(self, job: Job) -> SubmittedRun:
        plan = self.plan(job)
        run = self.jobs.create(plan)
        write_text(run.log_file, "".join(f"{warning}\n" for warning in plan.warnings))
        self.deliver(run)
        return run

    def deliver(self, run: SubmittedRun, *, first: bool = False) -> None:
        try:
            self._queue.enqueue_call(
                SUPERVISOR,
                args=[run.id],
                job_id=f"{run.id}_{secrets.token_hex(4)}",
                at_front=first,
                timeout=-1,
                result_ttl=0,
                failure_ttl=3600,
            )
        except RedisError as error:
            log.warning("Job %s is stored, and will be queued when Redis is back: %s", run.id, error)

    def cancel(self, id: str) -> SubmittedRun:
        run = self.jobs.get(id)
        with run.changing_state() as state:
            if state.status in ("succeeded", "failed"):
                raise Conflict(f"job {id} has already {state.status}")
            state.cancel_requested = True
            if state.status == "queued":
                state.status = "cancelled"
        self._reclaim_if_lost(run)
        return run

    def delete(self, id: str) -> None:
        run = self.jobs.get(id)
        if (status := run.state.status) not in ENDED:
            raise Conflict(f"job {id} is {status}; cancel it first")
        try:
            with run.lock():
                remove_folder(run.path, scratch=self.jobs.root)
        except BlockingIOError:
            raise Conflict(f"a process is still using job {id}; try again when it has ended") from None

    def recover(self) -> None:
        """Queues every job that the folders say should run and that neither Redis nor a worker has."""
        waiting = {delivery.partition("_")[0] for delivery in self._queue.job_ids}
        for run in reversed(self.jobs.all()):
            try:
                self._reclaim_if_lost(run)
                if run.state.status == "queued" and run.id not in waiting:
                    self.deliver(run)
            except (OSError, ValueError) as error:
                log.warning("Job %s cannot be read: %s", run.id, error)

    def _reclaim_if_lost(self, run: SubmittedRun) -> None:
        if run.state.status == "running":
            with suppress(BlockingIOError), run.lock(), run.changing_state() as state:
                if state.status == "running":
                    interrupt(state, "Its worker was lost.")


def interrupt(state: State, cause: str) -> None:
    """Puts a job whose processes died back in line, to go on from its checkpoint, unless that keeps happening."""
    state.interruptions += 1
    if state.cancel_requested:
        state.status = "cancelled"
    elif state.interruptions < MAX_INTERRUPTIONS:
        state.status = "queued"
    else:
        state.status = "failed"
        state.error = f"The job was interrupted {state.interruptions} times. {cause}"
