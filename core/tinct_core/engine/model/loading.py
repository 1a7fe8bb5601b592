"""`ModelFiles`: a base model's files on this machine, from which each stage loads only the components that it needs."""

import hashlib
import importlib
import json
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from tinct_core.config.job import Model
from tinct_core.engine.model import schedulers
from tinct_core.engine.model.checkpoint_conversion import without_vision_weights
from tinct_core.engine.model.family import Family, family_class
from tinct_core.engine.model.inference_setup import fits, prepare_for_inference, size_for_inference
from tinct_core.engine.model.single_file import empty_module, fill_from_file
from tinct_core.models import Base, Source
from tinct_core.models.header import read_tensor_infos, weights_as_loaded
from tinct_core.runs.run import BaseFingerprint, Run
from tinct_core.system.caches import cached_sha256
from tinct_core.system.errors import Failure, Refusal
from tinct_core.system.files import sha256


@dataclass(frozen=True)
class ModelFiles:
    """A base model whose files have been downloaded. It loads their weights, and hashes them."""

    base: Base
    options: Model
    paths: Mapping[str, Path]
    """The path of each of `base.sources` on this machine."""
    cache: Path | None = None
    """The folder in which the hashes of its files are kept between jobs."""
    _hashes: dict[Path, str] = field(default_factory=dict)
    _hashing: "dict[Path, threading.Lock]" = field(default_factory=dict)

    @classmethod
    def fetch(cls, base: Base, options: Model, cache: Path | None = None) -> "ModelFiles":
        """Downloads whatever files of the base are not on this machine yet."""
        return cls(base, options, {name: source.fetch(name) for name, source in base.sources.items()}, cache)

    @property
    def folder(self) -> Path:
        """The diffusers folder with the configs and tokenizers. For a single-file base it may hold no weights."""
        return self.paths[self.base.folder_field]

    @property
    def is_pinned(self) -> bool:
        """Whether all of its files come from fixed commits on the Hub, and so cannot change."""
        return all(source.revision for source in self.base.sources.values())

    def saved_at(self, folder: Path) -> "ModelFiles":
        """Returns the files of an exported copy of this model, which is a whole pipeline in `folder`."""
        weights = [path.relative_to(folder).as_posix() for path in folder.glob("*/*.safetensors")]
        source = Source(location=str(folder), revision=None, weights=weights)
        base = self.base.model_copy(update={"source": source, "parts": None, "vae": None, "text_encoders": {}})
        return replace(self, base=base, paths={"model.base": folder})

    def load(self, components: Mapping[str, torch.dtype], device: torch.device | None = None) -> Family:
        """Loads the stock pipeline with only these components, frozen and in these dtypes."""
        base, family = self.base, family_class(self.base.family)
        preloaded: dict[str, Any] = {name: None for name in base.entry.weighted_components if name not in components}
        for component, dtype in components.items():
            source, path = self._origin(component)
            if source.is_file:
                preloaded[component] = self._from_file(component, dtype)
            elif source is base.vae:
                load_vae = getattr(diffusers, base.entry.vae).from_pretrained
                preloaded[component] = load_vae(path, variant=source.variant, use_safetensors=True, dtype=dtype)
        scheduler = self._scheduler_config()
        if schedulers.needs_other_packages(scheduler):
            preloaded["scheduler"] = None
        pipeline = family.pipeline_class.from_pretrained(
            self.folder,
            variant=base.sources[base.folder_field].variant,
            use_safetensors=True,
            dtype={**components, "default": torch.float32},
            **family.without_extras,
            **preloaded,
        )
        pipeline.scheduler = schedulers.scheduler_for(base, scheduler, pipeline.scheduler)
        pipeline.set_progress_bar_config(disable=True)
        for component in components:
            if not self._origin(component)[0].is_file:
                self._check_complete(component, getattr(pipeline, component))
            getattr(pipeline, component).requires_grad_(False).to(device)
        return family(pipeline, self.options)

    def load_for_inference(self, components: Iterable[str], device: torch.device, dtype: torch.dtype) -> Family:
        """Loads these components for sampling, with the denoisers quantized as in training.

        If they do not all fit on the device, they are offloaded to host RAM.
        """
        stored = {name: self.stored_dtype(name) for name in components}
        quantize = dict.fromkeys(stored, "none") | dict.fromkeys(self.base.entry.denoisers, self.options.quantize)
        family = self.load(stored)
        size = sum(size_for_inference(family.component(name), dtype, quantize[name]) for name in stored)
        on_host = not fits(size, device)
        for name in stored:
            if name == "vae":
                family.component(name).float()
            else:
                prepare_for_inference(family.component(name), device, dtype, quantize[name], on_host=on_host)
        return family

    def empty(self, component: str) -> Any:
        """Builds a component from its config, with its weights on the meta device."""
        library, name = self._index()[component]
        config = json.loads(self.config_file(component).read_bytes())
        if (location := self._origin(component)[0].places.get(component)) and location.naming == "qwen":
            config = without_vision_weights(config)
        return empty_module(getattr(importlib.import_module(library), name), config)

    def _from_file(self, component: str, dtype: torch.dtype) -> torch.nn.Module:
        source, path = self._origin(component)
        module: torch.nn.Module = self.empty(component)
        if wrong := fill_from_file(module, path, source.places[component], dtype):
            raise Failure(
                f"The {component} of {source.label} lacks {len(wrong)} of its weights or has them in another shape, "
                f"such as {wrong[0]}; download it again, or check model.parts."
            )
        return module

    def _check_complete(self, component: str, module: torch.nn.Module) -> None:
        """Fails if the component's files lack weights, which the stock loaders would fill in at random.

        It compares sizes and not names, since old files use other names.
        """
        needed = Counter(parameter.numel() for parameter in module.parameters())
        if missing := needed - Counter(size for size, _ in self.stored_tensors(component)):
            label = self._origin(component)[0].label
            raise Failure(f"The {component} of {label} lacks {missing.total()} of its weights; download it again.")

    def _index(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "model_index.json").read_bytes()))

    def _scheduler_config(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "scheduler" / "scheduler_config.json").read_bytes()))

    def scheduler_changes(self) -> dict[str, Any]:
        """Returns the settings in which the scheduler in use differs from the stored one."""
        return schedulers.overrides(self.base, self._scheduler_config())

    def _origin(self, component: str) -> tuple[Source, Path]:
        """Returns the source that a component comes from, and that source's path on this machine."""
        name = self.base.field_of(component)
        return self.base.sources[name], self.paths[name]

    def _files_of(self, component: str) -> tuple[Path, list[Path]]:
        """Returns the folder that has a component's config, and the files of its weights."""
        source, path = self._origin(component)
        if source.is_file:
            return self.folder / component, [path]
        folder = path if source is self.base.vae else path / component
        return folder, [path / name for name in source.weights if (path / name).parent == folder]

    def weight_files(self, component: str) -> list[Path]:
        return self._files_of(component)[1]

    def config_file(self, component: str) -> Path:
        return self._files_of(component)[0] / "config.json"

    def stored_tensors(self, component: str) -> Iterator[tuple[int, str]]:
        """Yields the number of elements and the safetensors dtype of each of a component's stored tensors."""
        location = self._origin(component)[0].places.get(component)
        for path in self.weight_files(component):
            tensors, _ = read_tensor_infos(path)
            for tensor in weights_as_loaded(location.prefix if location else "", tensors).values():
                yield math.prod(tensor.shape), tensor.dtype

    def stored_dtype(self, component: str) -> torch.dtype:
        """Returns the dtype in which loading this component rounds and copies nothing."""
        formats = {name for _, name in self.stored_tensors(component) if "F" in name}
        return torch.float16 if formats == {"F16"} else torch.bfloat16 if formats == {"BF16"} else torch.float32

    def fingerprint(self, components: Iterable[str] | None = None) -> str:
        """Hashes the weights and configs of these components, or of all. The files' paths do not count.

        Runs and caches store this hash, so what goes into it, and in which order, must not change.
        """
        index, entry = self._index(), self.base.entry
        contents: list[object] = [(key, value) for key, value in sorted(index.items()) if _is_a_setting(value)]
        if not components and self.base.training_adapter:
            contents.append(self.file_hash(self.paths["model.training_adapter"]))
        for component in components or [*entry.weighted_components, *entry.tokenizers, "scheduler"]:
            folder, weights = self._files_of(component)
            configs = [path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".jinja")]
            # A single file is not sorted among the configs, since its path would then decide the order.
            files = weights + sorted(configs) if self._origin(component)[0].is_file else sorted(weights + configs)
            contents.append([self.file_hash(path) for path in files])
            if component == "scheduler":
                contents += self.scheduler_changes().items()
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def require_unchanged(self, run: Run) -> None:
        """Refuses a base model whose files differ from the fingerprint that the run recorded, if it recorded one."""
        if (recorded := run.read(BaseFingerprint).fingerprint) and recorded != self.fingerprint():
            cause = "its files have changed since the run began; restore them, or start a new run"
            raise Refusal.of("model.base", cause)

    def file_hash(self, path: Path) -> str:
        """Returns the hash of one of the files. If another thread is hashing that, it waits for the result."""
        with self._hashing.setdefault(path, threading.Lock()):
            if path not in self._hashes:
                self._hashes[path] = cached_sha256(self.cache, path) if self.cache else sha256(path)
        return self._hashes[path]


def _is_a_setting(value: object) -> bool:
    """Tells the pipeline's flags and layer numbers in model_index.json from its components' class names."""
    return isinstance(value, bool) or (isinstance(value, list) and all(isinstance(item, int) for item in value))
