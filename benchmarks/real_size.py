"""Saves a pipeline of a real model's size with random weights, for timing and memory.

    uv run python benchmarks/real_size.py FAMILY FOLDER [--blocks N] [--thin]

It has the published configs of the base that Tinct offers for the family, and tokenizers of single letters.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import tinct_core.engine  # noqa: F401 (without it first, diffusers has bitsandbytes ask the Hub for a kernel)

# isort: split
import diffusers
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import tiny
from tinct_core.families.catalog import FAMILIES
from tinct_core.families.components import Denoiser, TextEncoder
from tinct_core.families.entry import Config, FamilyEntry

DTYPES = {"sd15": torch.float32, "sd2": torch.float32, "sdxl": torch.float16, "sd3": torch.float16}
"""The dtype in which a family is usually published, if that is not bf16."""
DEPTHS = ("num_layers", "num_single_layers", "n_layers")
THIN = {
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("d_ff", "intermediate_size", "vocab_size"), 512),
}


def save(family: str, folder: Path, *, blocks: int | None = None, thin: bool = False, **denoiser: Any) -> None:
    """`blocks` cuts a transformer to about so many, and other keywords change the denoiser's config.

    `thin` shrinks the inside of the text encoders that never train.
    """
    entry, small = FAMILIES[family], tiny.pipeline(family)
    base, components = entry.example or entry.bases[0], dict(small.components)
    torch.manual_seed(0)
    torch.set_default_dtype(DTYPES.get(family, torch.bfloat16))
    for name, component in entry.components.items():
        config = dict(entry.published_config(base, name))
        if isinstance(component, Denoiser):
            config = {**(_shallow(config, blocks) if blocks else config), **denoiser}
        if isinstance(component, TextEncoder) and thin and not component.trainable:
            config = _thin(config, components[name].config)
        components[name] = _built(entry, name, config)
    torch.set_default_dtype(torch.float32)
    type(small)(**components).save_pretrained(folder)


def _built(entry: FamilyEntry, name: str, config: Config) -> Any:
    component = entry.components[name]
    if name == "scheduler":
        return getattr(diffusers, component.class_name).from_config(config)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if isinstance(component, TextEncoder):
            model_class = getattr(transformers, component.class_name)
            model = model_class(model_class.config_class(**config))
        else:
            model = getattr(diffusers, component.class_name).from_config(config)
    for key, weight in model.named_parameters():
        if key.endswith("pad_token"):  # Z-Image leaves these uninitialised.
            torch.nn.init.normal_(weight)
    print(f"{name}: {model.num_parameters():,} parameters")
    return model


def _shallow(config: Config, blocks: int) -> Config:
    depths = {key: config[key] for key in DEPTHS if key in config}
    cut = {key: math.ceil(blocks * depth / sum(depths.values()) - 0.5) or 1 for key, depth in depths.items()}
    return {**config, **cut}


def _thin(config: Config, small: Any) -> Config:
    """The encoder's output keeps its real shape, so the denoiser has the same work."""
    if "text_config" in config:
        text = _thin(config["text_config"], small)
        return {"text_config": text, "vision_config": small.vision_config.to_dict()}
    thinned = {key: THIN.get(key, value) for key, value in config.items()}
    return thinned | ({"num_attention_heads": config["num_attention_heads"]} if _ties_heads(config) else {})


def _ties_heads(config: Config) -> bool:
    """Qwen2.5-VL takes a head's width from their number, whatever `head_dim` says."""
    return config.get("rope_parameters", {}).get("mrope_section") == [16, 24, 24]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, help="cut a transformer to about so many blocks")
    parser.add_argument("--thin", action="store_true", help="shrink the inside of the large text encoders")
    save(**vars(parser.parse_args()))
