"""What trains: an adapter on a frozen base, or the model's own weights."""

import re
from collections.abc import Collection, Iterator

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from tinct_core.engine.chance import generator
from tinct_core.engine.families.base import Family
from tinct_core.job import Job


def trains_base(job: Job) -> bool:
    return job.method.kind == "full"


def make_trainable(family: Family, job: Job, parts: Collection[str]) -> None:
    """Leaves `requires_grad` on exactly what the job trains. An adapter's weights are fp32, whatever the base's."""
    unused = tuple(f"{layer}." for layer in family.unused_layers())
    for part in parts:
        module = family.part(part)
        if trains_base(job):
            for name, parameter in module.named_parameters(prefix=part):
                parameter.requires_grad_(not name.startswith(unused))
        else:
            pattern = re.compile(rf".*\.({family.targets[job.method.targets]})")
            names = (name for name, _ in module.named_modules())
            layers = [name for name in names if pattern.fullmatch(name) and not f"{part}.{name}".startswith(unused)]
            _add_lora(module, part, layers, job)


def lora_layers(module: nn.Module) -> Iterator[tuple[str, LoraLayer]]:
    return ((name, layer) for name, layer in module.named_modules() if isinstance(layer, LoraLayer))


def _add_lora(module: nn.Module, part: str, layers: list[str], job: Job) -> None:
    config = LoraConfig(r=job.method.rank, lora_alpha=job.method.alpha, target_modules=layers)
    inject_adapter_in_model(config, module)
    for name, layer in lora_layers(module):
        # peft's own start comes from the global generator and is rounded to the base's format.
        down, bound = layer.lora_A.float().default.weight, layer.in_features**-0.5
        start = generator(job.seed, "adapter", part, name).uniform(-bound, bound, down.shape)
        down.data.copy_(torch.from_numpy(start))
        layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # Autocast would only cast the copy back.
