"""Runs models on verification's fixed input: two captions of the run, and noise."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from tinct_core.config.values import Precision
from tinct_core.engine.data.cache import TextCache
from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.streaming import streamed_layers
from tinct_core.engine.model.family import Conditioning, Family, crop_conditioning, moved_to
from tinct_core.engine.model.training_module import cached_encoders
from tinct_core.engine.parallel.context import RankContext
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.runtime.outcome import FallbackLimits
from tinct_core.engine.runtime.peers import Peers
from tinct_core.engine.runtime.rng import generator, normal
from tinct_core.runs.run import Report

PROBE_SIDE = 16
"""The side of the latents. A UNet halves it three times, and needs 2 x 2 for all of a kernel to count."""
PROBE_TOKENS = 24
"""How many tokens of a caption the denoiser reads. Every token passes through the same weights."""
PROBE_TIMESTEPS = (200.0, 700.0)

Outputs = dict[str, Tensor]
"""The denoiser's "prediction" and the text encoders' outputs for the fixed input."""


class Probe:
    """Runs several models in turn, and reports progress at each layer: on a CPU, a large model's takes a minute."""

    def __init__(self, format: Format, models: int, advance: Callable[[float], None]) -> None:
        """The text encoders that the job leaves frozen run once, here, unless training left their outputs cached."""
        pictures = format.run.manifest.pictures
        self._pictures, self._device = (pictures[0], pictures[-1]), format.device.torch_device
        self._captions = [picture.caption for picture in self._pictures]
        self._advance, self._done, self._frozen_text = advance, 0, _cached_text(format, self._captions)
        frozen = [] if self._frozen_text else cached_encoders(format.run)
        self._models = models + bool(frozen)
        if frozen:
            family = format.ready(format.model.load(format.stored_dtypes(frozen)))
            with self._running(family):
                self._frozen_text = family.encode_text(self._captions)

    def __call__(self, family: Family) -> Outputs:
        """Runs a `ready` model. The text is returned too, or the denoiser's larger change would hide its own."""
        device = self._device
        latents = normal(generator("probe"), (2, family.latent_channels, PROBE_SIDE, PROBE_SIDE)).to(device)
        crops = moved_to(device, crop_conditioning([picture.crop() for picture in self._pictures]))
        with self._running(family):
            has_encoders = any(family.component(name) is not None for name in family.entry.text_encoders)
            text = moved_to(device, self._frozen_text) | (family.encode_text(self._captions) if has_encoders else {})
            timesteps = torch.tensor(PROBE_TIMESTEPS, device=device)
            prediction = family.predict(latents, timesteps, _first_tokens(text) | crops)
        return {name: tensor.cpu().double() for name, tensor in {"prediction": prediction, **text}.items()}

    @contextmanager
    def _running(self, family: Family) -> Iterator[None]:
        components = map(family.component, (*family.entry.text_encoders, *family.entry.denoisers))
        layers, calls = list(streamed_layers(nn.ModuleList(components))), itertools.count(1)

        def report(*_: object) -> None:
            self._advance((self._done + min(1, next(calls) / len(layers))) / self._models)

        with ExitStack() as hooks, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(report))
            yield
        self._done += 1
        self._advance(self._done / self._models)


def _cached_text(format: Format, captions: list[str]) -> Conditioning:
    """Returns the frozen encoders' outputs as training cached them, or nothing if they must be computed."""
    run, model = format.run, format.model
    if not model.cache or format.holds_frozen_encoders:  # The export's own must be compared with exact ones.
        return {}
    device = replace(format.device, precision=cast(Precision, run.read(Report).precision or format.device.precision))
    context = RankContext(run, model.cache, model, device, Peers(), Reporter(run, silent=True), FallbackLimits())
    try:
        text = TextCache(context, cached_encoders(run)).get(captions)
    except FileNotFoundError:
        return {}
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in text.items()}


def _first_tokens(text: Conditioning) -> Conditioning:
    """Cuts the tensors that have a token axis: [B, tokens, ...], and masks [B, tokens]."""
    has_tokens = {name for name, tensor in text.items() if tensor.ndim > 2 or name.endswith("mask")}
    return text | {name: text[name][:, :PROBE_TOKENS] for name in has_tokens}
