"""The two things that a run exports: one adapter file, or a whole diffusers folder."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.metadata import adapter_metadata
from tinct_core.engine.families.base import Family
from tinct_core.engine.hardware import DTYPES, Device
from tinct_core.engine.imports import hidden
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.methods import lora_layers, trains_base
from tinct_core.engine.trainee import Trainee, assemble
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


class AdapterFile(Format):
    @property
    def name(self) -> str:
        return f"{self.run.job.name}.safetensors"

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        as_stored = {part: self.model.stored_dtype(part) for part in self.predicting_parts(self.dtype)}
        trainee = assemble(self.run.job, self.model, as_stored, self.device)
        trainee.use_weights(checkpoint.weights())
        path.write_bytes(_serialise(self._tensors(trainee), adapter_metadata(self.run)))

    def _tensors(self, trainee: Trainee) -> dict[str, Tensor]:
        tensors = {}
        for name, layer in lora_layers(trainee):
            key = trainee.family.adapter_key(*name.split(".", 1))
            tensors[f"{key}.lora_down.weight"] = layer.lora_A.default.weight.detach().to(self.dtype)
            tensors[f"{key}.lora_up.weight"] = layer.lora_B.default.weight.detach().to(self.dtype)
            tensors[f"{key}.alpha"] = torch.tensor(self.run.job.method.alpha, dtype=torch.float32)
        return tensors

    def load_with_stock_loader(self, path: Path, dtype: torch.dtype) -> Family:
        family = self.model.load(self.predicting_parts(dtype))
        family.pipeline.load_lora_weights(path.parent, weight_name=path.name, use_safetensors=True)
        return family

    def base_dtype(self, computing: torch.dtype) -> torch.dtype:
        return computing

    def required_keys(self, trainee: Trainee) -> set[str]:
        return set(self._tensors(trainee))


class ModelFolder(Format):
    @property
    def name(self) -> str:
        return "model"

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        dtypes = self.predicting_parts(self.dtype) | {"vae": torch.float32}
        trainee = assemble(self.run.job, self.model, dtypes, self.device)
        trainee.use_weights((name, tensor.to(self.dtype)) for name, tensor in checkpoint.weights())
        with hidden("deepspeed"):  # Saving would load it, only to find that the model is not wrapped.
            trainee.family.pipeline.save_pretrained(path)
        for file in (path / "model_index.json", *path.glob("*/config.json")):
            config = json.loads(file.read_bytes())
            config.pop("_name_or_path", None)  # It would show the server's folders.
            if "dtype" in config:
                # Given no dtype, transformers follows this and diffusers takes fp32; a mixed pipeline crashes.
                config["dtype"] = "float32"
            file.write_text(json.dumps(config, indent=2) + "\n")
        for tokenizer in self.model.base.entry.tokenizers:
            # As they came: transformers 5 saves no vocab.json and merges.txt, which its older releases need.
            shutil.rmtree(path / tokenizer)
            shutil.copytree(self.model.folder / tokenizer, path / tokenizer, copy_function=shutil.copyfile)

    def load_with_stock_loader(self, path: Path, dtype: torch.dtype) -> Family:
        return self.model.saved_at(path).load(self.predicting_parts(dtype) | {"vae": torch.float32})

    def base_dtype(self, computing: torch.dtype) -> torch.dtype:
        return self.dtype


def format_for(run: Run, model: ModelFiles, device: Device) -> Format:
    return (ModelFolder if trains_base(run.job) else AdapterFile)(run, model, device)


def _serialise(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """safetensors writes metadata in a random order. Here the same weights always give the same file."""
    plain = save(tensors)
    end = 8 + int.from_bytes(plain[:8], "little")
    header = json.dumps({"__metadata__": metadata, **json.loads(plain[8:end])}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + plain[end:]
