"""Writes a full fine-tune as a diffusers folder, and as one file in the layout that ComfyUI loads."""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import load_file
from torch import Tensor, nn

from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.metadata import modelspec
from tinct_core.engine.model.checkpoint_conversion import WRITERS
from tinct_core.engine.model.family import Family
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.packed import PackedTensor, materialize_all
from tinct_core.engine.model.single_file import fill_from_file, fits_single_file, write_single_file
from tinct_core.engine.model.tensor_files import lazily_cast, save_reproducibly
from tinct_core.engine.model.training_module import TrainingModule, build_training_module, live_encoders
from tinct_core.engine.runtime.imports import hidden
from tinct_core.families.entry import DISTILLED_MARK
from tinct_core.models.source import TensorLocation
from tinct_core.runs.run import Run

log = logging.getLogger(__name__)

FP32_VAE = {"vae": torch.float32}
SHARD_SIZE = "10GB"
"""diffusers' own."""


class FullModel(Format):
    """What the formats of a full fine-tune share."""

    holds_frozen_encoders = True

    def written_dtype(self, component: str) -> torch.dtype | None:
        """Gives each component the output's dtype, except that an encoder that cannot be trained keeps its own."""
        return None if component in self.model.base.entry.frozen_encoders else self.dtype

    def trained_pipeline(self, checkpoint: Checkpoint, others: Mapping[str, torch.dtype]) -> Any:
        """Returns the pipeline with the checkpoint's weights, and with these components besides those that ran.

        Its weights stay mapped from their files, and are only rounded to the output's dtype as they are written.
        """
        dtypes = {**others, **self.component_dtypes()}
        module = build_training_module(self.run, self.model, dtypes, self.device)
        module.use_weights(checkpoint.weights_to_export())
        for name, component in module.requires_grad_(False).named_children():
            if name in dtypes and (dtype := self.written_dtype(name)):
                rounded = {key: lazily_cast(tensor, dtype) for key, tensor in component.state_dict().items()}
                component.load_state_dict(rounded, assign=True)
        return module.family.pipeline


class DiffusersFolder(FullModel):
    """A folder that `DiffusionPipeline.from_pretrained` loads."""

    name = "model"
    comfyui_folder = None

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        base = self.model.base
        pipeline = self.trained_pipeline(checkpoint, self.stored_dtypes(base.entry.text_encoders) | FP32_VAE)
        if base.parts and not base.entry.flow:  # A single file's config is borrowed, perhaps from another resolution.
            size = base.resolution // pipeline.vae_scale_factor
            getattr(pipeline, base.entry.denoiser).register_to_config(sample_size=size)
        pipeline.save_config(path)
        pipeline.scheduler.save_pretrained(path / "scheduler")
        for name in base.entry.weighted_components:
            self._save_component(name, getattr(pipeline, name), path / name)
            setattr(pipeline, name, None)
        for file in (path / "model_index.json", *path.glob("*/config.json")):
            config = json.loads(file.read_bytes())
            config.pop("_name_or_path", None)  # It would show the server's folders.
            if base.distilled and file.parent == path:  # Some bases are known to be distilled only by their names.
                config[DISTILLED_MARK] = True
            if "dtype" in config:
                # Given no dtype, transformers follows this and diffusers takes fp32; a mixed pipeline crashes.
                config["dtype"] = "float32"
            file.write_text(json.dumps(config, indent=2) + "\n")
        for file in path.glob("*/*.safetensors"):  # safetensors leaves them readable by their owner alone.
            shutil.copymode(path / "model_index.json", file)
        for tokenizer in base.entry.tokenizers:
            # The base's files are copied: transformers 5 saves no vocab.json and merges.txt, which older releases need.
            shutil.copytree(self.model.folder / tokenizer, path / tokenizer, copy_function=shutil.copyfile)

    def _save_component(self, name: str, component: Any, folder: Path) -> None:
        """Saves a component as `save_pretrained` does, which is used where it needs no large copy of the weights."""
        entry = self.model.base.entry
        if name in entry.denoisers:
            component.save_config(folder)
            _save_in_shards(component.state_dict(), folder, "diffusion_pytorch_model", self.run.heartbeat)
        elif name in entry.trainable_encoders or (name in entry.text_encoders and _is_packed(component)):
            component.config.update({"architectures": [type(component).__name__], "dtype": component.dtype})
            component.config.save_pretrained(folder)
            tensors = _clip_tensors(component) if name in entry.trainable_encoders else _untied_tensors(component)
            _save_in_shards(tensors, folder, "model", self.run.heartbeat)
        else:
            materialize_all(component)
            with hidden("deepspeed"):  # Saving would import it, only to find that the model is not wrapped.
                component.save_pretrained(folder)

    def load(self, path: Path) -> Family:
        entry = self.model.base.entry
        stored = self.stored_dtypes((*entry.denoisers, *entry.text_encoders))
        dtypes = {name: self.written_dtype(name) or dtype for name, dtype in stored.items()}
        return self.ready(self.model.saved_at(path).load(dtypes | FP32_VAE))


def _is_packed(component: nn.Module) -> bool:
    return any(isinstance(weight, PackedTensor) for weight in component.parameters())


def _clip_tensors(clip: nn.Module) -> dict[str, Tensor]:
    """Keeps `text_model` in the keys. transformers 5 reads them either way, but ComfyUI and older releases need it."""
    return {re.sub(r"^(?!text_)", "text_model.", key): tensor for key, tensor in clip.state_dict().items()}


