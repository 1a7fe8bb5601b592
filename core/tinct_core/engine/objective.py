"""The noise process: what the denoiser is shown, what it should answer, and how much that counts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tinct_core.engine.chance import normal


class Noised(NamedTuple):
    latents: Tensor
    timestep: float
    target: Tensor
    weight: float


@dataclass(frozen=True)
class Diffusion:
    alphas_cumprod: tuple[float, ...]
    predicts_velocity: bool
    min_snr_gamma: float = 0
    noise_offset: float = 0

    def draw(self, clean: Tensor, chance: np.random.Generator) -> Noised:
        timestep = int(chance.integers(len(self.alphas_cumprod)))
        noise = normal(chance, clean.shape) + self.noise_offset * normal(chance, (len(clean), 1, 1))
        return self.at(timestep, clean, noise)

    def at(self, timestep: int, clean: Tensor, noise: Tensor) -> Noised:
        alpha = self.alphas_cumprod[timestep]
        signal, sigma = alpha**0.5, (1 - alpha) ** 0.5
        target = signal * noise - sigma * clean if self.predicts_velocity else noise
        return Noised(signal * clean + sigma * noise, timestep, target, self.weight(alpha / (1 - alpha)))

    def weight(self, snr: float) -> float:
        gamma = self.min_snr_gamma
        if not gamma:
            return 1.0
        # The second is min(snr, gamma) / snr, written so that it holds at an SNR of zero.
        return min(snr, gamma) / (snr + 1) if self.predicts_velocity else gamma / max(snr, gamma)
