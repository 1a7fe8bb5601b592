"""What the planner tells the user of a job before it runs, and what it settles for good."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import BaseModel

from tinct_core.job import Hardware
from tinct_core.jobfile import changed_job
from tinct_core.planning.cards import UNKNOWN_GPU_RATE, Card
from tinct_core.planning.planner import Option, Planner
from tinct_core.planning.setup import Footprint, Setup
from tinct_core.planning.workload import Workload
from tinct_core.settings import GIB
from tinct_core.wording import counted, duration_in_words

ANY_GPU = Card(name="GPU", is_gpu=True, has_bf16=True, memory=1, host_memory=1, rate=UNKNOWN_GPU_RATE)


class Forecast(BaseModel):
    device: str
    device_memory: int
    fits: bool
    setup: Setup
    """Where nothing fits, the one that comes closest."""
    memory: Footprint
    seconds_a_step: float
    reasons: list[str]


def changed(workload: Workload, **tables: dict[str, object]) -> Workload:
    return replace(workload, job=changed_job(workload.job, tables))


def _left_at_auto(workload: Workload) -> Workload:
    job = workload.job
    hardware = Hardware(devices=job.hardware.devices, machines=job.hardware.machines)
    return replace(workload, job=job.model_copy(update={"hardware": hardware}))


def best_planner(workload: Workload, cards: Sequence[Card]) -> Planner:
    """For the card on which the job fits and is the fastest. A CPU counts only where there is no GPU."""
    planners = [Planner(workload, card) for card in {each for each in cards if each.is_gpu} or set(cards)]
    return min(planners, key=lambda each: (0, each.choose().seconds_a_step) if _fits(each) else (1, -each.card.memory))


def _fits(planner: Planner) -> bool:
    return planner.fits(planner.choose())


def least_quantisation(workload: Workload, cards: Sequence[Card]) -> str | None:
    """For `auto`. None if the job fits without, or not even with the coarsest.

    The job's own `[hardware]` values are left aside, or they would change what is learned.
    """
    workload = _left_at_auto(workload)
    if workload.trains_whole or _fits(best_planner(workload, cards)):
        return None
    tried = ((each, changed(workload, model={"quantize": each})) for each in ("int8", "nf4"))
    return next((name for name, each in tried if _fits(best_planner(each, cards))), None)


def footprints(workload: Workload) -> tuple[Footprint, ...]:
    """For placement: from the fastest, each that needs clearly less of a GPU or of its host than all before it."""
    kept: list[Footprint] = []
    for _, new, _ in Planner(workload, ANY_GPU).options:
        if all(new.device < 0.9 * old.device or new.host < 0.9 * old.host for old in kept):
            kept.append(new)
    return tuple(kept)


def forecast(workload: Workload, cards: Sequence[Card]) -> Forecast:
    planner = best_planner(workload, cards)
    option = planner.choose()
    return Forecast(
        device=planner.card.name,
        device_memory=planner.card.memory,
        fits=planner.fits(option),
        setup=option.setup,
        memory=option.footprint,
        seconds_a_step=round(option.seconds_a_step, 3),
        reasons=list(explain(planner, option)),
    )


def explain(planner: Planner, option: Option) -> Iterator[str]:
    card, (setup, needed, seconds), workload = planner.card, option, planner.workload
    if not planner.fits(option):
        yield _why_not(planner, needed)
        return
    yield (
        f"On the {card.name} it runs {describe(setup, workload)}. That takes about {_gib(needed.device)} of "
        f"{_gib(card.memory)}, and very roughly {duration_in_words(seconds * workload.steps)} of training."
    )
    fastest = planner.options[0]
    if fastest.setup == setup:
        yield "That is the fastest way that the job allows."
    else:
        yield f"That is the fastest way that fits; the fastest of all would take {_gib(fastest.footprint.device)}."


def describe(setup: Setup, workload: Workload) -> str:
    blocks, recomputed = len(workload.recomputable), setup.recomputed_blocks
    parts = [
        f"in {setup.precision}",
        f"{counted(setup.micro_batch, 'picture')} at a time",
        f"under {setup.strategy}" * (setup.strategy != "single"),
        f"recomputing {'all' if recomputed == blocks else f'{recomputed} of {blocks}'} blocks" * bool(recomputed),
        "with the optimizer in host memory" * setup.offload,
        f"with {setup.base_on_host:.0%} of the base in host memory" * bool(setup.base_on_host),
        "compiled" * setup.compile,
        "as CUDA graphs" * setup.cuda_graphs,
    ]
    return ", ".join(filter(None, parts))


def _why_not(planner: Planner, needed: Footprint) -> str:
    card = planner.card
    host = f" and {_gib(needed.host)} of its host's {_gib(card.host_memory)}" * card.is_gpu
    ways = [way for way, workload in _remedies(planner.workload, card) if _fits(Planner(workload, card))]
    remedy = f"It would fit with {', or with '.join(ways)}" if ways else "Use a smaller base, or a larger machine"
    return (
        f"The job is not expected to fit the {card.name}: at best it takes about {_gib(needed.device)} of "
        f"{_gib(card.memory)}{host}, and a tenth must stay free. {remedy}."
    )


def _remedies(workload: Workload, card: Card) -> Iterator[tuple[str, Workload]]:
    job = workload.job
    workload = _left_at_auto(workload)
    if _fits(Planner(workload, card)):
        yield "the other [hardware] values left at auto", workload
        return
    if workload.trains_whole:
        yield 'method.kind = "lora"', changed(workload, method={"kind": "lora"})
        yield 'train.optimizer = "adafactor"', changed(workload, train={"optimizer": "adafactor"})
    else:
        yield 'model.quantize = "nf4"', changed(workload, model={"quantize": "nf4"})
    smaller = (replace(workload, pixels=side**2) for side in (1024, 768, 512) if side**2 < workload.pixels)
    if found := next((each for each in smaller if _fits(Planner(each, card))), None):
        yield f"train.resolution = {round(found.pixels**0.5)}", found
    more = (changed(workload, hardware={"devices": count}) for count in (2, 4, 8) if count > job.hardware.devices)
    if card.is_gpu and (found := next((each for each in more if _fits(Planner(each, card))), None)):
        yield f"hardware.devices = {found.job.hardware.devices}", found


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
