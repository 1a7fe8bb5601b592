"""Traces one component from its config, and returns its profile.

The model runs on fake tensors, which have shapes and no values, so a trace needs neither weights nor much memory.
As a process, it takes a family's name and the JSON of some components' settings by name, and prints their profiles.
"""

import inspect
import json
import os
import re
import resource
import sys
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import diffusers
import psutil
import torch
import transformers
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from tinct_core.config.job import Method, Model
from tinct_core.data.buckets import Crop, Size
from tinct_core.engine.model.adapters.targets import chosen_layers, weighted_layers
from tinct_core.engine.model.clip import CHUNK
from tinct_core.engine.model.family import Family, crop_conditioning, family_class
from tinct_core.engine.model.quantization import is_block_layer, kept_in_fp32
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.speed.layers import use_half_precision_norms
from tinct_core.engine.tasks.trace.recorder import BlockRecord, Recorder
from tinct_core.families.catalog import FAMILIES
from tinct_core.families.entry import Config, FamilyEntry
from tinct_core.models.profile import OUTSIDE, Attention, Block, Count, InputSize, Layer, Mode, Profile, Role
from tinct_core.models.profile_store import TRACED, TraceError
from tinct_core.system.settings import GIB

LATENT_HEIGHT = 16
SIZES = (InputSize(256, 32), InputSize(512, 32), InputSize(256, 64))
"""A size, and a step from it along each axis. Their tokens are multiples of 32, to which Z-Image pads."""
IRRELEVANT = re.compile(r"sample_size|pos_embed_max_size|axes_lens|upcast_attention|dropout|.*(eps|theta)")
"""The settings of a denoiser that fine-tunes change, but that leave its profile as it is."""
ENCODER_SIZES = re.compile(
    r"(hidden|intermediate|vocab)_size|(head|projection)_dim|d_\w+|num_(hidden_)?layers|num_\w*heads|feed_\w+"
)
"""The settings of a text encoder that decide its profile."""
MOST_REAL_WEIGHTS = 5_000_000
"""A model with no more weights than these runs faster on real tensors than on fake ones."""
MOST_MEMORY = 2 * GIB
"""What a process of its own may allocate for a trace, so that an absurd config cannot exhaust the host RAM."""
ANY_CROP = Crop(Size(1, 1), Size(1, 1), Size(1, 1), left=0, top=0, flipped=False)

Passes = Sequence[Mapping[str, BlockRecord]]
"""The records of a pass at each of the `SIZES`, by block."""


def default_settings(entry: FamilyEntry, component: str) -> dict[str, Any]:
    """Returns the settings that can change the component's profile, with their default values as JSON has them."""
    model_class = _model_class(entry, component)
    if component in entry.denoisers:
        parameters = inspect.signature(model_class).parameters
        defaults = {name: parameters[name].default for name in parameters if not IRRELEVANT.fullmatch(name)}
    else:
        config = model_class.config_class().get_text_config().to_dict()
        defaults = {name: value for name, value in config.items() if ENCODER_SIZES.fullmatch(name)}
    return dict(json.loads(json.dumps(defaults)))


def trace_component(entry: FamilyEntry, component: str, settings: Config) -> Profile:
    """Traces the denoiser or text encoder that has these settings, and its class's defaults for all others."""
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            return _profile(entry, component, settings)
    except Exception as error:  # The libraries check few settings, and fail in any way.
        raise TraceError(textwrap.shorten(f"{type(error).__name__}: {error}", 200)) from error


def _profile(entry: FamilyEntry, component: str, settings: Config) -> Profile:
    family = _family_with(entry, component, settings)
    model: Any = family.component(component)
    if component in entry.frozen_encoders:  # It runs only before training, and a vision tower never does.
        return Profile(weights=model.get_decoder().num_parameters())
    adapted = _family_with(entry, component, settings)
    _add_lora(adapted, component)
    weights = model.num_parameters()
    fake = FakeTensorMode(allow_non_fake_inputs=True) if weights > MOST_REAL_WEIGHTS else nullcontext()
    passes: dict[Mode, Passes] = {
        "lora half": _record(adapted, component, torch.bfloat16, fake),
        "lora fp32": _record(adapted, component, torch.float32, fake),
        "full half": _record(family, component, torch.bfloat16, fake),
        "full fp32": _record(family, component, torch.float32, fake),
    }

    roles = _roles(family, component)
    names = list(passes["full fp32"][0])
    if names == [OUTSIDE]:
        raise ValueError("it has no blocks")
    within: dict[str, list[Layer]] = {name: [] for name in names}
    for path, layer in weighted_layers(model):
        name = next((name for name in names if path.startswith(f"{name}.")), OUTSIDE)
        own_name = path.removeprefix(f"{name}.")
        tokens = _solve([blocks[name].tokens[own_name] for blocks in passes["full fp32"]])
        quantizable = isinstance(layer, nn.Linear) and is_block_layer(path)
        within[name].append(Layer(own_name, tuple(layer.weight.shape), roles.get(path, "other"), quantizable, tokens))
    kinds: list[Block] = []
    indices = {}
    for name in names:
        if (block := _block(name, within[name], passes)) not in kinds:
            kinds.append(block)
        indices[name] = kinds.index(block)
    return Profile(weights=weights, kinds=tuple(kinds), blocks=indices)


def _model_class(entry: FamilyEntry, component: str) -> Any:
    return getattr(diffusers if component in entry.denoisers else transformers, entry.components[component].class_name)


