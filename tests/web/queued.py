"""Plants the states that a worker would give to queued jobs, for tests that have no worker."""

from tests.support import small_job
from tinct_core.config.job_file import parse_job
from tinct_core.queue.machines import MACHINES_KEY
from tinct_core.queue.snapshot import QueueSnapshot
from tinct_core.queue.state import ExitReason
from tinct_core.queue.task_queue import submit_sampling
from tinct_core.queue.tasks import SampleRequest
from tinct_core.runs.run import ExportRecord, Progress, Report, Verification
from tinct_worker.devices import describe_machine


class Stage:
    """Takes the part of the workers of `queue`."""

    def __init__(self, queue, base, photos):
        self.queue, self._base, self._photos = queue, base, photos

    def add_machine(self, devices, name="box"):
        self.queue.machines.announce(describe_machine(name, [], devices))
        self.queue.redis.persist(f"{MACHINES_KEY}:{name}")
        self.queue.wake_workers()

    def submit(self, **changes):
        return self.queue.submit(parse_job(small_job(self._base, self._photos, **changes)))

    def try_out(self, run):
        return submit_sampling(self.queue, run, SampleRequest(prompt="a dog"))

    def place(self, claim=True):
        """Starts what the queue would start now, and returns the ids."""
        starts = QueueSnapshot.now(self.queue.jobs, self.queue.machines).placement.starts
        for id, allocations in starts.items():
            with self.queue.jobs.get(id).changing_state() as state:
                state.begin_attempt("t", allocations)
                if claim:
                    state.claim("t", 0)
        self.queue.wake_workers()
        return list(starts)

    def end(self, run, kind, cause="", error_kind=None):
        run.end_allocation("t", 0, ExitReason(kind=kind, cause=cause, error_kind=error_kind), patience=1)
        self.queue.wake_workers()

    def fail(self, run, cause, kind):
        self.end(run, "failed", cause, kind)

    def finish(self, run):
        self.save(run, run.steps)
        run.write(Progress(stage="done", step=run.steps))
        run.write(Report(verified=True))
        run.output.mkdir(exist_ok=True)
        record = ExportRecord(verification=Verification(problems=[]), step=run.steps, dtype="fp16")
        (run.output / record.FILE).write_text(record.model_dump_json())
        (run.output / "README.md").touch()
        self.end(run, "done")

    @staticmethod
    def save(run, step):
        (folder := run.checkpoints / f"step-{step:06d}").mkdir(parents=True)
        (folder / "index.json").write_text('{"counters": {}, "weights": [], "optimizer": []}')
