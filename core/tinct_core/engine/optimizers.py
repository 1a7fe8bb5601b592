"""Optimizers, and the learning rate as a function of the step."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from tinct_core.job import Train

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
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


def rate_factor(options: Train, step: int, steps: int) -> float:
    """The share of the peak rate that update `step` (from 1) uses. No update is wasted at a rate of zero."""
    if step <= options.warmup_steps:
        return step / options.warmup_steps
    return SCHEDULES[options.schedule]((step - 1 - options.warmup_steps) / (steps - options.warmup_steps))
