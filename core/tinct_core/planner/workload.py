"""`Workload`: a job together with its model's profiles, summed into what its memory and its time depend on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from tinct_core.config.job import Hardware, Job
from tinct_core.config.optimizers import learning_rates
from tinct_core.config.overrides import changed_job
from tinct_core.data.buckets import CROP_POSITIONS
from tinct_core.families.entry import FamilyEntry, Sampling
from tinct_core.models.profile import Block, InputSize, Layer, Profile
from tinct_core.models.profile_store import TraceError, folder_profiles
from tinct_core.models.targets import PRESETS, MatchedBlock, with_matches
from tinct_core.planner.adapters import adapter_weights
from tinct_core.planner.execution_plan import ExecutionPlan
from tinct_core.runs.manifest import Manifest
from tinct_core.system.errors import Refusal

LETTERS_IN_A_TOKEN = 3
LONGEST_CAPTION = 512
PIXELS_IN_A_LATENT = 8 * 8


class Preparation(NamedTuple):
    """The work that a job does besides its steps, if it finds nothing in the cache."""

    encoder_weights: int = 0
    """The parameters of all the text encoders."""
    pixels_to_encode: int = 0
    captions: int = 0
    held_out: int = 0
    class_pictures: int = 0
    """How many class pictures the base model must generate for prior preservation."""
    class_sampling: Sampling = Sampling(guidance=1, steps=0)


class BlockSum(NamedTuple):
    """An amount, such as FLOPs or bytes, summed over a model's blocks."""

    total: float
    first: list[float]
    """At index n, the sum over the first n checkpointable blocks."""
    largest: float
    """The amount of the largest checkpointable block."""

    def without(self, checkpointed: int) -> float:
        """Returns the sum over all but so many checkpointed blocks."""
        return self.total - self.first[checkpointed]


