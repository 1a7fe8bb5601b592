"""What the engine asks of a model family. The family's stock pipeline is the specification of each answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from diffusers import DDPMScheduler
from torch import Tensor, nn

from tinct_core.data.buckets import Crop
from tinct_core.engine.objective import Diffusion
from tinct_core.job import Model, Train

Conditioning = dict[str, Tensor]
"""Encoded captions, under the names of the pipeline's own arguments."""


class Family(ABC):
    pipeline_class: ClassVar[Any]
    without_extras: ClassVar[Mapping[str, Any]]
    """Arguments of `from_pretrained` that leave out what training does not use."""
    targets: ClassVar[Mapping[str, str]]
    """For each `method.targets`, a pattern for the ends of the adapted layers' names."""

    def __init__(self, pipeline: Any, options: Model) -> None:
        self.pipeline, self.options = pipeline, options

    def part(self, name: str) -> nn.Module:
        module: nn.Module = getattr(self.pipeline, name)
        return module

    @abstractmethod
    def encode_text(self, captions: Sequence[str]) -> Conditioning:
        """The empty caption gives what the pipeline uses for an absent negative prompt."""

    @abstractmethod
    def predict(self, latents: Tensor, timesteps: Tensor, text: Conditioning, crops: Sequence[Crop]) -> Tensor:
        """What the pipeline would hand its scheduler."""

    @abstractmethod
    def unused_layers(self) -> list[str]:
        """Modules, as `part.path`, that never reach the prediction and so must not be trained."""

    @abstractmethod
    def adapter_key(self, part: str, layer: str) -> str:
        """The name under which diffusers, ComfyUI and A1111 all look for this layer's adapter."""

    def latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        """The shift and the scale that the pipeline takes out of latents before it decodes them."""
        return 0.0, self.pipeline.vae.config.scaling_factor

    def encode_images(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation of the normalised latents, for pixels in [-1, 1]."""
        posterior = self.pipeline.vae.encode(pixels).latent_dist
        shift, scale = self.latent_statistics()
        return (posterior.mean - shift) * scale, posterior.std * scale

    def decode_latents(self, latents: Tensor) -> Tensor:
        shift, scale = self.latent_statistics()
        pixels: Tensor = self.pipeline.vae.decode(latents / scale + shift).sample
        return pixels

    def objective(self, options: Train) -> Diffusion:
        scheduler = DDPMScheduler.from_config(self.pipeline.scheduler.config)
        velocity = scheduler.config.prediction_type == "v_prediction"
        alphas = tuple(scheduler.alphas_cumprod.tolist())
        return Diffusion(alphas, velocity, options.min_snr_gamma, options.noise_offset)
