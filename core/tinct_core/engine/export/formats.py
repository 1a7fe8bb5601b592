"""What every exported format provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.families.base import Family
from tinct_core.engine.hardware import DTYPES, Device
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.trainee import Trainee
from tinct_core.runs import Run


@dataclass
class Format(ABC):
    run: Run
    model: ModelFiles
    device: Device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.run.job.output.dtype]

    def predicting_parts(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        entry = self.model.base.entry
        return dict.fromkeys([entry.denoiser, *entry.text_encoders], dtype)

    @property
    @abstractmethod
    def name(self) -> str:
        """Its name in `output/`."""

    @abstractmethod
    def write(self, checkpoint: Checkpoint, path: Path) -> None: ...

    @abstractmethod
    def load_with_stock_loader(self, path: Path, dtype: torch.dtype) -> Family: ...

    @abstractmethod
    def base_dtype(self, computing: torch.dtype) -> torch.dtype:
        """The format through which the base's weights reach a stock pipeline that computes in `computing`."""

    def required_keys(self, trainee: Trainee) -> set[str] | None:
        """The tensor names that other programs need, where loading with diffusers does not prove them."""
        return None
