"""Generates pictures with the family's stock diffusers pipeline, for previews and class pictures."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tinct_core.engine.model.family import Conditioning, Family, moved_to
from tinct_core.engine.runtime.device import ComputeDevice
from tinct_core.engine.runtime.out_of_memory import is_out_of_memory
from tinct_core.families.entry import Sampling
from tinct_core.planner.stage_memory import BYTES_TO_DECODE_A_PIXEL, TILE_SIDES
from tinct_core.system.host_memory import free_host_memory


@torch.no_grad()
def denoise(
    family: Family,
    text: Conditioning,
    device: ComputeDevice,
    size: tuple[int, int],
    sampling: Sampling,
    seed: int,
    should_stop: Callable[[], bool] = lambda: False,
) -> Tensor:
    """Generates one batch of latents, `[prompts, C, H/8, W/8]`. Prompt number `i` gets the seed `seed + i`.

    `text` holds the prompts, then the negative prompt. `size` is the width and the height.
    `should_stop` is asked after each denoising step; if it says so, the latents come back unfinished.
    """
    text = moved_to(device.torch_device, text)
    text = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in text.items()}
    width, height = size
    prompts, scale = len(next(iter(text.values()))) - 1, family.pipeline.vae_scale_factor
    # Each picture has its own generator, so that it does not depend on the rest of the batch.
    rngs = [torch.Generator().manual_seed(seed + index) for index in range(prompts)]
    # The noise is drawn here in fp32, or each precision would start from other noise.
    noise = [torch.randn(family.latent_channels, height // scale, width // scale, generator=rng) for rng in rngs]

    def after_step(pipeline: Any, *_: object) -> dict[str, Tensor]:
        pipeline._interrupt = should_stop()  # An exception instead would leave sharded weights gathered.
        return {}

    with device.autocast():
        latents = family.sample(
            text,
            torch.stack(noise),
            sampling.guidance,
            generator=rngs,
            width=width,
            height=height,
            num_inference_steps=sampling.steps,
            callback_on_step_end=after_step,
            output_type="latent",  # Decoding is outside autocast, since SDXL's VAE overflows in fp16.
        )
    return latents.float()


@torch.no_grad()
def decode(family: Family, latents: Tensor) -> Image.Image:
    """Decodes one picture's latents, `[1, C, H/8, W/8]`. The VAE is on the device only meanwhile."""
    try:
        family.pipeline.vae.to(latents.device)
        pixels = _decode_within_memory(family, latents)
    finally:
        family.pipeline.vae.to("cpu")
    if not pixels.isfinite().all():
        raise FloatingPointError("the picture holds NaN or infinity")
    picture: Image.Image = family.pipeline.image_processor.postprocess(pixels)[0]
    return picture


def _decode_within_memory(family: Family, latents: Tensor) -> Tensor:
    """Decodes the picture whole, which takes 5 GiB at 1024 px, or else in the largest tiles that fit."""
    longest = max(latents.shape[2:]) * family.pipeline.vae_scale_factor
    sides = [None, *(side for side in TILE_SIDES if side < longest)]
    if latents.device.type == "cpu":  # The host raises no OOM to fall back on.
        room = free_host_memory() / BYTES_TO_DECODE_A_PIXEL
        whole = math.prod(latents.shape[2:]) * family.pipeline.vae_scale_factor**2
        sides = [side for side in sides if (side**2 if side else whole) <= room] or sides[-1:]
    while True:
        side = sides.pop(0)
        try:
            with family.tiled_vae(side) if side else nullcontext():
                return family.decode_latents(latents)
        except Exception as error:
            if not (sides and is_out_of_memory(error)):
                raise