def _family_with(entry: FamilyEntry, component: str, settings: Config) -> Family:
    """Returns the family with that component alone, on the meta device."""
    model_class = _model_class(entry, component)
    with torch.device("meta"):
        if component in entry.denoisers:
            model = model_class(**settings)
        else:
            if "text_config" in model_class.config_class.sub_configs:  # It is a vision-language model.
                settings = {"text_config": dict(settings)}
            model = model_class(model_class.config_class(**settings))
    pipeline = SimpleNamespace(**dict.fromkeys(entry.components) | {component: model.eval()})
    return family_class(entry.name)(pipeline, Model(base=entry.example_base))


def _roles(family: Family, component: str) -> dict[str, Role]:
    """Gives each layer the role of the narrowest choice of targets that adapts it."""
    choices: dict[Role, Method] = {
        "convolution": Method(targets="all-linear", conv_rank=1),
        "feed-forward": Method(targets="all-linear"),
        "attention": Method(targets="attention"),
    }
    return {path: role for role, method in choices.items() for path in chosen_layers(family, component, method)}


def _add_lora(family: Family, component: str) -> None:
    method, model = Method(targets="all-linear"), family.component(component)
    targets = "|".join(map(re.escape, chosen_layers(family, component, method)))
    with torch.device("meta"):
        inject_adapter_in_model(LoraConfig(r=method.rank, target_modules=targets), model, low_cpu_mem_usage=True)
    fuse_adapters(model)


def _record(family: Family, component: str, dtype: torch.dtype, fake: AbstractContextManager[object]) -> Passes:
    """Runs the component at each of the `SIZES`, in this precision. Its weights and inputs are made within `fake`."""
    model, is_denoiser = family.component(component), component in family.entry.denoisers
    use_half_precision_norms(model)
    with fake:
        _give_weights(model, dtype)

    def text(name: str, shape: tuple[int, ...]) -> Tensor:
        # A mask is real, since `predict` may read its values.
        return torch.ones(1, *shape).bool() if name.endswith("mask") else example(*shape).to(dtype)

    def example(*shape: int) -> Tensor:
        with fake:
            return torch.zeros(1, *shape)

    @cache  # Sizes that the component does not tell apart are run once.
    def run(latent_pixels: int, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Mapping[str, BlockRecord]:
        recorder = Recorder(model)
        with recorder.recording(), torch.autocast("cpu", enabled=dtype != torch.float32, cache_enabled=False):
            if is_denoiser:
                latents = example(family.latent_channels, LATENT_HEIGHT, latent_pixels // LATENT_HEIGHT)
                conditioning = {name: text(name, shape) for name, shape in shapes} | crop_conditioning([ANY_CROP])
                family.predict(latents, torch.ones(1), conditioning)
            else:
                model(torch.zeros(1, CHUNK, dtype=torch.long))
        return recorder.blocks

    if not is_denoiser:
        return [run(0, ())] * len(SIZES)
    return [run(pixels, tuple(family.text_shapes(tokens).items())) for pixels, tokens in SIZES]


def _give_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Replaces weights and buffers with zeros on the CPU, where autocast works, in the formats of training."""
    in_fp32 = kept_in_fp32(model)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            is_fp32 = weight.requires_grad or id(weight) in in_fp32
            zeros = torch.zeros(weight.shape, dtype=torch.float32 if is_fp32 else dtype)
            setattr(module, name, nn.Parameter(zeros, weight.requires_grad))
        for name, table in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(table, Tensor) and table.is_meta:  # Some models keep their tables as plain attributes.
                setattr(module, name, torch.zeros(table.shape, dtype=table.dtype))


def _block(name: str, layers: Sequence[Layer], passes: Mapping[Mode, Passes]) -> Block:
    records = {mode: [blocks[name] for blocks in passes[mode]] for mode in passes}
    calls = zip(*(record.attention for record in records["full fp32"]), strict=True)
    return Block(
        layers=tuple(layers),
        attention=tuple(Attention(*map(_solve, zip(*call, strict=True))) for call in calls),
        activations={mode: _solve([record.activations for record in records[mode]]) for mode in records},
        inputs={mode: _solve([record.inputs for record in records[mode]]) for mode in records},
    )


def _solve(values: Sequence[int]) -> Count:
    """Returns the linear function that has these values at the `SIZES`."""
    first, more_pixels, more_tokens = SIZES
    per_pixel = (values[1] - values[0]) / (more_pixels.latent_pixels - first.latent_pixels)
    per_token = (values[2] - values[0]) / (more_tokens.caption_tokens - first.caption_tokens)
    return Count(values[0] - Count(0, per_pixel, per_token).at(first), per_pixel, per_token)


def trace_components(entry: FamilyEntry, settings: Mapping[str, Config]) -> dict[str, Profile]:
    """Traces each of these components, with a limit on the host RAM that their configs can make this process take."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError):  # A lower limit may be set already.
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MOST_MEMORY, before[1]))
    try:
        return {name: trace_component(entry, name, settings[name]) for name in settings}
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


if __name__ == "__main__":
    try:
        profiles = trace_components(FAMILIES[sys.argv[1]], json.loads(sys.argv[2]))
    except TraceError as error:
        sys.exit(str(error))
    print(TRACED.dump_json(profiles).decode(), flush=True)
    os._exit(0)  # Without the second that torch takes to shut down.
