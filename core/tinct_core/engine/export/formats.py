"""Defines the base class of the formats in which a trained model is exported."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.export.streaming import SpareMemory, stream
from tinct_core.engine.model.family import Family
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.tensor_files import lazily_cast
from tinct_core.engine.model.training_module import TrainingModule, build_training_module, live_encoders
from tinct_core.engine.runtime.device import DTYPES, ComputeDevice
from tinct_core.runs.run import Run


@dataclass
class Format(ABC):
    """One file or folder of an export, which can be written from a checkpoint and loaded as a user would load it."""

    run: Run
    model: ModelFiles
    device: ComputeDevice
    loader: ClassVar[str] = "stock diffusers"
    """What `load` uses, as the model card and the log name it."""
    suffix = ".safetensors"
    comfyui_folder: ClassVar[str | None] = "loras"
    """The folder of ComfyUI's `models` from which it is loaded, if it can be."""
    verified_quantized = True
    """Whether verification quantizes the base as training did."""
    holds_frozen_encoders = False
    """Whether it has a copy of the text encoders that did not train, which verification must then run too."""

    @property
    def name(self) -> str:
        """The name of the file or folder within the export."""
        return self.run.job.name + self.suffix

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which trained weights are written."""
        return DTYPES[self.run.job.output.precision]

    def stored_dtypes(self, components: Iterable[str]) -> dict[str, torch.dtype]:
        """Returns the dtypes in which these components of the base load without being copied."""
        return {component: self.model.stored_dtype(component) for component in components}

    def component_dtypes(self) -> dict[str, torch.dtype]:
        """Returns the stored dtypes of the components that ran in training."""
        return self.stored_dtypes((*self.model.base.entry.denoisers, *live_encoders(self.run)))

    def written_dtype(self, component: str) -> torch.dtype | None:
        """Returns the dtype to which the format rounds a component's own weights, if it does."""
        return None

    @cached_property
    def module(self) -> TrainingModule:
        """The job's module on the mapped base. Adding adapters takes seconds, so verification takes it over."""
        return build_training_module(self.run, self.model, self.component_dtypes(), self.device)

    def take_module(self) -> TrainingModule:
        """Returns `module` and forgets it, so that the caller may change it, and free it."""
        module = self.module
        del self.module
        return module

    def weights_to_export(self, module: TrainingModule, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Returns the weights to export, by parameter name. `module` has not been through `ready` yet."""
        is_full = self.run.job.method.is_full  # An adapter's formats compute with its weights, which may be bf16.
        return {name: weight if is_full else weight.float() for name, weight in checkpoint.weights_to_export()}

    def ready(self, family: Family, spare: SpareMemory | None = None) -> Family:
        """Prepares the loaded denoisers and text encoders to compute in fp32, on a GPU of any size or on a CPU."""
        entry = self.model.base.entry
        for name in (*entry.denoisers, *entry.text_encoders):
            if (component := family.component(name)) is not None:
                quantize = (
                    self.run.job.model.quantize if self.verified_quantized and name in entry.denoisers else "none"
                )
                stream(component.eval(), self.device.torch_device, quantize, self.written_dtype(name), spare)
        return family

    @abstractmethod
    def write(self, checkpoint: Checkpoint, path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> Family:
        """Loads what `write` wrote with `loader`, and returns the model ready to compute."""

    def rounded(self, module: TrainingModule, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the trained weights, rounded as the file rounds them."""
        return ((name, lazily_cast(value, self.dtype)) for name, value in weights.items())

    def rounding(self, module: TrainingModule) -> Hashable:
        """Returns a value that is equal for formats whose `rounded` are, and None if this one rounds nothing."""
        return None if self.dtype == torch.float32 else self.dtype

    def required_keys(self, module: TrainingModule) -> set[str] | None:
        """Returns the keys that other programs need, or None if loading with diffusers is proof enough."""
        return None
