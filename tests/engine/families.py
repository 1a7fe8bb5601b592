"""Loading any family straight from its tiny pipeline, and finding the layers that an adapter gets."""

import functools
import re

import torch

from tests import tiny_flow
from tinct_core import catalog
from tinct_core.engine import families
from tinct_core.job import Model

FLOW_FAMILIES = list(tiny_flow.PIPELINES)


def entry_of(name):
    return catalog.FAMILIES[tiny_flow.DISTILLED.get(name, name)]


@functools.cache
def folder_of(bases, name):
    return tiny_flow.save(name, bases.folder / name) if entry_of(name).flow else bases(name)


def loader(bases, name):
    """Gives `load`, where `load("vae")` is the family with that part alone, and `load()` has them all."""
    entry, folder = entry_of(name), folder_of(bases, name)
    family = families.FAMILIES[entry.name]

    def load(*parts, dtype=torch.float32):
        absent = {part: None for part in entry.weighted_parts if parts and part not in parts}
        pipeline = family.pipeline_class.from_pretrained(folder, dtype=dtype, **family.without_extras, **absent)
        pipeline.set_progress_bar_config(disable=True)
        return family(pipeline, Model(base=str(folder)))

    torch.manual_seed(0)
    return load


def is_unused(family, name):
    return name.startswith(tuple(f"{layer}." for layer in family.unused_layers()))


def targeted(family, part, targets="all-linear"):
    pattern = re.compile(rf".*\.({family.targets[targets]})")
    layers = [name for name, _ in family.part(part).named_modules() if pattern.fullmatch(name)]
    return [layer for layer in layers if not is_unused(family, f"{part}.{layer}.")]
