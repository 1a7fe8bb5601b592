"""Finding a base or a VAE, in a folder or on the Hub, and learning what it is from its configs alone."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
from huggingface_hub import errors as hub_errors
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from tinct_core import hub
from tinct_core.catalog import FAMILIES, FamilyEntry
from tinct_core.errors import Refusal
from tinct_core.job import HUB_ID, Model

CONFIG_PATTERNS = ["model_index.json", "*config.json", "tokenizer*/*", "*.safetensors.index*.json"]
WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(\.(?P<variant>fp16))?(-\d+-of-\d+)?\.safetensors")
SCALING_OF_SD_VAE = 0.18215


class Source(BaseModel):
    """A diffusers folder, and the files of it that training needs."""

    location: str
    revision: str | None
    """The Hub commit, so that a resumed run gets the same weights. None for a local folder."""
    variant: str | None
    weights: list[str]

    @property
    def label(self) -> str:
        """Its name in exported files, which must not show the server's paths."""
        return self.location if self.revision else Path(self.location).name

    def fetch(self, field: str) -> Path:
        if self.revision is None:
            return Path(self.location)
        return hub.snapshot(field, self.location, [*CONFIG_PATTERNS, *self.weights], self.revision)


class Base(BaseModel):
    source: Source
    vae: Source | None
    family: str
    prediction: Literal["epsilon", "v_prediction"]
    resolution: int
    text_layers: int

    @property
    def entry(self) -> FamilyEntry:
        return FAMILIES[self.family]

    def tokenizer_folder(self, name: str) -> Path:
        source = self.source
        return (
            hub.snapshot("model.base", source.location, CONFIG_PATTERNS, source.revision)
            if source.revision
            else Path(source.location)
        ) / name


