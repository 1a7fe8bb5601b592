"""Writes an adapter as one .safetensors file, in the formats that diffusers and ComfyUI load."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import pad

from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.export.comfy_merge import merge_into_model
from tinct_core.engine.export.formats import Format
from tinct_core.engine.export.metadata import adapter_metadata
from tinct_core.engine.model.adapters.dora import adapted_norms, for_unquantized_base, row_norms, without_rows_of_zeros
from tinct_core.engine.model.adapters.kinds import MAGNITUDE, adapter_layers, matrices
from tinct_core.engine.model.family import Family
from tinct_core.engine.model.packed import materialize
from tinct_core.engine.model.tensor_files import save_reproducibly
from tinct_core.engine.model.training_module import TrainingModule

KOHYA_SUFFIXES = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight"}
PEFT_SUFFIXES = {key: f"{key}.weight" for key in ("lora_A", "lora_B", MAGNITUDE)}


class AdapterFile(Format):
    """A LoRA file, which diffusers, ComfyUI and A1111 all read. The other adapters' formats derive from it."""

    def write(self, checkpoint: Checkpoint, path: Path) -> None:
        module = self.module
        module.use_weights(self.weights_to_export(module, checkpoint).items())
        self.save(module, checkpoint.step, path)

    def save(self, module: TrainingModule, step: int, path: Path) -> dict[str, Tensor]:
        """Writes the module's adapters, and returns the tensors that the file should now hold."""
        # A LoRA that was continued has its own rank and alpha, whatever the job says.
        rank, alpha = statistics.mode(_ranks_and_alphas(module))
        save_reproducibly(tensors := self._tensors(module), path, adapter_metadata(self.run, step, rank, alpha))
        return tensors

    def read_back(self, module: TrainingModule, written: Mapping[str, Tensor], path: Path) -> tuple[list[str], float]:
        """Reads a saved file, and compares it with the module's weights, at the scale that its readers give it.

        Returns its problems, and the largest fraction by which rounding changed one kind of matrix, such as `lora_B`.
        """
        stored = load_file(path)
        if stored.keys() != written.keys():
            return [f"its keys are not those that were written, such as {min(stored.keys() ^ written.keys())}"], 0
        wrong = [key for key, tensor in stored.items() if not (tensor.isfinite().all() and tensor.equal(written[key]))]
        limits, errors, sizes = torch.finfo(self.dtype), defaultdict[str, float](float), defaultdict[str, float](float)
        for key, kind, read, trained in self._pairs(module, stored):
            if not torch.allclose(read, trained, rtol=4 * limits.eps, atol=limits.eps * limits.smallest_normal):
                wrong.append(key)
            errors[kind] += float((read - trained).square().sum())
            sizes[kind] += float(trained.square().sum())
        rounding = max(((errors[kind] / size) ** 0.5 for kind, size in sizes.items() if size), default=0)
        cause = "are not finite or not the trained weights"
        return [f"{len(set(wrong))} tensors {cause}, such as {wrong[0]}"] if wrong else [], rounding

    def _pairs(self, module: TrainingModule, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        """Yields each matrix's key in the file, its kind, its stored values, and the values that it should have."""
        for name, layer in adapter_layers(module):
            stem, weights = self._key(module.family, name), matrices(layer)
            alpha = stored.get(f"{stem}.alpha")
            # Whatever the file's alpha leaves of the layer's scale must be in one of its matrices.
            rest = layer.scaling["default"] / (1 if alpha is None else float(alpha) / layer.r["default"])
            scaled = "lora_B" if "lora_B" in weights else next(iter(weights))
            for kind, weight in weights.items():
                # ComfyUI's magnitudes are other numbers, under another key.
                if (key := f"{stem}.{self._suffix(module.family, kind)}") in stored:
                    unpadded = stored[key][tuple(map(slice, weight.shape))]
                    yield key, kind, unpadded.double(), weight.detach().double() * (rest if kind == scaled else 1)

    def _suffix(self, family: Family, kind: str) -> str:
        """Returns the end of the file's key for a kind of matrix, such as `lora_A`."""
        return (PEFT_SUFFIXES | (KOHYA_SUFFIXES if self._has_kohya_layout(family) else {})).get(kind, kind)

    def _has_kohya_layout(self, family: Family) -> bool:
        return family.kohya_layout

    def _key(self, family: Family, name: str) -> str:
        """Returns the stem of the file's keys for the layer `component.layer`."""
        return family.adapter_key(*name.split(".", 1))

    def _stores_alpha(self, module: TrainingModule) -> bool:
        """Tells whether the file has alpha tensors. Without them, each layer's scale is folded into its up matrix.

        diffusers misreads alphas that differ between layers. Where a file has none, every program uses a scale of 1.
        """
        alphas = {alpha for _, alpha in _ranks_and_alphas(module)}
        return self._has_kohya_layout(module.family) and len(alphas) == 1 and not _missing_ranks(module)

    def _folds(self, module: TrainingModule) -> dict[str, float]:
        """Returns the scale that is folded into each layer's up matrix."""
        stored = self._stores_alpha(module)
        return {name: 1.0 if stored else layer.scaling["default"] for name, layer in adapter_layers(module)}

    def _matrix(self, key: str, value: Tensor, fold: float) -> Tensor:
        """Returns a weight as the file holds it. Magnitudes stay fp32, since they move by less than fp16 resolves."""
        return value if key == MAGNITUDE else (value * fold if key == "lora_B" else value).to(self.dtype)

    def _tensors(self, module: TrainingModule) -> dict[str, Tensor]:
        """Returns the contents of the file, by key."""
        tensors, folds = {}, self._folds(module)
        stores_alpha, missing = self._stores_alpha(module), _missing_ranks(module)
        for name, layer in adapter_layers(module):
            stem = self._key(module.family, name)
            for key, value in matrices(layer).items():
                matrix = self._matrix(key, value.detach().cpu(), folds[name])
                if padding := missing.get(name):
                    matrix = pad(matrix, (0, 0, 0, padding) if key == "lora_A" else (0, padding))
                tensors[f"{stem}.{self._suffix(module.family, key)}"] = matrix
            if stores_alpha:
                tensors[f"{stem}.alpha"] = torch.tensor(_alpha(layer), dtype=torch.float32)
        return tensors

    def rounded(self, module: TrainingModule, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        folds = self._folds(module)
        for name, value in weights.items():
            layer, _, key = name.partition(".default")[0].rpartition(".")
            yield name, self._matrix(key, value, folds[layer]).float() / (folds[layer] if key == "lora_B" else 1)

    def rounding(self, module: TrainingModule) -> Hashable:
        return super().rounding(module) and (self.dtype, *self._folds(module).values())

    def load(self, path: Path) -> Family:
        family = self.model.load(self.component_dtypes())
        with _as_if_fp32(nn.ModuleList(family.component(component) for component in self.component_dtypes())):
            family.pipeline.load_lora_weights(path.parent, weight_name=path.name, use_safetensors=True)
        return self.ready(family)

    def required_keys(self, module: TrainingModule) -> set[str]:
        return set(self._tensors(module))


class LycorisFile(AdapterFile):
    """A LoHa or LoKr file. diffusers cannot load those, so it is verified by merging it as ComfyUI does."""

    loader = "a reader of ComfyUI's format"

    def _stores_alpha(self, module: TrainingModule) -> bool:
        return True

    def load(self, path: Path) -> Family:
        family = self.ready(self.model.load(self.component_dtypes()))
        merge_into_model(family, self.component_dtypes(), load_file(path))
        return family


class Dora(AdapterFile):
    """What the two DoRA files share: their magnitudes are converted for the unquantized base, and verified on it."""

    verified_quantized = False

    def weights_to_export(self, module: TrainingModule, checkpoint: Checkpoint) -> dict[str, Tensor]:
        weights = without_rows_of_zeros(super().weights_to_export(module, checkpoint))
        if self.run.job.model.quantize == "none":
            return weights
        return for_unquantized_base(module, self.run, self.device.torch_device, weights)


class ComfyDora(Dora, LycorisFile):
    """A DoRA file for ComfyUI, with magnitudes rescaled for it.

    ComfyUI divides a magnitude by the norm of the base's row, whereas peft divides by that of the adapted row.
    """

    def _tensors(self, module: TrainingModule) -> dict[str, Tensor]:
        tensors = super()._tensors(module)
        for name, layer in adapter_layers(module):
            stem, base = self._key(module.family, name), materialize(layer.base_layer.weight.detach().cpu())
            down, up = (self._matrix(key, matrices(layer)[key].detach().cpu(), fold=1) for key in ("lora_A", "lora_B"))
            adapted = adapted_norms(base, up.float() * layer.scaling["default"], down.float())
            gain = tensors.pop(f"{stem}.{MAGNITUDE}.weight").flatten() / adapted
            tensors[f"{stem}.dora_scale"] = (gain * row_norms(base)).view(-1, *[1] * (base.ndim - 1))
            self.run.heartbeat()  # Reading a large base may take minutes.
        return tensors

    def required_keys(self, module: TrainingModule) -> set[str]:
        return {key.replace(f"{MAGNITUDE}.weight", "dora_scale") for key in super()._tensors(module)}


class DiffusersDora(Dora):
    """A DoRA file for diffusers, with peft's keys."""

    suffix = ".diffusers.safetensors"

    def _has_kohya_layout(self, family: Family) -> bool:
        return False

    def _key(self, family: Family, name: str) -> str:
        return name

    def _tensors(self, module: TrainingModule) -> dict[str, Tensor]:
        """Stores all in fp32, which sorts a `lora_A` first in the file. Otherwise diffusers would rename the keys."""
        return {key: tensor.float() for key, tensor in super()._tensors(module).items()}


ADAPTER_FORMATS: dict[str, tuple[type[AdapterFile], ...]] = {
    "lora": (AdapterFile,),
    "dora": (ComfyDora, DiffusersDora),
    "loha": (LycorisFile,),
    "lokr": (LycorisFile,),
}


def _alpha(layer: Any) -> float:
    return float(layer.scaling["default"] * layer.r["default"])


def _ranks_and_alphas(module: TrainingModule) -> list[tuple[int, float]]:
    return [(layer.r["default"], round(_alpha(layer), 6)) for _, layer in adapter_layers(module)]


def _missing_ranks(module: TrainingModule) -> dict[str, int]:
    """Returns how many ranks of zeros each layer is padded with, so that all of a text encoder's have one rank.

    Only an encoder whose `text_projection` is adapted needs that: diffusers assumes the others' rank for that layer.
    """
    ranks = {name: layer.r["default"] for name, layer in adapter_layers(module)}
    missing: dict[str, int] = {}
    for component in (name.partition(".")[0] for name in ranks if name.endswith(".text_projection")):
        in_component = {name: rank for name, rank in ranks.items() if name.startswith(f"{component}.")}
        highest = max(in_component.values())
        missing |= {name: highest - rank for name, rank in in_component.items() if rank < highest}
    return missing


@contextmanager
def _as_if_fp32(model: nn.Module) -> Iterator[None]:
    """Swaps the model's weights for fp32 placeholders that take no memory, within the block.

    diffusers' loader rounds an adapter to its base's dtype, and a real fp32 copy of the base could take 80 GB.
    """
    stored = [(layer, *named) for layer in model.modules() for named in layer.named_parameters(recurse=False)]
    for layer, name, weight in stored:
        setattr(layer, name, nn.Parameter(torch.ones(()).expand(weight.shape), requires_grad=False))
    yield
    for layer, name, weight in stored:
        setattr(layer, name, weight)