def _untied_tensors(encoder: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict with a shared table only under its first name."""
    tied = dict(encoder.named_parameters(remove_duplicate=False)).keys() - dict(encoder.named_parameters())
    return {key: tensor for key, tensor in encoder.state_dict().items() if key not in tied}


def _save_in_shards(tensors: dict[str, Tensor], folder: Path, stem: str, heartbeat: Callable[[], None]) -> None:
    """Writes a component's weights in the files, and with the index, that diffusers and transformers look for."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.numel() * tensor.dtype.itemsize,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=SHARD_SIZE,
    )
    for file, keys in split.filename_to_tensors.items():
        save_reproducibly({key: tensors[key] for key in keys}, folder / file, {"format": "pt"}, heartbeat)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


class SingleFile(FullModel):
    """One .safetensors checkpoint in the family's original layout, as ComfyUI and A1111 load it."""

    comfyui_folder = "checkpoints"

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        pipeline = self.trained_pipeline(checkpoint, self.stored_dtypes(self.model.base.entry.weighted_components))
        write_single_file(pipeline, self.model.base.family, path, modelspec(self.run), self.run.heartbeat)

    def load(self, path: Path) -> Family:
        entry, original = self.model.base.entry, self.model.load({"vae": self.dtype})
        # diffusers gets only configs: from a folder with weights, it would take any component that the file lacks.
        with tempfile.TemporaryDirectory() as configs:
            shutil.copyfile(self.model.folder / "model_index.json", Path(configs, "model_index.json"))
            for component in entry.weighted_components:
                Path(configs, component).mkdir()
                shutil.copyfile(self.model.config_file(component), Path(configs, component, "config.json"))
            pipeline = original.pipeline_class.from_single_file(
                str(path),
                config=configs,
                local_files_only=True,
                dtype=self.dtype,
                use_linear_projection=entry.layout.linear_projections,
                **{name: getattr(original.pipeline, name) for name in (*entry.tokenizers, "scheduler")},
                **original.without_extras,
                **self._encoders_of_one_width(path, configs),
            )
        # Verification never runs the VAE, so its weights are compared here.
        loaded, expected = pipeline.vae.state_dict(), original.component("vae").state_dict()
        if not all(torch.equal(tensor, loaded[name]) for name, tensor in expected.items()):
            raise ValueError("its VAE is not the one that was trained with")
        return self.ready(type(original)(pipeline, self.model.options))

    def _encoders_of_one_width(self, path: Path, configs: str) -> dict[str, Any]:
        """Loads the text encoders one at a time if two have the same width, by which diffusers tells them apart."""
        entry = self.model.base.entry
        empty = {component: self.model.empty(component) for component in entry.text_encoders}
        if len({encoder.config.hidden_size for encoder in empty.values()}) == len(empty):
            return {}
        stored, encoders = load_file(path), {}
        for name, encoder in empty.items():
            prefix = entry.layout.slots[name].prefixes[0]
            tensors = {key: tensor for key, tensor in stored.items() if key.startswith(prefix)}
            encoders[name] = create_diffusers_clip_model_from_ldm(type(encoder), tensors, name, configs, self.dtype)
        return encoders


class DenoiserFile(FullModel):
    """A flow family's denoiser as one .safetensors file, to be used with the base's text encoders and VAE."""

    loader = "Tinct's reader of ComfyUI's format"
    comfyui_folder = "diffusion_models"

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        pipeline = self.trained_pipeline(checkpoint, {})
        write_single_file(pipeline, self.model.base.family, path, modelspec(self.run), self.run.heartbeat)

    def required_keys(self, module: TrainingModule) -> set[str]:
        """The reader also takes diffusers' names, and both spellings of a norm's weight, which ComfyUI may not."""
        entry = self.model.base.entry
        slot = entry.layout.slots[entry.denoiser]
        written = WRITERS[slot.naming](module.family.component(entry.denoiser), entry.layout)
        return {slot.prefixes[0] + key for key in written}

    def load(self, path: Path) -> Family:
        """Reads the file as a base is read, through diffusers' converter. Trained text encoders are the folder's."""
        entry, folder = self.model.base.entry, self.model.saved_at(path.with_name(DiffusersFolder.name))
        slot, denoiser = entry.layout.slots[entry.denoiser], folder.empty(entry.denoiser)
        location = TensorLocation(prefix=slot.prefixes[0], naming=slot.naming)
        if wrong := fill_from_file(denoiser, path, location, self.dtype):
            raise ValueError(f"it lacks {wrong[0]}, or has it in another shape")
        family = folder.load(dict.fromkeys(live_encoders(self.run), self.dtype))
        setattr(family.pipeline, entry.denoiser, denoiser)
        return self.ready(family)


def full_formats(run: Run, model: ModelFiles) -> list[type[Format]]:
    """Returns the folder, and the single file too if the job asks for it and the layout can hold the model."""
    entry = model.base.entry
    if run.job.output.single_file and entry.layout.slots.keys() >= set(entry.denoisers):
        if fits_single_file(model.empty(entry.denoiser), entry.name, entry.denoiser):
            return [DiffusersFolder, DenoiserFile if entry.flow else SingleFile]
        log.warning("This %s has layers that the original layout lacks, so no single file is made.", entry.denoiser)
    return [DiffusersFolder]
