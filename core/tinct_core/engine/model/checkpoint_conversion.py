"""Converts between a module's state dict and the tensors of the original checkpoints, which ComfyUI and A1111 load.

diffusers converts only from a checkpoint. Its denoiser and VAE converters are used. Its CLIP converters are not, since
they miss spellings that are common in the wild, and tell SDXL's encoders apart by their widths.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.models.normalization import AdaLayerNormContinuous
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tinct_core.engine.model.tensor_files import Pieces
from tinct_core.families.catalog import FAMILIES
from tinct_core.families.components import Denoiser, Naming
from tinct_core.families.layout import Layout
from tinct_core.families.names import renamed
from tinct_core.families.unet import unet_names

Tensors = dict[str, Tensor]

VAE_NAMES = {
    r"down_blocks\.": "down.",
    r"up_blocks\.": "up.",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"resnets\.": "block.",
    r"samplers\.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"to_([qkv])\.": r"\1.",
}
EARLY_DIFFUSERS_VAE_NAMES = {r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.": r".to_\1\2\3.", r"\.proj_attn\.": ".to_out.0."}
OPEN_CLIP_NAMES = {
    r"^text_model\.": "",
    r"^embeddings\.token_embedding": "token_embedding",
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^final_layer_norm": "ln_final",
    r"^encoder\.layers": "transformer.resblocks",
    r"layer_norm([12])": r"ln_\1",
    r"mlp\.fc1": "mlp.c_fc",
    r"mlp\.fc2": "mlp.c_proj",
    r"self_attn\.[qkv]_proj\.": "attn.in_proj_",
    r"self_attn\.": "attn.",
}
PROJECTION = "text_projection"
DENOISERS = {
    denoiser.class_name: denoiser for entry in FAMILIES.values() for denoiser in entry.with_role(Denoiser).values()
}
FUSED_IN_ORDER = (r"\.(to_q|add_q_proj)\.", r"\.(to_k|add_k_proj)\.", r"\.(to_v|add_v_proj)\.", r"\.proj_mlp\.")
"""The layers that an original checkpoint may hold as one, in the order of their rows."""


def _read_unet(stored: Tensors, unet: Any) -> Tensors:
    prefixed = {converters.LDM_UNET_KEY + key: tensor for key, tensor in stored.items()}
    return dict(converters.convert_ldm_unet_checkpoint(prefixed, unet.config))


def _write_unet(unet: Any, layout: Layout) -> Tensors:
    names, tensors = unet_names(unet.config), {}
    for name, tensor in unet.state_dict().items():
        is_projection = name.endswith(("proj_in.weight", "proj_out.weight"))
        tensors[renamed(name, names)] = tensor.flatten(1) if is_projection and layout.linear_projections else tensor
    return tensors


def _read_vae(stored: Tensors, vae: Any) -> Tensors:
    if hasattr(vae, "bn"):  # Only the VAE's own training reads this counter, and some files leave it out.
        stored = {"bn.num_batches_tracked": torch.tensor(0), **stored}
    if any(key.startswith("decoder.up_blocks.") for key in stored):
        return {renamed(key, EARLY_DIFFUSERS_VAE_NAMES): tensor for key, tensor in stored.items()}
    # FLUX.2's makers keep these convolutions within the encoder and the decoder, and add a batch norm.
    stored = {re.sub(r"^(en|de)coder\.(?=(post_)?quant_conv)", "", key): tensor for key, tensor in stored.items()}
    norm = {key: tensor for key, tensor in stored.items() if key.startswith("bn.")}
    return dict(converters.convert_ldm_vae_checkpoint(stored, vae.config)) | norm


def _read_wan_vae(stored: Tensors, vae: Any) -> Tensors:
    return stored if "decoder.conv_in.weight" in stored else dict(converters.convert_wan_vae_to_diffusers(stored))


def _write_vae(vae: Any, layout: Layout) -> Tensors:
    last = len(vae.decoder.up_blocks) - 1
    names = {rf"up_blocks\.{level}\.": f"up.{last - level}." for level in range(last + 1)} | VAE_NAMES
    # The only matrices are the attention's, which were 1x1 convolutions.
    return {
        renamed(name, names): tensor[..., None, None] if tensor.ndim == 2 else tensor
        for name, tensor in vae.state_dict().items()
    }


def _with_projection(stored: Tensors) -> Tensors:
    """Adds `text_projection.weight` if the file has the projection under its bare name, which is its transpose."""
    return {f"{PROJECTION}.weight": stored[PROJECTION].T, **stored} if PROJECTION in stored else stored


def _read_clip(stored: Tensors, encoder: Any) -> Tensors:
    stored = _with_projection({key.removeprefix("text_model."): tensor for key, tensor in stored.items()})
    return {name: stored[key] for name in encoder.state_dict() if (key := name.removeprefix("text_model.")) in stored}


def _read_unprojected_clip(stored: Tensors, encoder: Any) -> Tensors:
    """Reads CLIP-L with the identity as its projection, since SD3 was trained on the pooled output as it is."""
    return _read_clip(stored | {f"{PROJECTION}.weight": torch.eye(encoder.config.hidden_size)}, encoder)


def _read_t5(stored: Tensors, encoder: Any) -> Tensors:
    """Gives the token embedding both of its names, since a file may have either."""
    names = ("shared.weight", "encoder.embed_tokens.weight")
    return stored | dict.fromkeys(names, stored[names[0] if names[0] in stored else names[1]])


def _read_qwen(stored: Tensors, encoder: Any) -> Tensors:
    """Fills a text-only Qwen encoder: its head is its token embedding, and its vision tower is zeros."""
    stored = stored | {"lm_head.weight": stored["embed_tokens.weight"]}
    tensors = {}
    for name, empty in encoder.state_dict().items():
        if (key := re.sub(r"^(model\.)?(language_model\.)?", "", name)).startswith("visual."):
            tensors[name] = torch.zeros(empty.shape)
        elif key in stored:
            tensors[name] = stored[key]
    return tensors


def without_vision_weights(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a Qwen's config without the weights that encoding text never uses, and that files may lack."""
    config = config | {"tie_word_embeddings": True}
    if "text_config" not in config and "vision_config" not in config:
        return config
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size", "num_position_embeddings"), 16)
    tower = sizes | {"depth": 0, "num_heads": 1, "deepstack_visual_indexes": [], "fullatt_block_indexes": []}
    return config | {"vision_config": tower}


