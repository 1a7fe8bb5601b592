"""Tiny random pipelines with the structure of the real ones, in one file for each family of the catalogue."""

from importlib import import_module

import tinct_core.engine  # noqa: F401 (without it first, diffusers has bitsandbytes ask the Hub for a kernel)

# isort: split
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

from tests.tiny.components import BETAS as BETAS
from tests.tiny.components import vae as vae
from tinct_core.engine.model.single_file import write_single_file
from tinct_core.families import catalog
from tinct_core.models.folder import Folder

FAMILIES = {name: import_module(f"{__name__}.{name.replace('-', '_')}").TINY for name in catalog.FAMILIES}
"""Each family's `TinyFamily`."""
DISTILLED = {tiny.distilled: name for name, tiny in FAMILIES.items() if tiny.distilled}
"""The family of each few-step base."""
REAL = {base: (name, size) for name, tiny in FAMILIES.items() for base, size in tiny.real.items()}
"""The family and the `RealSize` of each published flow denoiser."""


def pipeline(name):
    """Builds the pipeline of a family, or of one of `DISTILLED`, with weights from torch's global RNG."""
    return FAMILIES[DISTILLED[name]].pipeline(distilled=True) if name in DISTILLED else FAMILIES[name].pipeline()


def save(name, folder):
    torch.manual_seed(0)
    pipeline(name).save_pretrained(folder)
    return folder


def save_single_file(folder, path, dtype=torch.float32):
    """Saves the pipeline in `folder` as one checkpoint, for `model.base`. `folder` then serves as `model.parts`."""
    family = Folder("folder", str(folder)).family().name
    write_single_file(DiffusionPipeline.from_pretrained(folder, dtype=dtype), family, path)
    return path


def rewrite(source, path, without=(), extra=None, metadata=None):
    """Copies a .safetensors file, without the tensors whose names hold any of `without`, and with `extra` ones."""
    stored = load_file(source)
    tensors = {key: tensor.clone() for key, tensor in stored.items() if not any(text in key for text in without)}
    save_file(tensors | (extra or {}), path, metadata)
    return path
