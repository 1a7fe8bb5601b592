"""What sd-scripts and diffusers share: methods, optimizers, schedules, sizes and lengths."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tinct_core.importers.draft import Carry, Draft, Handled, Lacking, Rule, each
from tinct_core.importers.hardware import SHARED
from tinct_core.importers.ledger import Fate, Scope, choice, location, number, positive, size, text, whole
from tinct_core.job import HUB_ID


class Optimizer(NamedTuple):
    name: str
    weight_decay: float
    """The default of the class that sd-scripts builds."""
    arguments: Mapping[str, Rule]
    """Its `optimizer_args`, beside weight_decay."""


class Schedule(NamedTuple):
    name: str
    warms_up: bool = True
    settings: Mapping[str, Rule] = {}
    """Those that only this schedule reads."""


FIXED_ADAM = "Tinct's AdamW has betas of 0.9 and 0.999, and an epsilon of 1e-8"
ADAM: dict[str, Rule] = {
    "betas": Lacking(FIXED_ADAM, off=((0.9, 0.999),)),
    "eps": Lacking(FIXED_ADAM, off=(1e-8,)),
    "amsgrad": Lacking("no AMSGrad"),
    **each("fused foreach is_paged", Handled("Tinct chooses the kernel")),
}

# All three by the source's name, in lower case.
METHODS: dict[str, dict[str, Any]] = {"lora": {"method.kind": "lora"}}
OPTIMIZERS = {
    **dict.fromkeys(("adamw", "pagedadamw", "pagedadamw32bit", "torch.optim.adamw"), Optimizer("adamw", 0.01, ADAM)),
    **dict.fromkeys(
        ("adamw8bit", "pagedadamw8bit", "bitsandbytes.optim.adamw8bit"), Optimizer("adamw8bit", 0.01, ADAM)
    ),
    **dict.fromkeys(("sgd", "torch.optim.sgd"), Optimizer("sgd", 0, each("momentum nesterov", Lacking("no momentum")))),
}
SCHEDULES = {
    "constant": Schedule("constant", warms_up=False),
    "constant_with_warmup": Schedule("constant"),
    "linear": Schedule("linear"),
    "cosine": Schedule("cosine"),
}

TRACKERS = choice({"tensorboard": ["tensorboard"], "wandb": ["wandb"], "all": ["tensorboard", "wandb"], "none": []})
RUN_FOLDER = Handled("everything is written to the run folder")
PREVIEWS = Handled("previews follow [samples], with Tinct's own seeds and the base's sampler")
SECRET = Handled("never copied; Tinct reads HF_TOKEN and WANDB_API_KEY from its environment")
RESUME = Lacking("another trainer's state cannot be resumed; name its weights in method.start_from or model.base")

COMMON: dict[str, Rule] = {
    **SHARED,
    "pretrained_model_name_or_path": Carry("model.base", location),
    "seed": Carry("seed", whole),
    "max_grad_norm": Carry("train.max_grad_norm", number),
    "noise_offset": Carry("train.noise_offset", number, off=(0,)),
    **each("output_dir logging_dir", RUN_FOLDER),
}


def carry_method(draft: Draft, name: str, scope: Scope, key: str) -> None:
    for option, value in (draft.look_up("method", name, METHODS, scope.find(key)) or {}).items():
        draft.put(option, value, scope, key)


def carry_optimizer(draft: Draft, name: str, scope: Scope, key: str) -> Optimizer | None:
    if optimizer := draft.look_up("optimizer", name, OPTIMIZERS, scope.find(key)):
        draft.put("train.optimizer", optimizer.name, scope, key)
    return optimizer


def carry_schedule(draft: Draft, scope: Scope, key: str = "lr_scheduler") -> bool:
    """Returns whether the schedule has a warm-up."""
    if schedule := draft.look_up("schedule", scope.get(key, text) or "", SCHEDULES, scope.find(key)):
        draft.put("train.schedule", schedule.name, scope, key)
        draft.carry(scope, schedule.settings)
    return bool(schedule and schedule.warms_up)


def carry_resolution(draft: Draft, option: str, scope: Scope) -> None:
    if given := scope.get("resolution", size):
        side = max(1, round(math.sqrt(math.prod(given)) / 32)) * 32
        draft.put(option, side, scope, "resolution")
        if given != (side, side):
            scope.mark("resolution", Fate.LOST, f"Tinct takes a square's side, in multiples of 32; {side} is nearest")


def carry_repository(draft: Draft, scope: Scope, key: str, *switches: str) -> None:
    repository = scope.get(key, text) or ""
    if HUB_ID.fullmatch(repository):
        draft.put("output.push_to", repository, scope, key, *switches, note="private, unless you set output.public")
    else:
        for name in (key, *switches):
            scope.mark(name, Fate.LOST, "nothing is pushed until you set output.push_to to OWNER/NAME")


def accumulation(scope: Scope) -> int:
    return scope.get("gradient_accumulation_steps", positive) or 1


def epoch_views(draft: Draft) -> int | None:
    """The pictures in one epoch, with their repeats, if all the folders are here to be counted."""
    total = 0
    for table in draft.data_tables():
        path = draft.options.get(f"{table}.path")
        if not (views := path and draft.sources.views(path, draft.options.get(f"{table}.repeats"))):
            return None
        total += views
    return total or None


def steps_in(draft: Draft, epochs: float) -> int | None:
    views = epoch_views(draft)
    return math.ceil(epochs * views / draft.options["train.batch_size"]) if views else None


def carry_interval(draft: Draft, option: str, scope: Scope, key: str) -> None:
    """For an interval in epochs, which Tinct counts in steps."""
    if (epochs := scope.get(key, number) or 0) <= 0:
        return
    if steps := steps_in(draft, epochs):
        draft.put(option, steps, scope, key)
    else:
        scope.mark(key, Fate.HANDLED, f"the pictures are not here to be counted, so {option} keeps its default")
