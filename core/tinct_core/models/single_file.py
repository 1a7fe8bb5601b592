"""What a checkpoint or a VAE in one file is, by its header."""

import re
from pathlib import Path

from tinct_core.catalog import FAMILIES
from tinct_core.family_entry import FamilyEntry
from tinct_core.models import layouts
from tinct_core.models.folder import Folder
from tinct_core.models.header import FP8, Header, stored_under
from tinct_core.models.layouts import LAYOUTS, kind_of
from tinct_core.models.shapes import misfit, transformer_misfit
from tinct_core.models.source import Place, Prediction, Source

FLOATS = {"F16", "BF16", "F32", "F64"}
# The tensors that a quantiser adds, without which the weights beside them are wrong.
QUANTISERS = {
    r"\.(absmax|quant_state\..*|SCB)$": "quantised by bitsandbytes (NF4, FP4 or int8)",
    r"\.(qweight|wscales)$": "packed to 4 bits, as by Nunchaku",
    r"^scaled_fp8$|[._](scale_weight|weight_scale|comfy_quant)": "quantised with scales (scaled fp8, int8 or NVFP4)",
}
STATEMENTS: dict[tuple[str, str], Prediction] = {
    ("modelspec.prediction_type", "v"): "v_prediction",
    ("modelspec.prediction_type", "v_prediction"): "v_prediction",
    ("modelspec.prediction_type", "epsilon"): "epsilon",
    ("modelspec.architecture", "stable-diffusion-v2-768-v"): "v_prediction",
    ("modelspec.architecture", "stable-diffusion-v2-512"): "epsilon",
}
V_IN_YAML = re.compile(rb"^\s*parameterization:\s*[\"']?v\b", re.MULTILINE)


def family_of(header: Header) -> tuple[FamilyEntry, str]:
    """With the Hub repository that completes such a file."""
    kind = kind_of(header, layouts.LOOKALIKES)
    for name, layout in LAYOUTS.items():
        entry = FAMILIES[name]
        if known_base := entry.base_of_single_file(header.tensors, Path(header.location).stem):
            return entry, known_base.location
        if not kind and any(sign.shown_by(header) for sign in layout.signs):
            return entry, entry.example_base
    kind = kind or kind_of(header, layouts.OTHER_KINDS) or "no model that Tinct knows"
    known = ", ".join(FAMILIES[name].title for name in LAYOUTS)
    raise header.refusal(f"is {kind}; a single-file base must be a text-to-image checkpoint of {known}")


def checkpoint_source(header: Header, entry: FamilyEntry, wanted: list[str], folder: Folder) -> Source:
    """Those of the wanted parts that the file holds."""
    slots = LAYOUTS[entry.name].slots
    places = {part: place for part in wanted if part in slots and (place := slots[part].find(header))}
    for part, place in places.items():
        way_out = "set model.parts to a diffusers folder or Hub id of this very model"
        _check_part(header, entry, part, place, folder, way_out)
    return header.source(places)


def unread(header: Header, place: Place) -> list[str]:
    """What a file holds beside this part: other parts by their prefixes, and stray tensors by their names."""
    read = stored_under(place.prefix, header.tensors).keys()
    own = {key.partition(".")[0] for key in read}
    rest = {key.removeprefix(place.prefix) for key in header.tensors} - read
    return sorted({key if (first := key.partition(".")[0]) in own else first for key in rest})


def vae_source(header: Header, entry: FamilyEntry, folder: Folder) -> Source:
    if layouts.ANY_UNET.shown_by(header):
        raise header.refusal("is a whole checkpoint, not a VAE; give it as model.base, or give a VAE's own file")
    place = layouts.VAE_ALONE.find(header)
    if not (place and layouts.ANY_VAE.shown_by(header)):
        kind = kind_of(header, layouts.OTHER_KINDS)
        raise header.refusal(f"is {kind}, not a VAE" if kind else "is not a VAE of the kind that the base has")
    _check_part(header, entry, "vae", place, folder, "use a VAE of the base's family")
    return header.source({"vae": place})


def _check_part(header: Header, entry: FamilyEntry, part: str, place: Place, folder: Folder, way_out: str) -> None:
    tensors, is_transformer = stored_under(place.prefix, header.tensors), place.naming == "transformer"
    versions = f"download the fp16, bf16 or fp32 version{', or plain fp8 with no scales' if is_transformer else ''}"
    for pattern, kind in QUANTISERS.items():
        if any(re.search(pattern, key) for key in tensors):
            raise header.refusal(f"is {kind}; {versions}")
    formats = {each.dtype for key, each in tensors.items() if key.endswith("weight")}
    if packed := formats - FLOATS - (FP8 if is_transformer else set()):
        raise header.refusal(f"is quantised to {min(packed)}; {versions}")
    config = folder.part_config(part)
    try:
        if is_transformer:
            difference = transformer_misfit(entry.header_sizes, config, tensors)
        else:
            difference = misfit(place.naming, config, tensors)
    except (LookupError, TypeError, ValueError):
        raise folder.refusal(f"has an incomplete {part}/config.json; copy or download it again") from None
    if difference:
        raise header.refusal(f"does not fit the {part} of {folder.location}: {difference}; {way_out}")


def stated_prediction(header: Header) -> Prediction | None:
    # The marker comes first: metadata often outlives a merge or a fine-tune that made it untrue.
    if layouts.V_PREDICTION_KEY in header.tensors or _yaml_says_v(header):
        return "v_prediction"
    return next((said for (key, value), said in STATEMENTS.items() if header.metadata.get(key) == value), None)


def _yaml_says_v(header: Header) -> bool:
    """Models older than the marker come with a config for A1111, under the checkpoint's own name."""
    config = Path(header.location).with_suffix(".yaml")
    if header.revision or not config.is_file():
        return False
    try:
        with config.open("rb") as file:
            return bool(V_IN_YAML.search(file.read(2**16)))
    except OSError as error:
        raise header.refusal(f"has a {config.name} beside it that cannot be read: {error.strerror}") from None
