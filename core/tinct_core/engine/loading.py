"""A model's files on this machine, and loading just the parts of it that a stage needs."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler
from safetensors import safe_open

from tinct_core.engine.families import FAMILIES
from tinct_core.engine.families.base import Family
from tinct_core.errors import Failure
from tinct_core.files import sha256
from tinct_core.job import Model
from tinct_core.models import Base, Source

# These schedulers import scipy or torchsde. Training reads only the betas, which Euler shares.
NEED_OTHER_PACKAGES = ("LMSDiscreteScheduler", "DPMSolverSDEScheduler")


@dataclass(frozen=True)
class ModelFiles:
    base: Base
    options: Model
    folder: Path
    vae_folder: Path | None
    _hashes: dict[Path, str] = field(default_factory=dict)

    @classmethod
    def fetch(cls, base: Base, options: Model) -> "ModelFiles":
        return cls(base, options, base.source.fetch("model.base"), base.vae.fetch("model.vae") if base.vae else None)

    def saved_at(self, folder: Path) -> "ModelFiles":
        """The same kind of model, as a whole pipeline in `folder`."""
        weights = [path.relative_to(folder).as_posix() for path in folder.glob("*/*.safetensors")]
        source = Source(location=str(folder), revision=None, variant=None, weights=weights)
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
        scheduler = json.loads((self.folder / "scheduler" / "scheduler_config.json").read_bytes())
        if scheduler.get("_class_name") in NEED_OTHER_PACKAGES or scheduler.get("use_beta_sigmas"):
            given["scheduler"] = None
        pipeline = family.pipeline_class.from_pretrained(
            self.folder,
            variant=self.base.source.variant,
            use_safetensors=True,
            dtype={**parts, "default": torch.float32},
            **family.without_extras,
            **given,
        )
        if pipeline.scheduler is None:
            pipeline.scheduler = EulerDiscreteScheduler.from_config(scheduler, use_beta_sigmas=False)
        pipeline.set_progress_bar_config(disable=True)
        for part in parts:
            self._check_complete(part, getattr(pipeline, part))
            getattr(pipeline, part).requires_grad_(False).to(device)
        return family(pipeline, self.options)

    def _check_complete(self, part: str, module: torch.nn.Module) -> None:
        """The loaders fill in missing weights at random. Sizes are compared, since old files use other names."""
        needed = Counter(parameter.numel() for parameter in module.parameters())
        if missing := needed - Counter(size for size, _ in self.stored_tensors(part)):
            raise Failure(
                f"The {part} of {self.base.source.label} lacks {missing.total()} of its weights; get it anew."
            )

    def _files_of(self, part: str) -> tuple[Path, list[Path]]:
        """The part's folder, and its weights there."""
        root, source, folder = self.folder, self.base.source, self.folder / part
        if part == "vae" and self.base.vae and self.vae_folder:
            root, source, folder = self.vae_folder, self.base.vae, self.vae_folder
        return folder, [root / name for name in source.weights if (root / name).parent == folder]

    def stored_tensors(self, part: str) -> Iterator[tuple[int, str]]:
        """The size and the format of each, from the files' headers."""
        for path in self._files_of(part)[1]:
            with safe_open(path, "pt") as file:
                for tensor in map(file.get_slice, file.keys()):
                    yield math.prod(tensor.get_shape()), tensor.get_dtype()

    def stored_dtype(self, part: str) -> torch.dtype:
        """The format in which loading this part rounds and copies nothing."""
        formats = {name for _, name in self.stored_tensors(part) if "F" in name}
        return torch.float16 if formats == {"F16"} else torch.bfloat16 if formats == {"BF16"} else torch.float32

    def fingerprint(self, parts: Iterable[str] | None = None) -> str:
        """A hash of the weights and configs of these parts, or of all, wherever the model lies."""
        index, entry = json.loads((self.folder / "model_index.json").read_bytes()), self.base.entry
        contents: list[object] = [(key, value) for key, value in sorted(index.items()) if isinstance(value, bool)]
        for part in parts or [*entry.weighted_parts, *entry.tokenizers, "scheduler"]:
            folder, weights = self._files_of(part)
            files = sorted(weights + [path for path in folder.iterdir() if path.suffix in (".json", ".txt")])
            self._hashes.update({path: sha256(path) for path in files if path not in self._hashes})
            contents.append([self._hashes[path] for path in files])
        return hashlib.sha256(repr(contents).encode()).hexdigest()
