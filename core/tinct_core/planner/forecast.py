"""The forecast that a user sees before a job runs: its execution plan, memory and time, or what would make it fit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from pydantic import BaseModel

from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.planner.devices import UNKNOWN_GPU_RATE, DeviceSpec
from tinct_core.planner.execution_plan import ExecutionPlan, Footprint
from tinct_core.planner.search import Candidate, Planner, best_planner
from tinct_core.planner.stage_memory import MemoryStage, StageMemory
from tinct_core.planner.timeline import Stage, Timeline
from tinct_core.planner.workload import Workload
from tinct_core.system.settings import GIB
from tinct_core.system.wording import counted, duration_in_words

ANY_GPU = DeviceSpec(name="GPU", is_gpu=True, has_bf16=True, memory=1, host_memory=1, rate=UNKNOWN_GPU_RATE)


class Forecast(BaseModel):
    """What is predicted of a job on the best of the devices that it may get."""

    device: str
    device_memory: int
    fits: bool
    setup: ExecutionPlan
    """The fastest execution plan that fits or, if none does, the one that comes closest."""
    memory: Footprint
    """The peak of a training step."""
    memory_by_stage: dict[MemoryStage, Footprint] = {}
    """The peak of each stage, in the fastest of its ways that fits."""
    seconds_a_step: float
    seconds_in_all: float
    """The time of the whole job, apart from downloads and waiting in the queue."""
    stages: dict[Stage, float]
    """Those seconds, by stage."""
    reasons: list[str]


def footprints(*workloads: Workload) -> tuple[Footprint, ...]:
    """Returns the footprints by which the queue places a job, from the fastest plan's.

    It leaves out any that does not need clearly less VRAM or host RAM than each one before it.
    """
    distinct: list[Footprint] = []
    for workload in workloads:
        for _, new, _ in Planner(workload, ANY_GPU).candidates:
            if all(new.device < 0.9 * old.device or new.host < 0.9 * old.host for old in distinct):
                distinct.append(new)
    return tuple(distinct)


def forecast(workload: Workload, device_specs: Sequence[DeviceSpec]) -> Forecast:
    planner = best_planner(workload, device_specs)
    best = planner.best
    stages = Timeline(planner, best.plan).stages()
    return Forecast(
        device=planner.device_spec.name,
        device_memory=planner.device_spec.memory,
        fits=planner.has_room,
        setup=best.plan,
        memory=best.footprint,
        memory_by_stage={stage: way.footprint for stage, way in StageMemory(planner, best.plan).stages().items()},
        seconds_a_step=round(best.step_seconds, 3),
        seconds_in_all=round(sum(stages.values()), 1),
        stages={stage: round(seconds, 1) for stage, seconds in stages.items()},
        reasons=list(explain(planner, best)),
    )


def explain(planner: Planner, candidate: Candidate) -> Iterator[str]:
    """Yields sentences on how the job runs and how long it takes, or on why it does not fit."""
    device_spec, workload = planner.device_spec, planner.workload
    plan, needed, _ = candidate
    if not planner.fits(candidate):
        yield _why_not(planner, needed)
        return
    yield (
        f"On the {device_spec.name} it runs {describe(plan, workload)}. That takes about {_gib(needed.device)} of "
        f"{_gib(device_spec.memory)}."
    )
    fastest = planner.candidates[0]
    if fastest.plan == plan:
        yield "That is the fastest way that the job allows."
    else:
        yield f"That is the fastest way that fits; the fastest of all would take {_gib(fastest.footprint.device)}."
    if plan.fused_backward and workload.job.train.max_grad_norm and plan.precision != "fp16":
        yield "Each step runs twice, once to measure the gradient for clipping. train.max_grad_norm = 0 spares that."
    yield from _other_stages(planner, plan)
    stages = Timeline(planner, plan).stages()
    longest = [f"{stage} {duration_in_words(seconds)}" for stage, seconds in stages.items() if seconds >= 30]
    by_stage = f": {', '.join(longest)}" * bool(longest)
    yield f"The whole job takes very roughly {duration_in_words(sum(stages.values()))}{by_stage}."


def _other_stages(planner: Planner, plan: ExecutionPlan) -> Iterator[str]:
    """Yields sentences on the memory of the stages other than training, and on how each is made to fit."""
    memory = StageMemory(planner, plan)
    ways = {stage: way for stage, way in memory.stages().items() if stage != "training"}
    sizes = [f"{stage} {_gib(need.device)}" + f" ({words})" * bool(words) for stage, (need, words) in ways.items()]
    host = max(way.footprint.host for way in ways.values())
    on_host = f", and at most {_gib(host)} of the host's" * planner.device_spec.is_gpu
    yield f"The other stages take about: {', '.join(sizes)}{on_host}."
    if too_large := [stage for stage, way in ways.items() if not memory.fits(way)]:
        yield f"Even so, these may not fit: {', '.join(too_large)}."


def describe(plan: ExecutionPlan, workload: Workload) -> str:
    """Puts a plan into words that can follow "it runs"."""
    blocks, checkpointed = len(workload.checkpointable_blocks), plan.recomputed_blocks
    share = "all" if checkpointed == blocks else f"{checkpointed} of {blocks}"
    phrases = [
        f"in {plan.precision}",
        f"{counted(plan.micro_batch, 'picture')} at a time",
        f"under {plan.strategy}" * (plan.strategy != "single"),
        f"with gradient checkpointing on {share} blocks" * bool(checkpointed),
        "with the optimizer in host memory" * plan.offload,
        f"with {plan.base_on_host:.0%} of the base in host memory" * bool(plan.base_on_host),
        "with the base kept as its file has it" * plan.keeps_packed,
        "with the optimizer's step in the backward pass" * plan.fused_backward,
        "compiled" * plan.compile,
        "as CUDA graphs" * plan.cuda_graphs,
    ]
    return ", ".join(filter(None, phrases))


def _why_not(planner: Planner, needed: Footprint) -> str:
    device_spec = planner.device_spec
    host = f" and {_gib(needed.host)} of its host's {_gib(device_spec.host_memory)}" * device_spec.is_gpu
    ways = list(_remedies(planner.workload, device_spec))
    remedy = f"It would fit with {', or with '.join(ways)}" if ways else "Use a smaller base, or a larger machine"
    return (
        f"The job is not expected to fit the {device_spec.name}: at best it takes about {_gib(needed.device)} of "
        f"{_gib(device_spec.memory)}{host}, and a tenth must stay free. {remedy}."
    )


def _remedies(workload: Workload, device_spec: DeviceSpec) -> Iterator[str]:
    """Yields the changes to the job, each of which would make it fit. Of each kind it gives the mildest."""

    def first_to_fit(changes: Mapping[str, Workload]) -> list[str]:
        return list(islice((words for words, changed in changes.items() if Planner(changed, device_spec).has_room), 1))

    devices = workload.job.hardware.devices
    workload = workload.left_at_auto()
    if at_auto := first_to_fit({"the other [hardware] values left at auto": workload}):
        yield from at_auto
        return
    if workload.is_full_fine_tune:
        yield from first_to_fit({'method.kind = "lora"': workload.changed(method={"kind": "lora"})})
        in_bf16 = workload.changed(train={"weights": "bf16"})
        changes = {'train.weights = "bf16"': in_bf16} if OPTIMIZERS[workload.job.train.optimizer].per_tensor else {}
        for words, start in (("", workload), (" and bf16 weights", in_bf16)):
            changes[f'train.optimizer = "adafactor"{words}'] = start.changed(train={"optimizer": "adafactor"})
        yield from first_to_fit(changes)
    else:
        yield from first_to_fit({'model.quantize = "nf4"': workload.changed(model={"quantize": "nf4"})})
    sides = [side for side in (1024, 768, 512) if side**2 < workload.pixels]
    yield from first_to_fit({f"train.resolution = {side}": replace(workload, pixels=side**2) for side in sides})
    counts = [count for count in (2, 4, 8) if count > devices and device_spec.is_gpu]
    yield from first_to_fit({f"hardware.devices = {n}": workload.changed(hardware={"devices": n}) for n in counts})


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
