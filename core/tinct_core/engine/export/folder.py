"""A full fine-tune, as a diffusers folder."""

import json
import shutil
from pathlib import Path

import torch

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.formats import Format
from tinct_core.engine.families.base import Family
from tinct_core.engine.hardware import Device
from tinct_core.engine.imports import hidden
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.trainee import assemble
from tinct_core.runs import Run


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


def full_formats(run: Run, model: ModelFiles, device: Device) -> list[Format]:
    return [ModelFolder(run, model, device)]
