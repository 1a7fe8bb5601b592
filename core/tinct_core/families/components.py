"""The components of a pipeline, with one class for each role: denoiser, text encoder, VAE and scheduler.

Each carries its published config, which stands in for the config files that a single-file checkpoint lacks. A setting
that is left out has its library's default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from tinct_core.families.names import Renames

Config = Mapping[str, Any]
Naming = Literal["unet", "transformer", "vae", "wan_vae", "clip", "unprojected_clip", "open_clip", "t5", "qwen", "lora"]
"""The conventions by which single files name a component's tensors. Runs store these strings."""


class Identity(NamedTuple):
    """Tells a text encoder or a VAE from its twin: another model whose tensors have the same names and shapes.

    The patterns for names are matched against `words_of` a file's name and metadata.
    """

    stock: str = ""
    """A pattern for the whole name of the published file, without its number format."""
    named: str = ""
    """A pattern that the name or the metadata must match. Only a model with a twin needs one."""
    twin: str = ""
    """A pattern for the twin's name."""
    twin_serves: bool = False
    """Whether the twin works in this model's place, so that a job may name it."""
    mark: str = ""
    """A pattern for a tensor that this model has and its twin lacks."""
    twin_mark: str = ""
    """A pattern for a tensor that only the twin has."""
    bias: tuple[float, ...] = ()
    """A VAE's `quant_conv.bias`. Fine-tuned VAEs share it, since changing the encoder would change the latents."""
    twin_bias: tuple[float, ...] = ()


@dataclass(frozen=True)
class Component:
    """One component of a pipeline, as its makers published it."""

    class_name: str
    """Its class in diffusers or, for a text encoder, in transformers."""
    config: Config
    title: str = ""
    """What messages call it."""
    namings: tuple[Naming, ...] = ()
    """The conventions in which a file of its own may name its tensors."""
    identity: Identity = field(default_factory=Identity)

    def with_config(self, **settings: Any) -> Self:
        return replace(self, config={**self.config, **settings})


class HeaderSizes(NamedTuple):
    """The settings of a denoiser's config that its single file's header reveals. Each value names a setting."""

    blocks: Mapping[str, str] = {}
    """For each list of blocks, the setting that gives its length."""
    inputs: Mapping[str, str] = {}
    """For some weight matrices, the setting that gives their number of columns."""
    optional: Mapping[str, str] = {}
    """For some tensors, the setting that must be on for the model to have them."""


@dataclass(frozen=True, kw_only=True)
class Denoiser(Component):
    """The network that predicts the noise or the velocity, and that every job trains."""

    title: str = "denoiser"
    packing: int = 1
    """Its `in_channels` divided by the VAE's latent channels: 4 if the pipeline packs 2 x 2 patches into tokens."""
    header_sizes: HeaderSizes = field(default_factory=HeaderSizes)
    original_names: Renames = field(default_factory=dict)
    """Leads from diffusers' name for a layer to the name in its makers' code, which other trainers' LoRAs use."""
    original_keys: Renames = field(default_factory=dict)
    """Leads on from there to a single file's key, for the weights that no LoRA adapts. It is applied to whole keys."""
    flattened: str = ""
    """A pattern for the keys of tables that a single file stores as vectors."""
    scales: str = ""
    """A pattern for the norms whose weight its makers call `scale`. Files that were saved again may say `weight`."""

    def original_names_for(self, config: Config) -> Renames:
        """Returns `original_names` for a denoiser with this config. Only a UNet's depend on it."""
        return self.original_names


class Vocabulary(NamedTuple):
    """Where to find a tokenizer's vocabulary, which single files do not hold."""

    title: str
    model: Literal["byte pairs", "unigram"]
    sha256: str
    """The hash of its files, in the form in which `models.vocabularies` rewrites them."""
    in_comfyui: str
    """Its folder within a ComfyUI install."""
    repository: str
    """A Hub repository that has it and is not gated."""
    subfolder: str = ""


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Component):
    """A model that encodes captions, together with its tokenizer."""

    tokenizer: Config
    """Its tokenizer_config.json."""
    vocabulary: Vocabulary
    max_tokens: int
    """The most tokens of a caption that the pipeline passes on, counting special tokens and any chat template."""
    trainable: bool = False
    """Whether `method.text_encoder` trains it. Only the CLIPs can be trained."""


class Vae(Component):
    """The autoencoder between pixels and latents."""


class Scheduler(Component):
    """The pipeline's noise schedule and sampler. It has no weights."""


def flow_scheduler(**config: Any) -> Scheduler:
    return Scheduler("FlowMatchEulerDiscreteScheduler", config)
