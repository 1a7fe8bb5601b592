"""A job's model and method, added up into what its memory and its time depend on."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice

from tinct_core.errors import Refusal
from tinct_core.family_entry import Config, FamilyEntry
from tinct_core.job import Job
from tinct_core.manifest import Manifest
from tinct_core.planning.anatomy import ANATOMIES, clip
from tinct_core.planning.blocks import Block, Layer

LETTERS_IN_A_TOKEN = 3
LONGEST_CAPTION = 512
MOST_BLOCKS = 1000


@dataclass(frozen=True)
class Workload:
    job: Job
    family: FamilyEntry
    configs: Mapping[str, Config]
    """Of the denoiser, and of the text encoders that run in each step."""
    pixels: int
    """Of the largest bucket."""
    caption_tokens: int
    buckets: int
    steps: int

    @classmethod
    def of(cls, job: Job, manifest: Manifest) -> "Workload":
        base, entry = manifest.base, manifest.base.entry
        field, source = base.folder_field, base.sources[base.folder_field]
        folder = source.configs(field)
        parts = [entry.denoiser, *(entry.trainable_encoders if job.method.text_encoder else ())]
        pictures = [*manifest.pictures, *manifest.class_pictures]
        buckets = {tuple(each.bucket) for each in pictures}
        buckets |= {(job.side, job.side)} if manifest.class_pictures_to_draw(job) else set()
        caption = min(LONGEST_CAPTION, 8 + max(len(each.caption) for each in pictures) // LETTERS_IN_A_TOKEN)
        try:
            configs = {part: json.loads((folder / part / "config.json").read_bytes()) for part in parts}
            workload = cls(
                job, entry, configs, max(map(math.prod, buckets)), caption, len(buckets), manifest.steps(job)
            )
            if workload.recomputable and all(0 <= block.products + block.weights < 1e24 for block in workload.blocks):
                return workload
        except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
            pass
        cause = f"a config.json of {source.label} is missing, or gives sizes that no {entry.title} has; get it anew"
        raise Refusal.of(field, cause)

    @cached_property
    def denoiser(self) -> list[Block]:
        return _listed(
            ANATOMIES[self.family.name](self.configs[self.family.denoiser], self.pixels, self.caption_tokens)
        )

    @cached_property
    def blocks(self) -> list[Block]:
        encoders = (config for part, config in self.configs.items() if part != self.family.denoiser)
        return [*(block for config in encoders for block in _listed(clip(config))), *self.denoiser]

    @cached_property
    def recomputable(self) -> list[Block]:
        return [block for block in self.denoiser if block.recomputable]

    @property
    def trains_whole(self) -> bool:
        return self.job.method.kind == "full"

    @property
    def pictures(self) -> int:
        """One device's share of a step."""
        return math.ceil(self.job.examples_per_step / self.job.hardware.world_size)

    @cached_property
    def weights(self) -> int:
        return sum(block.weights for block in self.blocks)

    @cached_property
    def storable_weights(self) -> int:
        """Those that can be quantised or kept on the host."""
        layers = (layer for block in self.denoiser for layer in block.layers)
        return sum(layer.weights for layer in layers if layer.role not in ("convolution", "outside"))

    @cached_property
    def layers(self) -> int:
        return sum(len(block.layers) for block in self.blocks)

    @cached_property
    def trained_weights(self) -> int:
        if self.trains_whole:
            return self.weights
        return sum(self._adapter_weights(layer) for block in self.blocks for layer in self.adapted(block))

    def adapted(self, block: Block) -> list[Layer]:
        """A pattern is taken to match all that `all-linear` does."""
        method = self.job.method
        roles = {"attention": True, "feed-forward": method.targets != "attention", "convolution": method.conv_rank}
        return [layer for layer in block.layers if roles.get(layer.role) and not self.trains_whole]

    def _adapter_weights(self, layer: Layer) -> int:
        method = self.job.method
        rank = method.conv_rank if method.conv_rank and layer.role == "convolution" else method.rank
        if method.kind == "lokr":
            return layer.weights // method.factor**2 if method.factor else math.isqrt(layer.weights)
        return rank * (layer.inputs + layer.outputs) * (2 if method.kind == "loha" else 1)

    def total(self, amount: Callable[[Block], float]) -> "Total":
        return Total(sum(map(amount, self.blocks)), [0, *accumulate(map(amount, self.recomputable))])


def _listed(blocks: Iterator[Block]) -> list[Block]:
    """A config comes from whoever published the base, and may give any number."""
    listed = list(islice(blocks, MOST_BLOCKS))
    if next(blocks, None):
        raise ValueError("too many blocks")
    return listed


@dataclass(frozen=True)
class Total:
    """Some amount, over all blocks and over each number of the first recomputable ones."""

    whole: float
    first: list[float]

    def without(self, recomputed: int) -> float:
        return self.whole - self.first[recomputed]
