"""Drawing a picture with the stock pipeline, for previews and class pictures."""

import torch
from PIL import Image

from tinct_core.engine.families.base import Conditioning, Family
from tinct_core.engine.hardware import Device


@torch.no_grad()
def draw(
    family: Family, text: Conditioning, device: Device, *, size: int, steps: int, guidance: float, seed: int
) -> Image.Image:
    """`text` holds the prompt, then the negative prompt. The VAE is on the device only meanwhile."""
    text = {name: tensor.to(device.place, torch.float32) for name, tensor in text.items()}
    prompts = {name: tensor[:1] for name, tensor in text.items()}
    negatives = {f"negative_{name}": tensor[1:] for name, tensor in text.items()}
    pipeline, chance = family.pipeline, torch.Generator().manual_seed(seed)
    side = size // pipeline.vae_scale_factor
    noise = torch.randn(1, pipeline.vae.config.latent_channels, side, side, generator=chance)
    try:
        pipeline.vae.to(device.place)
        with device.autocast():
            latents = pipeline(
                **prompts,
                **negatives,
                latents=noise,
                generator=chance,
                width=size,
                height=size,
                num_inference_steps=steps,
                guidance_scale=guidance,
                output_type="latent",
            ).images
        pixels = family.decode_latents(latents.float())  # Outside autocast: SDXL's VAE overflows in fp16.
    finally:
        pipeline.vae.to("cpu")
    if not pixels.isfinite().all():
        raise FloatingPointError("the picture holds NaN or infinity")
    picture: Image.Image = pipeline.image_processor.postprocess(pixels)[0]
    return picture
