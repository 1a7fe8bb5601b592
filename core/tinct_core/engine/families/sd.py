"""Stable Diffusion 1.5 and 2."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from diffusers import StableDiffusionPipeline
from torch import Tensor

from tinct_core.data.buckets import Crop
from tinct_core.engine.families import clip
from tinct_core.engine.families.base import Conditioning, Family

ATTENTION = rf"attn[12]\.to_(q|k|v|out\.0)|{clip.ATTENTION}"
UNET_TARGETS = {"attention": ATTENTION, "all-linear": rf"{ATTENTION}|ff\.net\.(0\.proj|2)|{clip.FEED_FORWARD}"}


class StableDiffusion(Family):
    pipeline_class = StableDiffusionPipeline
    without_extras: ClassVar[Mapping[str, Any]] = {
        "safety_checker": None,
        "feature_extractor": None,
        "image_encoder": None,
        "requires_safety_checker": False,
    }
    targets = UNET_TARGETS

    def encode_text(self, captions: Sequence[str]) -> Conditioning:
        encoder = self.pipeline.text_encoder
        chunks = clip.Chunks([self.pipeline.tokenizer], captions, self.options.caption_tokens)
        return chunks.joined(encoder.final_layer_norm(chunks.run(0, encoder).hidden_states[-self.options.clip_skip]))

    def predict(self, latents: Tensor, timesteps: Tensor, text: Conditioning, crops: Sequence[Crop]) -> Tensor:
        unet, mask = self.pipeline.unet, clip.attention_mask(text)
        prediction: Tensor = unet(latents, timesteps, text["prompt_embeds"], encoder_attention_mask=mask).sample
        return prediction

    def unused_layers(self) -> list[str]:
        encoder = self.pipeline.text_encoder
        return clip.last_layers("text_encoder", encoder, self.options.clip_skip - 1) if encoder else []

    def adapter_key(self, part: str, layer: str) -> str:
        return "lora_unet_" + layer.replace(".", "_") if part == "unet" else clip.clip_key("lora_te", layer)