@dataclass(frozen=True)
class Workload:
    """All that the planner knows of a job. It is the same on every device."""

    job: Job
    family: FamilyEntry
    denoiser: Profile
    pixels: int
    """The pixels of the largest bucket."""
    caption_tokens: int
    """An estimate of the longest caption's tokens."""
    buckets: int
    steps: int
    encoders: tuple[Profile, ...] = ()
    """The text encoders that train, and so run in each step."""
    packed_bits: float | None = None
    """The bits that a weight of the denoiser's blocks takes in its file, if that file is quantized."""
    distilled: bool = False
    preparation: Preparation = field(default_factory=Preparation)

    @classmethod
    def of(cls, job: Job, manifest: Manifest) -> "Workload":
        """Returns a job's workload, and refuses a base whose configs are damaged, or targets that it lacks."""
        base, entry = manifest.base, manifest.base.entry
        try:
            profiles = folder_profiles(entry, base.configs())
        except TraceError as error:
            label = base.sources[base.folder_field].label
            cause = f"a config.json of {label} is missing, or gives sizes that no {entry.title} has"
            raise Refusal.of(base.folder_field, f"{cause} ({error}); get it anew") from None
        if not job.method.is_full and job.method.targets not in PRESETS:
            for name in learning_rates(job, entry):
                profiles[name] = with_matches(profiles[name], entry, name, job.method.targets)
        pictures = [*manifest.pictures, *manifest.class_pictures]
        buckets = {tuple(picture.bucket) for picture in pictures}
        buckets |= {(job.side, job.side)} if manifest.class_pictures_to_generate(job) else set()
        letters = max(len(picture.caption) for picture in pictures)
        letters += len(job.prior.prompt or "") if job.prior and job.preserves_output else 0
        return cls(
            job,
            entry,
            # A step runs one denoiser.
            denoiser=max((profiles[name] for name in entry.denoisers), key=lambda profile: profile.weights),
            pixels=max(map(math.prod, buckets)),
            caption_tokens=min(LONGEST_CAPTION, 8 + letters // LETTERS_IN_A_TOKEN),
            buckets=len(buckets),
            steps=manifest.steps(job),
            encoders=tuple(profiles[name] for name in entry.trainable_encoders if job.method.text_encoder),
            packed_bits=base.packed_bits,
            distilled=base.distilled,
            preparation=_preparation(job, manifest, sum(profiles[name].weights for name in entry.text_encoders)),
        )

    @cached_property
    def size(self) -> InputSize:
        """The size of the largest example."""
        return InputSize(self.pixels // PIXELS_IN_A_LATENT, self.caption_tokens)

    @cached_property
    def checkpointable_blocks(self) -> list[Block]:
        """The denoiser's blocks that gradient checkpointing applies to, in the order in which they run."""
        return self.denoiser.repeated_blocks()

    @cached_property
    def blocks(self) -> list[Block]:
        """All that runs in a step."""
        return [profile.kinds[kind] for profile in (*self.encoders, self.denoiser) for kind in profile.blocks.values()]

    def block_sum(self, amount: Callable[[Block], float]) -> BlockSum:
        amounts = {id(kind): amount(kind) for profile in (*self.encoders, self.denoiser) for kind in profile.kinds}
        in_order = [amounts[id(block)] for block in self.checkpointable_blocks]
        return BlockSum(sum(amounts[id(block)] for block in self.blocks), [0, *accumulate(in_order)], max(in_order))

    @property
    def is_full_fine_tune(self) -> bool:
        return self.job.method.kind == "full"

    @property
    def examples_per_device(self) -> int:
        """One device's share of a step's examples."""
        return math.ceil(self.job.examples_per_step / self.job.hardware.world_size)

    @property
    def runs_per_example(self) -> int:
        """How often an example goes forward and backward. Output preservation adds a run, and one of the base."""
        return 1 + self.job.preserves_output

    @cached_property
    def weights(self) -> int:
        return sum(profile.weights for profile in (*self.encoders, self.denoiser))

    @cached_property
    def quantizable_weights(self) -> int:
        """The denoiser's weights that can be quantized, or offloaded to host RAM."""
        blocks = (self.denoiser.kinds[kind] for kind in self.denoiser.blocks.values())
        return sum(layer.weights for block in blocks for layer in block.layers if layer.quantizable)

    @cached_property
    def layers(self) -> int:
        return sum(len(block.layers) for block in self.blocks)

    @cached_property
    def trained_weights(self) -> float:
        if self.is_full_fine_tune:
            return self.weights
        weights = partial(adapter_weights, self.job.method)
        return self.block_sum(lambda block: sum(map(weights, self.adapted(block)))).total

    def adapted(self, block: Block) -> list[Layer]:
        """Returns the block's layers that get an adapter."""
        if self.is_full_fine_tune:
            return []
        method, matched = self.job.method, block.matched if isinstance(block, MatchedBlock) else ()
        roles = {
            "attention": method.targets in PRESETS,
            "feed-forward": method.targets == "all-linear",
            "convolution": method.conv_rank,
        }
        return [layer for layer in block.layers if roles.get(layer.role) or layer.name in matched]

    @property
    def pads_captions(self) -> bool:
        """Whether captions can differ in length, so that a batch of several needs a mask."""
        has_chunks = not self.family.flow and self.caption_tokens > max(self.family.caption_tokens)
        return self.family.reads_mask or has_chunks

    def dequantizes(self, plan: ExecutionPlan) -> bool:
        """Tells whether each quantizable weight is dequantized every time that it is used."""
        return plan.keeps_packed or self.job.model.quantize != "none"

    def changed(self, **tables: dict[str, object]) -> "Workload":
        """Returns the workload of the same job with these options."""
        return replace(self, job=changed_job(self.job, tables))

    def left_at_auto(self) -> "Workload":
        """Returns the workload without the job's `[hardware]` values, other than how many devices it has."""
        hardware = Hardware(devices=self.job.hardware.devices, machines=self.job.hardware.machines)
        return replace(self, job=self.job.model_copy(update={"hardware": hardware}))


def _preparation(job: Job, manifest: Manifest, encoder_weights: int) -> Preparation:
    pictures = [*manifest.pictures, *manifest.held_out, *manifest.class_pictures]
    to_draw = manifest.class_pictures_to_generate(job)
    examples_seen = manifest.steps(job) * job.examples_per_step
    crops = sum((1 + picture.flip) * (CROP_POSITIONS if picture.random_crop else 1) for picture in pictures)
    variants = job.train.caption_variants if any(source.varies_tags for source in job.data) else 1
    mean_pixels = sum(math.prod(picture.bucket) for picture in pictures) // len(pictures)
    captions = min(variants * len({picture.caption for picture in pictures}), examples_seen)
    return Preparation(
        encoder_weights,
        pixels_to_encode=min(crops + to_draw, examples_seen) * mean_pixels,
        captions=captions * (1 + job.preserves_output),
        held_out=len(manifest.held_out),
        class_pictures=to_draw,
        class_sampling=manifest.base.sampling,
    )
