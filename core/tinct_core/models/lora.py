"""What a LoRA file is, by its header. Each trainer spells the same keys in its own way."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from tinct_core.catalog import FAMILIES
from tinct_core.errors import Refusal
from tinct_core.family_entry import FamilyEntry
from tinct_core.files import sha256
from tinct_core.models.header import Header, read_header

DENOISER = "denoiser"
PREFIXES = {
    r"(lora_te2|text_encoder_2)_(text_model_)?": "text_encoder_2",
    r"(lora_te3|text_encoder_3)_": "text_encoder_3",
    r"(lora_te1?|text_encoder)_(text_model_)?": "text_encoder",
    r"(lora_)?(unet|transformer(?!_blocks))_|(model_)?diffusion_model_|base_model_model_|": DENOISER,
}
MATRICES = {
    r"[._](lora_linear_layer|lora)[._](down|A)(\.default)?\.weight$": "down",
    r"[._](lora_linear_layer|lora)[._](up|B)(\.default)?\.weight$": "up",
    r"\.alpha$": "alpha",
}
OTHER_KINDS = {"hada_w": "LoHa", "lokr_w": "LoKr", "dora_scale|magnitude_vector": "DoRA", "lora_mid": "Tucker LoCon"}


class Key(NamedTuple):
    part: str
    layer: str
    """With underscores for dots, as kohya has it."""
    matrix: str | None


class StartingLora(BaseModel):
    sha256: str
    name: str
    ranks: list[int]
    """The most common first."""
    text_encoders: list[str]


def split_key(key: str) -> Key:
    pattern, matrix = next(((each, name) for each, name in MATRICES.items() if re.search(each, key)), ("$", None))
    # Early diffusers wrote `attn1.processor.to_out` for `attn1.to_out.0`.
    layer = (
        re.sub(pattern, "", key).replace("processor.to_out", "to_out.0").replace(".processor.", ".").replace(".", "_")
    )
    prefix, part = next((each, name) for each, name in PREFIXES.items() if re.match(each, layer))
    return Key(part, re.sub(f"^({prefix})", "", layer, count=1), matrix)


def lora_header(field: str, location: str, entry: FamilyEntry) -> Header:
    header = read_header(field, location)
    for pattern, kind in OTHER_KINDS.items():
        if any(re.search(pattern, key) for key in header.tensors):
            raise header.refusal(f"is a {kind}, and only a plain LoRA or LoCon can be used here")
    if not any(split_key(key).matrix == "down" for key in header.tensors):
        raise header.refusal("is not a LoRA; a whole model is given as model.base")
    stated = header.metadata.get("ss_base_model_version")
    other = next((each for each in FAMILIES.values() if stated in each.kohya_version), entry)
    if other is not entry:
        raise header.refusal(f"was made for {other.title}, and the base is {entry.title}; match them")
    return header


def inspect_start(location: str, entry: FamilyEntry) -> StartingLora:
    if not Path(location).is_absolute():
        raise Refusal.of("method.start_from", f"{location} is not an absolute path on the server")
    header = lora_header("method.start_from", location, entry)
    keys = {split_key(key): stored for key, stored in header.tensors.items()}
    encoders = sorted({key.part for key in keys} - {DENOISER})
    if frozen := [part for part in encoders if part not in entry.trainable_encoders]:
        raise header.refusal(f"adapts a {frozen[0]}, which {entry.title} lacks or Tinct does not train")
    ranks = Counter(stored.shape[0] for key, stored in keys.items() if key.matrix == "down" and stored.shape)
    return StartingLora(
        sha256=sha256(Path(location)),
        name=Path(location).name,
        ranks=[rank for rank, _ in ranks.most_common()],
        text_encoders=encoders,
    )
