"""The header of a .safetensors file, on disk or on the Hub, and why a file has none."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from tinct_core import hub
from tinct_core.errors import Refusal
from tinct_core.models.source import Place, Source
from tinct_core.values import HUB_ID

PICKLES = (".ckpt", ".pt", ".pth", ".bin")
SUFFIXES = (".safetensors", ".gguf", *PICKLES)
HUB_FILE = re.compile(rf"(?P<repository>{HUB_ID.pattern})/(?P<name>([^./][^/]*/)*[^/]+\.(?i:safetensors))", re.ASCII)

# What checkpoints keep beside a part's weights, often in another number format.
NOT_WEIGHTS = re.compile(
    r"(position_ids|logit_scale|attn_mask)$|^(loss|model_ema)\."
    r"|^(vae|first_stage_model|text_encoders)\."  # The other parts, beside a denoiser with no prefix.
    r"|^(norm_final|last\.up|last\.down)\.weight$"  # In some files of Z-Image and Krea 2, whose models have none.
)
FP8 = {"F8_E4M3", "F8_E5M2"}

IS_PICKLE = "is a pickle, which can run code when it is loaded; download the .safetensors version of the model"
DAMAGED = "is cut off or damaged; download it again"
BY_FIRST_BYTES = {
    rb"(?s).{4}\0{4}\{": DAMAGED,
    rb"PK\x03\x04|\x80[\x02-\x05]": IS_PICKLE,
    rb"GGUF": "is a quantised GGUF file; download the .safetensors version of the model",
    rb"version https://git-lfs": "is a git-lfs pointer, not the model; run `git lfs pull`, or download the file itself",
    rb"(\xef\xbb\xbf)?\s*(<|\{\s*\")": (
        "is a web page or a server's error, not a model; the site probably wanted a login, so download it again"
    ),
    rb"\Z": "is empty; download it again",
}


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Header:
    field: str
    location: str
    revision: str | None
    tensors: Mapping[str, StoredTensor]
    metadata: Mapping[str, str]

    def refusal(self, cause: str) -> Refusal:
        return Refusal.of(self.field, f"{self.location} {cause}")

    def source(self, places: dict[str, Place]) -> Source:
        return Source(location=self.location, revision=self.revision, places=places)


def is_single_file(location: str) -> bool:
    """A file need have no suffix: a link into the Hub's cache ends at a bare hash."""
    path = Path(location)
    if path.is_absolute() and path.exists():
        return path.is_file()
    return location.lower().endswith(SUFFIXES)


def stored_in(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and the metadata."""
    with safe_open(path, "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        tensors = {key: StoredTensor(tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
        return tensors, file.metadata() or {}


def stored_under(prefix: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A part's weights, by their names without the prefix."""
    within = {key.removeprefix(prefix): each for key, each in tensors.items() if key.startswith(prefix)}
    return {key: each for key, each in within.items() if not NOT_WEIGHTS.search(key)}


def weights_under(prefix: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """As `stored_under`, but in the formats in which they are loaded.

    Either 16-bit format holds fp8 exactly. Files in bf16 or fp8 often keep a few tensors in fp32, as SD3's may its
    table of positions, and those few must not double the size of all the rest.
    """
    weights, sizes = stored_under(prefix, tensors), Counter[str]()
    for key, each in weights.items():
        if key != "pos_embed":
            sizes[each.dtype] += math.prod(each.shape)
    if sizes.keys() - FP8 == {"F16"}:
        loaded = "F16"
    elif not FP8.isdisjoint(sizes) or sizes["BF16"] > 0.9 * sizes.total():
        loaded = "BF16"
    else:
        return weights
    return {key: StoredTensor(each.shape, loaded) for key, each in weights.items()}


def read_header(field: str, location: str) -> Header:
    if location.lower().endswith(PICKLES):
        raise Refusal.of(field, f"{location} {IS_PICKLE}")
    if Path(location).is_absolute():
        return _from_disk(field, location, None, Path(location))
    if match := HUB_FILE.fullmatch(location):
        return _from_hub(field, match["repository"], match["name"])
    cause = "is neither an absolute path nor a file on the Hub such as owner/name/model.safetensors"
    raise Refusal.of(field, f"{location} {cause}")


def _from_disk(field: str, location: str, revision: str | None, path: Path) -> Header:
    try:
        if not path.is_file():
            raise Refusal.of(field, f"{location} is not a file; check the path")
        with path.open("rb") as file:
            start = file.read(256)
        return Header(field, location, revision, *stored_in(path))
    except SafetensorError:
        causes = (cause for pattern, cause in BY_FIRST_BYTES.items() if re.match(pattern, start))
        cause = next(causes, "is not a .safetensors file; check the path, or download it again")
    except OSError as error:
        cause = f"cannot be read: {error.strerror or error}"
    raise Refusal.of(field, f"{location} {cause}")


def _from_hub(field: str, repository: str, name: str) -> Header:
    # A client of its own, as `snapshot_download` makes: the shared one keeps the endpoint that it was imported with.
    location, client = f"{repository}/{name}", huggingface_hub.HfApi()
    with hub.refusals(field, repository):
        try:
            revision = client.resolve_revision(repository).resolved
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str):
                return _from_disk(field, location, revision, Path(cached))
            if name not in client.list_repo_files(repository, revision=revision):
                raise Refusal.of(field, f"{repository} holds no {name}; check the file's name")
            remote = client.parse_safetensors_file_metadata(repository, name, revision=revision)
        except hub_errors.SafetensorsParsingError:
            cause = "is not a .safetensors file"
        except (hub_errors.RevisionResolutionError, hub_errors.OfflineModeIsEnabled, httpx2.TransportError):
            cause = "is not a local file, is not cached, and could not be had from the Hub; check the network"
        else:
            tensors = {key: StoredTensor(tuple(each.shape), each.dtype) for key, each in remote.tensors.items()}
            return Header(field, location, revision, tensors, remote.metadata)
    raise Refusal.of(field, f"{location} {cause}")
