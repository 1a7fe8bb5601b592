"""Loads one component from a single file, and writes a pipeline or a flow denoiser as a single file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor

from tinct_core.engine.model.checkpoint_conversion import READERS, WRITERS
from tinct_core.engine.model.quantization import kept_in_fp32
from tinct_core.engine.model.tensor_files import Pieces, mapped_tensors, save_reproducibly
from tinct_core.families.catalog import FAMILIES
from tinct_core.models.file_kinds import V_PREDICTION_KEY, ZERO_TERMINAL_SNR_KEY
from tinct_core.models.source import TensorLocation
from tinct_core.system.errors import Failure


def empty_module(model_class: Any, config: dict[str, Any]) -> Any:
    """Builds a model of diffusers or transformers whose weights are on the meta device."""
    with init_empty_weights(include_buffers=False):
        if hasattr(model_class, "from_config"):
            return model_class.from_config(config).eval()
        return model_class(model_class.config_class.from_dict(config)).eval()


def fill_from_file(module: Any, path: Path, location: TensorLocation, dtype: torch.dtype) -> list[str]:
    """Loads an empty module's weights from a file, or returns the names of those that are missing or misshapen.

    A tensor that is stored in `dtype` stays memory-mapped from the file, and the others are converted one at a time.
    """
    stored = mapped_tensors(path, location.prefix)
    try:
        tensors = READERS[location.naming](stored, module)
    except (LookupError, RuntimeError, ValueError) as error:
        return [str(error.args[0])]
    needed = module.state_dict()
    if wrong := [name for name, empty in needed.items() if not _fits(tensors.get(name), empty)]:
        return wrong
    # Only a transformer is checked for surplus weights. Other components' files hold layers that nothing reads.
    if location.naming == "transformer" and (surplus := sorted(tensors.keys() - needed.keys())):
        raise Failure(
            f"{path.name} has {len(surplus)} weights that the config of its denoiser has no place for, such as "
            f"{surplus[0]}; set model.parts to a diffusers folder or Hub id of this very model."
        )
    in_fp32 = kept_in_fp32(module)  # `from_pretrained` keeps the same ones in fp32.
    dtypes = {name: torch.float32 for name, weight in module.named_parameters() if id(weight) in in_fp32}
    dtypes |= {name: empty.dtype for name, empty in needed.items() if not empty.is_floating_point()}
    weights = {
        name: tensors[name].reshape(empty.shape).to(dtypes.get(name, dtype)).contiguous()
        for name, empty in needed.items()
    }
    module.load_state_dict(weights, assign=True)
    if hasattr(module, "tie_weights"):  # Assigning gave each name of a shared table a parameter of its own.
        module.tie_weights()
    return []


def _fits(tensor: Tensor | None, empty: Tensor) -> bool:
    """Compares shapes without their axes of 1, since files hold a linear layer or the same 1x1 convolution."""
    return tensor is not None and tensor.squeeze().shape == empty.squeeze().shape


def fits_single_file(denoiser: Any, family: str, component: str) -> bool:
    """Tells whether the original layout has a name for each of the denoiser's tensors.

    It has none for some of the layers that diffusers' models can have, such as a text projection.
    """
    layout = FAMILIES[family].layout
    read, write = READERS[layout.slots[component].naming], WRITERS[layout.slots[component].naming]
    try:
        written = write(denoiser, layout).items()
        found = read(
            {key: value if isinstance(value, Tensor) else torch.cat([*value]) for key, value in written}, denoiser
        )
    except (KeyError, TypeError, RuntimeError):
        return False
    needed = denoiser.state_dict()
    return found.keys() == needed.keys() and all(_fits(found[name], empty) for name, empty in needed.items())


def write_single_file(
    pipeline: Any,
    family: str,
    path: Path,
    metadata: Mapping[str, str] | None = None,
    heartbeat: Callable[[], None] = lambda: None,
) -> None:
    """Writes the components that the original layout has a place for, each in the dtype that it has.

    Of a flow family that is the denoiser alone. The same weights always give the same bytes.
    """
    entry = FAMILIES[family]
    tensors: dict[str, Pieces] = {}
    for component, slot in entry.layout.slots.items():
        written = WRITERS[slot.naming](getattr(pipeline, component), entry.layout)
        tensors |= {slot.prefixes[0] + key: tensor for key, tensor in written.items()}
    stated = {"format": "pt"}
    if not entry.flow:
        scheduler = pipeline.scheduler.config
        velocity = scheduler.get("prediction_type") == "v_prediction"
        markers = {V_PREDICTION_KEY: velocity, ZERO_TERMINAL_SNR_KEY: scheduler.get("rescale_betas_zero_snr")}
        tensors |= {key: torch.empty(0) for key, applies in markers.items() if applies}
        stated["modelspec.prediction_type"] = "v" if velocity else "epsilon"
    save_reproducibly(tensors, path, {**(metadata or {}), **stated}, heartbeat)
