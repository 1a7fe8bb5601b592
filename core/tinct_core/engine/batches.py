"""The examples of each step, and their tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from tinct_core.data.buckets import Crop, Size
from tinct_core.data.scan import Picture
from tinct_core.engine.cache import LatentCache, TextCache
from tinct_core.engine.chance import generator, normal
from tinct_core.engine.families.base import Conditioning
from tinct_core.engine.objective import Diffusion, Noised
from tinct_core.engine.order import Order
from tinct_core.job import Job


@dataclass(frozen=True)
class Example:
    step: int
    slot: int
    picture: Picture
    crop: Crop
    weight: float
    """Its share of the step's loss."""


@dataclass(frozen=True)
class Batch:
    """Examples of one size, on the host."""

    latents: Tensor
    timesteps: Tensor
    targets: Tensor
    weights: Tensor
    crops: list[Crop]
    captions: list[str]
    text: Conditioning | None
    """None where the text encoders train, and so run in the forward pass."""


@dataclass
class Batches:
    job: Job
    pictures: Sequence[Picture]
    class_pictures: Sequence[Picture]
    latents: LatentCache
    text: TextCache | None
    objective: Diffusion

    def __post_init__(self) -> None:
        self._order = Order(self.pictures, self.job.train.batch_size, self.job.seed)

    def examples(self, step: int) -> list[Example]:
        size, prior = self.job.train.batch_size, self.job.prior
        positions = range((step - 1) * size, step * size)
        chosen = [(self._order.at(position), 1 / size) for position in positions]
        if prior:
            rotation = self.class_pictures
            chosen += [(rotation[position % len(rotation)], prior.weight / size) for position in positions]
        return [
            Example(step, slot, picture, picture.crop(flipped=self._flips(picture, step, slot)), weight)
            for slot, (picture, weight) in enumerate(chosen)
        ]

    def collate(self, examples: Sequence[Example]) -> Batch:
        noised = [self._noised(example) for example in examples]
        captions = [example.picture.caption for example in examples]
        return Batch(
            latents=torch.stack([each.latents for each in noised]),
            timesteps=torch.tensor([each.timestep for each in noised], dtype=torch.float32),
            targets=torch.stack([each.target for each in noised]),
            weights=torch.tensor(
                [each.weight * example.weight for each, example in zip(noised, examples, strict=True)]
            ),
            crops=[example.crop for example in examples],
            captions=captions,
            text=self.text.get(captions) if self.text else None,
        )

    def _flips(self, picture: Picture, step: int, slot: int) -> bool:
        return picture.flip and generator(self.job.seed, "flip", step, slot).random() < 0.5

    def _noised(self, example: Example) -> Noised:
        chance = generator(self.job.seed, "noise", example.step, example.slot)
        mean, deviation = self.latents.get(example.picture, example.crop)
        return self.objective.draw(mean + deviation * normal(chance, mean.shape), chance)


def micro_batches(examples: Sequence[Example], limit: int, rank: int = 0, ranks: int = 1) -> list[list[Example]]:
    """One rank's examples, in groups of one bucket and at most `limit`.

    Every rank gets as many groups, since each pass may hold collectives. One that falls short repeats an example at
    weight zero.
    """
    ordered, count = sorted(examples, key=_bucket), len(examples)
    shares = [_cut(ordered[count * each // ranks : count * (each + 1) // ranks], limit) for each in range(ranks)]
    fillers = max(map(len, shares)) - len(shares[rank])
    return shares[rank] + [[replace(ordered[0], weight=0.0)] for _ in range(fillers)]


def _bucket(example: Example) -> Size:
    return example.crop.bucket


def _cut(ordered: Sequence[Example], limit: int) -> list[list[Example]]:
    runs = [list(same) for _, same in groupby(ordered, _bucket)]
    return [same[first : first + limit] for same in runs for first in range(0, len(same), limit)]
