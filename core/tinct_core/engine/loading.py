"""A model's files on this machine, and loading just the parts of it that a stage needs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL

from tinct_core.engine.families import FAMILIES
from tinct_core.engine.families.base import Family
from tinct_core.files import sha256
from tinct_core.job import Model
from tinct_core.models import Base, Source


@dataclass(frozen=True)
class ModelFiles:
    base: Base
    options: Model
    folder: Path
    vae_folder: Path | None

    @classmethod
    def fetch(cls, base: Base, options: Model) -> "ModelFiles":
        return cls(base, options, base.source.fetch("model.base"), base.vae.fetch("model.vae") if base.vae else None)

    def saved_at(self, folder: Path) -> "ModelFiles":
        """The same kind of model, as a whole pipeline in `folder`."""
        source = Source(location=str(folder), revision=None, variant=None, weights=[])
        base = self.base.model_copy(update={"source": source, "vae": None})
        return replace(self, base=base, folder=folder, vae_folder=None)

    def load(self, parts: Mapping[str, torch.dtype], device: torch.device | None = None) -> Family:
        """The stock pipeline with these parts, frozen and in these formats, and with no other weights."""
        family, entry = FAMILIES[self.base.family], self.base.entry
        given: dict[str, Any] = {part: None for part in entry.weighted_parts if part not in parts}
        if self.base.vae and "vae" in parts:
            given["vae"] = AutoencoderKL.from_pretrained(
                self.vae_folder, variant=self.base.vae.variant, use_safetensors=True, dtype=parts["vae"]
            )
        pipeline = family.pipeline_class.from_pretrained(
            self.folder,
            variant=self.base.source.variant,
            use_safetensors=True,
            dtype={**parts, "default": torch.float32},
            **family.without_extras,
            **given,
        )
        pipeline.set_progress_bar_config(disable=True)
        for part in parts:
            getattr(pipeline, part).requires_grad_(False).to(device)
        return family(pipeline, self.options)

    def fingerprint(self, parts: Iterable[str]) -> str:
        """A hash of these parts' weights and configs, whatever the model is called and wherever it lies."""
        index = json.loads((self.folder / "model_index.json").read_bytes())
        contents: list[object] = [(key, value) for key, value in sorted(index.items()) if isinstance(value, bool)]
        for part in parts:
            root, source, folder = self.folder, self.base.source, self.folder / part
            if part == "vae" and self.base.vae and self.vae_folder:
                root, source, folder = self.vae_folder, self.base.vae, self.vae_folder
            configs = [path for path in folder.iterdir() if path.suffix in (".json", ".txt")]
            weights = [root / name for name in source.weights if (root / name).parent == folder]
            contents.append([sha256(path) for path in sorted(configs + weights)])
        return hashlib.sha256(repr(contents).encode()).hexdigest()
