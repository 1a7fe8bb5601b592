"""Stable Diffusion XL."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from diffusers import StableDiffusionXLPipeline
from torch import Tensor

from tinct_core.data.buckets import Crop
from tinct_core.engine.families import clip
from tinct_core.engine.families.base import Conditioning, Family
from tinct_core.engine.families.sd import UNET_TARGETS


class StableDiffusionXL(Family):
    pipeline_class = StableDiffusionXLPipeline
    without_extras: ClassVar[Mapping[str, Any]] = {
        "feature_extractor": None,
        "image_encoder": None,
        "add_watermarker": False,
    }
    targets = UNET_TARGETS

    def encode_text(self, captions: Sequence[str]) -> Conditioning:
        pipeline = self.pipeline
        chunks = clip.Chunks([pipeline.tokenizer, pipeline.tokenizer_2], captions, self.options.caption_tokens)
        first, second = chunks.run(0, pipeline.text_encoder), chunks.run(1, pipeline.text_encoder_2)
        hidden = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        zeroed = pipeline.config.force_zeros_for_empty_prompt
        kept = torch.tensor([[bool(caption) or not zeroed] for caption in captions], device=hidden.device)
        text = chunks.joined(hidden)
        text["prompt_embeds"] = text["prompt_embeds"] * kept[..., None]
        return text | {"pooled_prompt_embeds": chunks.first(second.text_embeds) * kept}

    def predict(self, latents: Tensor, timesteps: Tensor, text: Conditioning, crops: Sequence[Crop]) -> Tensor:
        sizes = [[*reversed(crop.original), crop.top, crop.left, *reversed(crop.bucket)] for crop in crops]
        added = {
            "text_embeds": text["pooled_prompt_embeds"],
            "time_ids": torch.tensor(sizes, dtype=torch.float32, device=latents.device),  # bf16 would round them.
        }
        unet = self.pipeline.unet
        prediction: Tensor = unet(
            latents,
            timesteps,
            text["prompt_embeds"],
            added_cond_kwargs=added,
            encoder_attention_mask=clip.attention_mask(text),
        ).sample
        return prediction

    def unused_layers(self) -> list[str]:
        # The second encoder's last layer is used, by the pooled embedding.
        encoder = self.pipeline.text_encoder
        return [*clip.last_layers("text_encoder", encoder, 1), "text_encoder.final_layer_norm"] if encoder else []

    def adapter_key(self, part: str, layer: str) -> str:
        if part == "unet":
            return "lora_unet_" + self._sgm_name(layer).replace(".", "_")
        return clip.clip_key("lora_te1" if part == "text_encoder" else "lora_te2", layer)

    def _sgm_name(self, layer: str) -> str:
        """An attention block's layer in the original SDXL, which numbers the blocks of each side in one row."""
        block, _, within = layer.partition(".attentions.")
        index, _, rest = within.partition(".")
        if block == "mid_block":
            return f"middle_block.1.{rest}"
        side, level = block.split(".")
        position = int(level) * (self.pipeline.unet.config.layers_per_block + 1) + int(index)
        return (
            f"input_blocks.{position + 1}.1.{rest}" if side == "down_blocks" else f"output_blocks.{position}.1.{rest}"
        )

    def latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        vae = self.pipeline.vae
        if vae.config.latents_mean is None or vae.config.latents_std is None:
            return super().latent_statistics()
        mean, deviation = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        return mean.view(1, -1, 1, 1), vae.config.scaling_factor / deviation.view(1, -1, 1, 1)
