"""An adapter, as one file."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.metadata import adapter_metadata
from tinct_core.engine.families.base import Family
from tinct_core.engine.methods import lora_layers
from tinct_core.engine.trainee import Trainee, assemble


class AdapterFile(Format):
    @property
    def name(self) -> str:
        return f"{self.run.job.name}.safetensors"

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        as_stored = {part: self.model.stored_dtype(part) for part in self.predicting_parts(self.dtype)}
        trainee = assemble(self.run.job, self.model, as_stored, self.device)
        trainee.use_weights(checkpoint.weights())
        path.write_bytes(_serialise(self._tensors(trainee), adapter_metadata(self.run, checkpoint.step)))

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


def _serialise(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """safetensors writes metadata in a random order. Here the same weights always give the same file."""
    plain = save(tensors)
    end = 8 + int.from_bytes(plain[:8], "little")
    header = json.dumps({"__metadata__": metadata, **json.loads(plain[8:end])}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + plain[end:]
