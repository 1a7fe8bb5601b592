"""Optimizers, and the learning rate as a function of the step."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tinct_core.job import Train


def _adamw8bit(*groups: object, **options: object) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    optimizer: torch.optim.Optimizer = AdamW8bit(*groups, **options)
    return optimizer


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adamw8bit": _adamw8bit,
    "sgd": torch.optim.SGD,
}

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def part_of(parameter_name: str) -> str:
    return parameter_name.partition(".")[0]


def build_optimizer(options: Train, parameters: Mapping[str, Tensor]) -> torch.optim.Optimizer:
    """One group for each part of the model, in the parameters' order. Rates are set before each step."""
    groups = [
        {"part": part, "params": [parameters[name] for name in names]} for part, names in groupby(parameters, part_of)
    ]
    return OPTIMIZERS[options.optimizer](groups, lr=options.learning_rate, weight_decay=options.weight_decay)


def set_rates(optimizer: torch.optim.Optimizer, rates: Mapping[str, float]) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rates[group["part"]]


def restored_step(optimizer: torch.optim.Optimizer, stored: Tensor, parameter: Tensor) -> Tensor | int:
    """torch's fused optimizers count steps in a tensor beside the parameter, and bitsandbytes' in an int."""
    return stored.to(parameter.device, copy=True) if optimizer.defaults.get("fused") else int(stored)


def watch_gradients(optimizer: torch.optim.Optimizer, known: Iterable[str]) -> set[str]:
    """A set that gains each part once the optimizer gets a non-zero gradient for it, under any wrapper."""
    parts = set(known)

    def look(stepping: torch.optim.Optimizer, *_: object) -> None:
        for group in stepping.param_groups:
            gradients = (each.grad for each in group["params"] if each.grad is not None)
            own = (each.to_local() if isinstance(each, DTensor) else each for each in gradients)
            if group["part"] not in parts and any(each.any() for each in own):
                parts.add(group["part"])

    optimizer.register_step_pre_hook(look)
    return parts


def rate_factor(options: Train, step: int, steps: int) -> float:
    """The share of the peak rate that update `step` (from 1) uses. No update is wasted at a rate of zero."""
    if step <= options.warmup_steps:
        return step / options.warmup_steps
    return SCHEDULES[options.schedule]((step - 1 - options.warmup_steps) / (steps - options.warmup_steps))
