"""The pretrained models that judge previews. They run on the CPU, to take none of the VRAM that training planned on."""

import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from pathlib import Path
from threading import Thread
from typing import Any, Protocol

import numpy as np
import torch
from huggingface_hub.utils._xet import abort_xet_session
from PIL import Image, ImageOps
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import normalize

from tinct_core.config.values import HUB_ID
from tinct_core.system import hub
from tinct_core.system.errors import Refusal
from tinct_core.system.files import sha256

log = logging.getLogger(__name__)

FILES = ["config.json", "model.safetensors"]
PROMPT_SCORER_FILES = [*FILES, "preprocessor_config.json", "tokenizer.json"]
PROMPT_SCORER_CLASSES = {"siglip": "SiglipModel", "clip": "CLIPModel"}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SECONDS_BETWEEN_POLLS = 0.5

Waiting = Callable[[float | None], None]
"""Is called again and again while a model is fetched, with the share done if known. It raises to give that up."""


class Embedder:
    """Embeds pictures with DINOv2."""

    def __init__(self, location: str, waiting: Waiting = lambda _: None) -> None:
        folder = _fetch("samples.scorer", location, FILES, waiting)
        self.fingerprint = [sha256(folder / name) for name in FILES]
        if not (model := _load("Dinov2Model", folder)):
            raise Refusal.of("samples.scorer", f"{location} is not a DINOv2 model")
        self._model = model

    @torch.no_grad()
    def __call__(self, picture: Image.Image) -> Tensor:
        """Returns the class token at unit length, `[D]`, for the central 224 px of the picture scaled to 256."""
        square = ImageOps.fit(picture, (256, 256)).crop((16, 16, 240, 240))
        return normalize(self._model(_pixels(square, IMAGENET_MEAN, IMAGENET_STD)).pooler_output)[0]


class PromptScorer(Protocol):
    """Judges how well a picture fits each of the texts that it was made for."""

    def __call__(self, picture: Image.Image) -> Tensor:
        """Returns a logit for each text, `[T]`. The difference of two is the log odds that one fits better."""


class ContrastiveScorer:
    """A `PromptScorer` that runs SigLIP or CLIP. It keeps the texts' embeddings, and drops the text model."""

    @torch.no_grad()
    def __init__(self, location: str, texts: Sequence[str], waiting: Waiting = lambda _: None) -> None:
        folder = _fetch("samples.prompt_scorer", location, PROMPT_SCORER_FILES, waiting)
        name = PROMPT_SCORER_CLASSES.get(json.loads((folder / "config.json").read_bytes()).get("model_type"))
        if not (name and (model := _load(name, folder))):
            raise Refusal.of("samples.prompt_scorer", f"{location} is neither a SigLIP nor a CLIP model")
        preprocessing = json.loads((folder / "preprocessor_config.json").read_bytes())
        self._mean, self._std = preprocessing["image_mean"], preprocessing["image_std"]
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.enable_truncation(length := model.config.text_config.max_position_embeddings)
        # Both were trained on texts padded to the full length with the end token.
        ids = [[*text.ids, *text.ids[-1:] * length][:length] for text in map(tokenizer.encode, texts)]
        self._texts = normalize(model.get_text_features(torch.tensor(ids)).pooler_output) * model.logit_scale.exp()
        del model.text_model
        self._model = model

    @torch.no_grad()
    def __call__(self, picture: Image.Image) -> Tensor:
        side = self._model.config.vision_config.image_size
        pixels = _pixels(picture.resize((side, side)), self._mean, self._std)  # A crop could cut what was asked for.
        logits: Tensor = self._texts @ normalize(self._model.get_image_features(pixels).pooler_output)[0]
        return logits


def _fetch(field: str, location: str, files: list[str], waiting: Waiting) -> Path:
    """Returns the model's folder. The Hub's client gives up on silence, so a download that goes on is no hang."""
    if not HUB_ID.fullmatch(location):
        return Path(location)
    log.info("Fetching %s from the Hub or its cache, for %s.", location, field)
    folder, share_done, is_wanted = Future[Path](), None, True

    def note_progress(share: float) -> None:
        nonlocal share_done
        share_done = share
        if not is_wanted:  # Python would wait at its exit for the client's own threads.
            raise CancelledError

    def download() -> None:
        try:
            with hub.reporting_downloads_to(note_progress):
                folder.set_result(hub.snapshot(field, location, files))
        except Exception as error:
            folder.set_exception(error)

    Thread(target=download, daemon=True).start()  # An executor's thread would keep an interrupted process alive.
    try:
        while wait([folder], SECONDS_BETWEEN_POLLS).not_done:
            waiting(share_done)
    except BaseException:
        is_wanted = False
        # A transfer over Xet runs outside Python. The client ends it in this way on Ctrl-C.
        abort_xet_session()  # type: ignore[no-untyped-call]
        raise
    return folder.result()


def _load(class_name: str, folder: Path) -> Any:
    """Loads a transformers model, or returns None if the folder lacks some of its weights."""
    import transformers  # A model's import takes a second.

    model_class = getattr(transformers, class_name)
    model, loading = model_class.from_pretrained(
        folder,
        config=model_class.config_class.from_json_file(folder / "config.json"),
        attn_implementation="sdpa",  # A config could name a kernel to fetch from the Hub.
        use_safetensors=True,
        dtype=torch.float32,
        output_loading_info=True,
    )
    return None if loading["missing_keys"] else model


def _pixels(picture: Image.Image, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    return torch.from_numpy((np.asarray(picture) / 255 - mean) / std).float().permute(2, 0, 1)[None]
