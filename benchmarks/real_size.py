"""Saves a pipeline of a real model's size with random weights, for timing and memory.

uv run python benchmarks/real_size.py sd15 FOLDER
"""

import sys
from typing import Any

from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

from tinct_core.engine.demo_base import letter_tokenizer


def sd15(widths: tuple[int, ...] = (320, 640, 1280, 1280)) -> Any:
    text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, num_hidden_layers=12)
    return StableDiffusionPipeline(
        vae=AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            sample_size=512,
        ),
        text_encoder=CLIPTextModel(text),
        tokenizer=letter_tokenizer(),
        unet=UNet2DConditionModel(sample_size=64, cross_attention_dim=768, block_out_channels=widths),
        scheduler=PNDMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


if __name__ == "__main__":
    family, folder = sys.argv[1:]
    pipeline = {"sd15": sd15}[family]()
    for name in ("unet", "text_encoder", "vae"):
        print(f"{name}: {getattr(pipeline, name).num_parameters():,} parameters")
    pipeline.save_pretrained(folder)
