"""Works out how much free disk space the rest of a run needs. The queue estimates it, and the engine checks it."""

import math
from collections.abc import Collection
from typing import NamedTuple

from tinct_core.config.job import Job
from tinct_core.config.optimizers import bytes_per_weight
from tinct_core.families.entry import FamilyEntry
from tinct_core.planner.workload import Workload
from tinct_core.system.stored import Stored

ADAPTER_FILES_AHEAD = 20
"""For how many checkpoints to come an adapter's files are counted. A very long run is often meant to be cut short."""


class DiskNeed(NamedTuple):
    """What a run has yet to write, in bytes, apart from caches and downloads."""

    checkpoint_bytes: int
    checkpoints: int
    """How many more checkpoints than now are on the disk at the peak."""
    model_bytes: int
    """All model files to come."""

    @property
    def total(self) -> int:
        return self.checkpoint_bytes * self.checkpoints + self.model_bytes


class DiskShortage(Stored):
    """The engine's note to its supervisor that it did not begin to train, since it lacks free disk space."""

    FILE = ".disk-shortage.json"
    needed: int = 0


def disk_need(
    job: Job, steps: int, saved: Collection[int], *, trained_weights: int, export_weights: int, spared: int = 0
) -> DiskNeed:
    """Returns the need of a run of `steps` that has checkpoints of the `saved` steps, `spared` of them never pruned.

    `export_weights` is the number of weights in one export of a full fine-tune. It is not used for an adapter.
    """
    every, done = job.train.checkpoint_every, max(saved, default=0)
    to_come = math.ceil(steps / every) - done // every if done < steps else 0
    # A new checkpoint is complete before the oldest is deleted. Those saved by `checkpoint_minutes` are not counted.
    added = max(0, min(job.train.keep_checkpoints + 1 + spared - len(saved), to_come))
    # The recommended checkpoint is kept beside the newest ones.
    added += bool(to_come > added and job.samples.prompts and job.samples.has_scorer)
    weight_bytes = 4 if job.output.precision == "fp32" else 2
    if job.method.is_full:
        model_bytes = export_weights * weight_bytes
    else:
        weight_bytes += 4 * (job.method.kind == "dora")  # It has a second file, in fp32.
        model_bytes = trained_weights * weight_bytes * (1 + min(to_come, ADAPTER_FILES_AHEAD))
    return DiskNeed(trained_weights * bytes_per_weight(job.train), added, model_bytes)


def weights_of_an_export(job: Job, family: FamilyEntry, *, denoiser: int, others: int) -> int:
    """Counts the weights in a full fine-tune's folder and single file. A flow family's file has only the denoiser."""
    return denoiser + others + job.output.single_file * (denoiser + others * (not family.flow))


def estimate_disk_need(workload: Workload, saved: Collection[int]) -> int:
    """Returns the bytes that a job waits for before it starts. It errs low, since the engine checks again."""
    job = workload.job
    encoders = workload.preparation.encoder_weights
    weights = weights_of_an_export(job, workload.family, denoiser=workload.denoiser.weights, others=encoders)
    trained = int(workload.trained_weights)
    return disk_need(job, workload.steps, saved, trained_weights=trained, export_weights=weights).total