def _write_clip(encoder: Any, layout: Layout) -> Tensors:
    tensors = {name.removeprefix("text_model."): tensor for name, tensor in encoder.state_dict().items()}
    return tensors | {"embeddings.position_ids": torch.arange(encoder.config.max_position_embeddings)[None]}


def _read_open_clip(stored: Tensors, encoder: Any) -> Tensors:
    stored, tensors = _with_projection(stored), {}
    for name in encoder.state_dict():
        if (key := renamed(name, OPEN_CLIP_NAMES)) in stored:
            third = re.search(r"\.([qkv])_proj\.", name)
            tensors[name] = stored[key].chunk(3)["qkv".index(third[1])].clone() if third else stored[key]
    return tensors


def _write_open_clip(encoder: Any, layout: Layout) -> Tensors:
    state, tensors = encoder.state_dict(), {}
    for name, tensor in state.items():
        if ".q_proj." in name:
            tensor = torch.cat([state[name.replace(".q_proj.", f".{letter}_proj.")] for letter in "qkv"])
        if not re.search(r"\.[kv]_proj\.", name):
            tensors[renamed(name, OPEN_CLIP_NAMES)] = tensor
    if (projection := tensors.pop(f"{PROJECTION}.weight", None)) is not None:
        tensors[PROJECTION] = projection.T
    else:
        # diffusers keeps SD 2's encoder only up to the layer that is read. Other programs count that layer from the
        # end, so they need the last one back. Made of zeros, it passes its input on unchanged.
        first, last = "transformer.resblocks.0.", f"transformer.resblocks.{encoder.config.num_hidden_layers}."
        tensors |= {key.replace(first, last): torch.zeros_like(tensors[key]) for key in tensors if first in key}
        tensors[PROJECTION] = torch.eye(encoder.config.hidden_size, dtype=encoder.dtype)
    return tensors | {"logit_scale": torch.tensor(math.log(100), dtype=encoder.dtype)}


