"""Captions a data set with one of transformers' image-to-text models, or with a WD14 tagger."""

import logging
import secrets
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tinct_core.config.job import Hardware
from tinct_core.data.captions import with_trigger
from tinct_core.data.pictures import BadPicture, decode_small
from tinct_core.engine.runtime.device import choose_device
from tinct_core.system.errors import Failure, Refusal
from tinct_core.system.wording import gist
from tinct_core.uploads.datasets.captioning import FIELD, Captioning, find_captioner, is_tagger
from tinct_core.uploads.datasets.history import Undone
from tinct_core.uploads.datasets.store import Datasets

log = logging.getLogger(__name__)

INSTRUCTION = "Write a one-sentence caption for this picture: its subject, what it is doing, and the setting."
MAX_NEW_TOKENS = 75  # This is as much as CLIP reads at a time.
LARGEST_SIDE = 1024


def caption_dataset(
    datasets: Datasets, id: str, request: Captioning, track: Callable[[str, Collection[str]], Iterator[str]]
) -> int:
    """Captions the pictures that the request applies to, and returns how many captions it wrote.

    `track` yields the items of a stage and reports progress. Run again with the same request, this resumes.
    """
    wanted = {entry.file: entry for entry in request.select(datasets.entries(id))}
    if not wanted:
        return 0
    describe, written, key = load_model(request), 0, secrets.token_hex(4)
    for file in track("captioning", wanted.keys()):
        try:
            caption = describe(decode_small(wanted[file].path, LARGEST_SIDE))
        except BadPicture as error:
            datasets.summary(id)  # This raises NotFound if the picture went with its data set.
            log.warning("Skipped %s, which %s", file, error)
            continue
        if not caption:
            log.warning("Skipped %s, of which the model said nothing", file)
            continue
        caption = with_trigger(caption, request.trigger)
        try:
            written += datasets.editor(id).set_generated_caption(wanted[file], caption, request.recipe, key)
        except Undone:
            log.info("Stopped, since its captions were undone.")
            break
    return written


def load_model(request: Captioning) -> Callable[[Image.Image], str]:
    """Downloads and loads the request's model, and returns a function that gives a picture's caption."""
    folder = find_captioner(request, download=True)
    if is_tagger(folder):
        from tinct_core.engine.tasks.tagger import Tagger  # Other tasks need not load ONNX Runtime.

        return Tagger(request, folder).describe
    return Captioner(request, folder).describe


class Captioner:
    """An image-to-text model, loaded for one request. It may be a chat model or a plain captioning model."""

    def __init__(self, request: Captioning, folder: Path) -> None:
        self._request, self._device = request, choose_device(Hardware())

        def load(auto_class: Any, **options: Any) -> Any:
            return auto_class.from_pretrained(folder, trust_remote_code=False, local_files_only=True, **options)

        try:
            self._processor = load(AutoProcessor)
            # A VisionEncoderDecoder may have no processor that joins the two.
            self._images = getattr(self._processor, "image_processor", None) or load(AutoImageProcessor)
            self._tokenizer = getattr(self._processor, "tokenizer", None) or load(AutoTokenizer)
            self._model, loading = load(
                AutoModelForImageTextToText, use_safetensors=True, dtype=self._device.dtype, output_loading_info=True
            )
        except Exception as error:  # The loaders raise errors of every kind.
            cause = f"cannot be loaded as an image-to-text model ({gist(error)}); choose another"
            raise Refusal.of(FIELD, f"{request.model} {cause}") from error
        # transformers fills missing weights with random numbers. An encoder's pooler plays no part in a caption.
        if missing := sorted(key for key in loading["missing_keys"] if ".pooler." not in key):
            cause = f"has no weights for {missing[0]}; choose a model made for captions"
            raise Refusal.of(FIELD, f"{request.model} {cause}")
        self._model.to(self._device.torch_device)
        if hasattr(self._images, "do_image_splitting"):
            self._images.do_image_splitting = False  # Tiling is for documents, and costs up to 17 times as much.

    @torch.inference_mode()
    def describe(self, picture: Image.Image) -> str:
        """Returns a caption on one line. Decoding is greedy, so the same picture gets the same caption."""
        is_chat = bool(getattr(self._processor, "chat_template", None))
        try:
            inputs = self._chat_inputs(picture) if is_chat else self._plain_inputs(picture)
            inputs = inputs.to(self._device.torch_device, dtype=self._device.dtype)
            tokens = self._model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=MAX_NEW_TOKENS)[0]
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            cause = f"{self._request.model} could not caption a picture ({gist(error)})"
            raise Failure(f"{cause}; try another model or a shorter prompt", "unusable") from error
        if is_chat and not self._model.config.is_encoder_decoder:
            tokens = tokens[inputs["input_ids"].shape[1] :]
        return " ".join(self._tokenizer.decode(tokens, skip_special_tokens=True).replace("\0", "").split())

    def _chat_inputs(self, picture: Image.Image) -> Any:
        content = [{"type": "image", "image": picture}, {"type": "text", "text": self._request.prompt or INSTRUCTION}]
        chat = [{"role": "user", "content": content}]
        return self._processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def _plain_inputs(self, picture: Image.Image) -> Any:
        """Returns the inputs for a model with no chat template, which continues the prompt."""
        prefix = self._request.prompt
        if self._model.config.model_type != "vision-encoder-decoder":
            return self._processor(images=picture, text=prefix, return_tensors="pt")
        inputs = self._images(images=picture, return_tensors="pt")
        if prefix:  # Its encoder takes no text, so the prompt is the start of the decoder's output.
            tokens = self._tokenizer(prefix, add_special_tokens=False, return_tensors="pt")
            inputs["decoder_input_ids"] = tokens.input_ids
        return inputs
