"""Drawing a picture with the stock pipeline, for previews and class pictures."""

import torch
from PIL import Image
from torch import Tensor

from tinct_core.engine.families.base import Conditioning, Family
from tinct_core.engine.hardware import Device


@torch.no_grad()
def denoise(
    family: Family, text: Conditioning, device: Device, size: int, *, steps: int, guidance: float, seed: int
) -> Tensor:
    """The picture's latents, as training has them. `text` holds the prompt, then the negative prompt."""
    text = {
        name: tensor.to(device.place, torch.float32 if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in text.items()
    }
    chance, side = torch.Generator().manual_seed(seed), size // family.pipeline.vae_scale_factor
    # Drawn here in fp32, or each precision would start from other noise.
    noise = torch.randn(1, family.latent_channels, side, side, generator=chance)
    with device.autocast():
        latents = family.sample(
            text,
            noise,
            guidance,
            generator=chance,
            width=size,
            height=size,
            num_inference_steps=steps,
            output_type="latent",  # Decoded outside autocast: SDXL's VAE overflows in fp16.
        )
    return latents.float()


@torch.no_grad()
def decode(family: Family, latents: Tensor) -> Image.Image:
    """The VAE is on the device only meanwhile."""
    try:
        family.pipeline.vae.to(latents.device)
        try:
            pixels = family.decode_latents(latents)
        except torch.OutOfMemoryError:  # At 1024 px it takes 3 GiB at once.
            family.pipeline.vae.enable_tiling()
            pixels = None
        if pixels is None:  # Outside the handler, whose traceback would hold on to the memory.
            pixels = family.decode_latents(latents)
    finally:
        family.pipeline.vae.to("cpu")
    if not pixels.isfinite().all():
        raise FloatingPointError("the picture holds NaN or infinity")
    picture: Image.Image = family.pipeline.image_processor.postprocess(pixels)[0]
    return picture
