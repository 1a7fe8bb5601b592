"""Defines the base class of the formats in which a trained model is exported."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.family import Family
from tinct_core.engine.model.inference_setup import prepare_for_inference
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.training_module import TrainingModule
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
    verified_quantized = True
    """Whether verification quantizes the base as training did."""

    @property
    def name(self) -> str:
        """The name of the file or folder within the export."""
        return self.run.job.name + self.suffix

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which trained weights are written."""
        return DTYPES[self.run.job.output.precision]

    def component_dtypes(self) -> dict[str, torch.dtype]:
        """Returns the components that make a prediction, each with the dtype in which a user has its frozen weights."""
        entry = self.model.base.entry
        return {component: self.model.stored_dtype(component) for component in (*entry.denoisers, *entry.text_encoders)}

    def weights_to_export(self, module: TrainingModule, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Returns the weights to export, by parameter name. `module` has not been through `ready` yet."""
        is_full = self.run.job.method.is_full  # An adapter's formats compute with its weights, which may be bf16.
        return {name: weight if is_full else weight.float() for name, weight in checkpoint.weights_to_export()}

    def ready(self, family: Family) -> Family:
        """Prepares a model to compute in fp32 on a GPU of any size, or on a CPU beside a training.

        Its blocks' weights stay mapped from their files until needed. Quantized up front, they could take 20 GB of RAM.
        """
        device = self.device.torch_device
        for name in self.component_dtypes():
            is_quantized = self.verified_quantized and name in self.model.base.entry.denoisers
            quantize = self.run.job.model.quantize if is_quantized else "none"
            component = family.component(name).eval()
            prepare_for_inference(component, device, torch.float32, quantize, on_host=True, lazily=True)
            nn.Module.cpu(component)
        return family

    @abstractmethod
    def write(self, checkpoint: Checkpoint, path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> Family:
        """Loads what `write` wrote with `loader`, and returns the model ready to compute."""

    def rounded(self, module: TrainingModule, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the trained weights, rounded as the file rounds them."""
        return ((name, value.to(self.dtype)) for name, value in weights.items())

    def required_keys(self, module: TrainingModule) -> set[str] | None:
        """Returns the keys that other programs need, or None if loading with diffusers is proof enough."""
        return None