class _Folder:
    """A model's configs on disk, and the names of all its files, downloaded or not."""

    def __init__(self, field: str, location: str) -> None:
        self.field, self.location = field, location
        self.revision: str | None = None
        if location.endswith((".safetensors", ".ckpt", ".pt", ".bin")):
            raise self.refusal("is a single file; give a diffusers folder or a Hub id")
        if Path(location).is_absolute():
            self.path = Path(location)
            if not self.path.is_dir():
                raise self.refusal("is not a folder; give a diffusers folder or a Hub id such as owner/name")
        elif HUB_ID.fullmatch(location):
            self.path = hub.snapshot(field, location, CONFIG_PATTERNS)
            self.revision = self.path.name
        else:
            raise self.refusal("is neither a Hub id such as owner/name nor an absolute path")

    def refusal(self, cause: str) -> Refusal:
        return Refusal.of(self.field, f"{self.location} {cause}")

    def config(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise self.refusal(f"has no readable {name}, so it is not a whole diffusers folder") from None

    def source(self, parts: Sequence[str]) -> Source:
        """Takes the full-precision weights, unless some part comes in fp16 alone."""
        files = self._files()
        found = [_weights_by_variant(files, part) for part in parts]
        for part, variants in zip(parts, found, strict=True):
            if not variants:
                raise self.refusal(
                    f"has no .safetensors weights for {part or 'the VAE'}. Tinct does not load .bin or .ckpt "
                    "files, since a pickle can run code; save the model with diffusers' save_pretrained"
                )
        variant = None if all(None in variants for variants in found) else "fp16"
        weights = [name for variants in found for name in variants.get(variant) or variants[None]]
        if self.revision is None:
            for name in weights:
                self._check_whole(name)
        return Source(location=self.location, revision=self.revision, variant=variant, weights=weights)

    def _files(self) -> list[str]:
        if self.revision:
            try:
                tree = huggingface_hub.get_cached_repo_tree(self.location, revision=self.revision)
                return [file.path for file in tree]
            except hub_errors.CachedRepoTreeNotFoundError:
                pass  # Offline, with a cache that an older client wrote.
        return [path.relative_to(self.path).as_posix() for glob in ("*", "*/*") for path in self.path.glob(glob)]

    def _check_whole(self, name: str) -> None:
        try:
            with safe_open(self.path / name, "numpy"):
                pass
        except (SafetensorError, OSError):
            raise self.refusal(f"has a cut-off or damaged {name}; download it again") from None


def _weights_by_variant(files: Sequence[str], part: str) -> dict[str | None, list[str]]:
    variants: dict[str | None, list[str]] = {}
    for file in sorted(files):
        folder, _, name = file.rpartition("/")
        if folder == part and (match := WEIGHTS.fullmatch(name)):
            variants.setdefault(match["variant"], []).append(file)
    return variants


def inspect_base(model: Model) -> tuple[Base, list[str]]:
    """What the base is, and warnings about it. Downloads no weights."""
    folder = _Folder("model.base", model.base)
    entry = _detect_family(folder)
    denoiser = folder.config(f"{entry.denoiser}/config.json")
    for tokenizer in entry.tokenizers:
        folder.config(f"{tokenizer}/tokenizer_config.json")
        # Without these transformers makes an empty tokenizer, which reads every caption the same.
        files = {path.name for path in (folder.path / tokenizer).iterdir()}
        if "tokenizer.json" not in files and not {"vocab.json", "merges.txt"} <= files:
            raise folder.refusal(f"has no vocabulary in {tokenizer}/; copy or download the whole folder again")

    vae_folder, vae = folder, folder.config("vae/config.json")
    warnings = []
    if model.vae:
        own_scaling = vae.get("scaling_factor", SCALING_OF_SD_VAE)
        vae_folder = _Folder("model.vae", model.vae)
        vae = vae_folder.config("config.json")
        if vae.get("_class_name") != "AutoencoderKL":
            raise vae_folder.refusal("is not an AutoencoderKL")
        if (scaling := vae.get("scaling_factor", SCALING_OF_SD_VAE)) != own_scaling:
            warnings.append(
                f"model.vae scales latents by {scaling} and the base's own VAE by {own_scaling}; "
                f"check that it was made for {entry.title}."
            )
    takes, gives = denoiser.get("in_channels", 4), vae.get("latent_channels", 4)
    if takes != gives:
        raise vae_folder.refusal(
            f"does not fit: the denoiser takes {takes} channels and the VAE gives {gives}. "
            "Use a text-to-image base (not one for inpainting) with a VAE of its family"
        )

    base = Base(
        source=folder.source([part for part in entry.weighted_parts if part != "vae" or not model.vae]),
        vae=vae_folder.source([""]) if model.vae else None,
        family=entry.name,
        prediction=_prediction(folder),
        resolution=_native_resolution(denoiser),
        text_layers=folder.config("text_encoder/config.json").get("num_hidden_layers", 12),
    )
    return base, warnings


def _detect_family(folder: _Folder) -> FamilyEntry:
    index = folder.config("model_index.json")
    for entry in FAMILIES.values():
        if index.get("_class_name") == entry.pipeline and entry.matches(folder.config(f"{entry.denoiser}/config.json")):
            for part in (*entry.weighted_parts, *entry.tokenizers, "scheduler"):
                if (index.get(part) or [None])[0] not in ("diffusers", "transformers"):
                    raise folder.refusal(f"has no stock {part}, and Tinct runs no code that comes with a model")
            return entry
    known = ", ".join(entry.title for entry in FAMILIES.values())
    raise folder.refusal(f"is a {index.get('_class_name')}; Tinct trains {known}")


def _prediction(folder: _Folder) -> Literal["epsilon", "v_prediction"]:
    scheduler = folder.config("scheduler/scheduler_config.json")
    prediction = scheduler.get("prediction_type", "epsilon")
    if "beta_schedule" not in scheduler or prediction not in ("epsilon", "v_prediction"):
        raise folder.refusal(
            f"has a {scheduler.get('_class_name')} that predicts {prediction}; "
            "Tinct trains epsilon and v-prediction on a beta schedule"
        )
    return "epsilon" if prediction == "epsilon" else "v_prediction"


def _native_resolution(denoiser: Mapping[str, Any]) -> int:
    size = denoiser.get("sample_size")
    pixels = 8 * size if isinstance(size, int) else 512
    # Early conversions of SD 1 wrongly say 256 px; its pipeline corrects them too.
    least = 512 if denoiser.get("cross_attention_dim") == 768 else 64
    return max(least, pixels // 32 * 32)