class _MendedConverter(TorchFunctionMode):
    """Mends two habits of diffusers' converters while one runs.

    They pass each slice of a fused layer through `cat` alone, which copies 7 GB of FLUX.1. And those for FLUX.1 and its
    descendants split a fused layer at the rows of the published width, whatever the model's own is.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat and len(args[0]) == 1:
            return args[0][0]
        if func is torch.split and isinstance(args[1], tuple):
            args = args[0], [rows * len(args[0]) // sum(args[1]) for rows in args[1]]
        return func(*args, **(kwargs or {}))


def _read_transformer(stored: Tensors, transformer: Any) -> Tensors:
    """Converts a flow denoiser's tensors with diffusers' converter. A tensor that it does not know keeps its name."""
    if stored.keys() >= transformer.state_dict().keys():
        return stored
    name = type(transformer).__name__
    convert = SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    scales = {rf"({DENOISERS[name].scales})\.weight$": r"\1.scale"} if DENOISERS[name].scales else {}
    remaining = {renamed(key, scales): tensor for key, tensor in stored.items()}
    with _MendedConverter():
        converted = dict(convert(checkpoint=remaining, config=transformer.config))  # It pops the keys that it knows.
    return remaining | converted


def _write_transformer(transformer: Any, layout: Layout) -> dict[str, list[Tensor]]:
    """Gives a flow denoiser's tensors ComfyUI's keys. A fused layer is left in its pieces, so nothing is copied."""
    denoiser, fused = DENOISERS[type(transformer).__name__], defaultdict[str, list[Tensor]](list)

    def position(name: str) -> list[bool]:
        return [not re.search(layer, name) for layer in FUSED_IN_ORDER]

    for name, tensor in sorted(transformer.state_dict().items(), key=lambda item: position(item[0])):
        layer, dot, leaf = name.rpartition(".")
        key = renamed(renamed(layer, denoiser.original_names) + dot + leaf, denoiser.original_keys)
        owner = transformer.get_submodule(layer.rpartition(".")[0])
        if key != name and isinstance(owner, AdaLayerNormContinuous):
            fused[key] += tensor.chunk(2)[::-1]  # diffusers has the scale first, and the makers the shift.
        else:
            fused[key].append(tensor.flatten() if denoiser.flattened and re.search(denoiser.flattened, key) else tensor)
    return dict(fused)


READERS: dict[Naming, Callable[[Tensors, Any], Tensors]] = {
    "unet": _read_unet,
    "vae": _read_vae,
    "wan_vae": _read_wan_vae,
    "clip": _read_clip,
    "unprojected_clip": _read_unprojected_clip,
    "t5": _read_t5,
    "qwen": _read_qwen,
    "open_clip": _read_open_clip,
    "transformer": _read_transformer,
}
"""For each naming, what turns a file's tensors, without their prefix, into a state dict of the given module."""
WRITERS: dict[Naming, Callable[[Any, Layout], Mapping[str, Pieces]]] = {
    "unet": _write_unet,
    "vae": _write_vae,
    "clip": _write_clip,
    "open_clip": _write_open_clip,
    "transformer": _write_transformer,
}
"""The reverse of `READERS`, for the namings in which Tinct exports a checkpoint."""
