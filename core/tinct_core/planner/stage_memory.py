"""Predicts the peak memory of a job's stages other than its steps, and which way each takes to fit.

The engine chooses its way by the memory that is really free, and on a GPU also by trying. Files that are mapped only
to be read once do not count, since the kernel drops their pages as it needs.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from tinct_core.config.job import SHEET_PROMPTS
from tinct_core.config.values import Precision
from tinct_core.models.profile import Mode
from tinct_core.planner.execution_plan import ExecutionPlan, Footprint
from tinct_core.planner.memory import ALLOCATOR_SLACK, HOST_OVERHEAD
from tinct_core.planner.search import Planner
from tinct_core.planner.workload import Workload
from tinct_core.system.settings import GIB

MemoryStage = Literal["encoding", "loading", "training", "previews", "export", "sheet"]

MIB = 2**20
VAE_BYTES = 320 * MIB
BYTES_TO_ENCODE_A_PIXEL, BYTES_TO_DECODE_A_PIXEL = 3100, 5000
"""What Stable Diffusion's VAE takes in fp32 on an H200, and a sixth less on a CPU. Other VAEs are about as large."""
TILE_SIDES = (1024, 512, 256, 128, 64, 32)
"""The sizes of the VAE's tiles, in pixels, that are tried in turn if a picture cannot be decoded whole."""
PREVIEWS_AT_ONCE = 8
"""The largest batch of previews. A larger one saves little time, and makes a pause wait longer."""
ACTIVATION_BYTES = 2 * GIB
"""The VRAM that a model which is loaded only for inference leaves free for a forward pass."""
UNET_ACTIVATIONS = 2.5
"""A UNet also holds its skip connections, so it takes so many times its largest block's activations."""
LIKENESS_SCORER_BYTES, PROMPT_SCORER_BYTES = 120 * MIB, 740 * MIB
"""The host RAM of DINOv2 small and of SigLIP base, the default scorers. It is mostly their mapped files."""
PROBE_BYTES = 256 * MIB
"""Verification's activations, and the norms and biases that it holds in fp32."""


class Way(NamedTuple):
    """One way to run a stage."""

    footprint: Footprint
    words: str = ""
    """How it differs from the fastest way, such as "drawn 2 at a time"."""


def preview_batches(pictures: int) -> list[int]:
    """Lists the batch sizes in which so many previews may be generated, from the largest."""
    sizes = [min(pictures, PREVIEWS_AT_ONCE)]
    while sizes[-1] > 1:
        sizes.append(math.ceil(sizes[-1] / 2))
    return sizes


def denoising_bytes(workload: Workload, precision: Precision, pictures: int) -> float:
    """Returns the activations of one batch of previews. Without gradients, only one block's are there at a time."""
    job = workload.job
    mode: Mode = "lora fp32" if precision == "fp32" else "lora half"
    size = replace(workload, pixels=math.prod(job.preview_size)).size
    passes = workload.family.passes_per_step(job.samples.guidance, workload.distilled)
    largest = workload.block_sum(lambda block: block.activations[mode].at(size)).largest
    return pictures * passes * largest * (1 if workload.family.flow else UNET_ACTIVATIONS)


class StageMemory:
    """Predicts each stage of a job that trains with one execution plan, and finds nothing in the cache."""

    def __init__(self, planner: Planner, plan: ExecutionPlan) -> None:
        self._plan, self._workload, self._device_spec = plan, planner.workload, planner.device_spec
        self._memory, self._training = planner.memory, planner.memory.footprint(plan)
        self._itemsize = 4 if plan.precision == "fp32" else 2
        self._largest_layer = max(layer.weights for block in self._workload.blocks for layer in block.layers)

    def stages(self) -> dict[MemoryStage, Way]:
        """Returns each stage's first way that fits, or else its smallest, in the order in which the stages run."""
        samples = self._workload.job.samples
        ways: dict[MemoryStage, Iterable[Way]] = {
            "encoding": self._encoding(),
            "loading": [self._loading()],
            "training": [Way(self._training)],
            "previews": self._previews() if samples.prompts else [],
            "export": self._export(),
            "sheet": self.sheet() if samples.prompts and samples.strengths and samples.has_scorer else [],
        }
        listed = {stage: [*its_ways] for stage, its_ways in ways.items()}
        return {stage: next(filter(self.fits, them), them[-1]) for stage, them in listed.items() if them}

    def fits(self, way: Way) -> bool:
        """Tells whether it fits. No tenth must stay free, as in training, since a stage has smaller ways left."""
        return way.footprint.device <= self._device_spec.memory and way.footprint.host <= self._device_spec.host_memory

    def _way(self, device: float, words: str = "", *, host: float = 0, ranks: int = 1) -> Way:
        """Adds the overheads to the bytes of one rank's tensors on its device, and of the machine's on the host."""
        device = self._memory.overhead + ALLOCATOR_SLACK * device
        if self._device_spec.is_gpu:
            return Way(Footprint(device=int(device), host=int(ranks * HOST_OVERHEAD + host)), words)
        return Way(Footprint(device=int(device + host / ranks), host=int(ranks * device + host)), words)

    def _beside_the_model(self, device: float, words: str = "", *, host: float = 0) -> Way:
        """Does the same for a stage on all ranks, during which the host holds what training has offloaded."""
        ranks = self._workload.job.hardware.devices
        offloaded = self._training.host - ranks * HOST_OVERHEAD if self._device_spec.is_gpu else 0
        return self._way(device, words, host=host + offloaded, ranks=ranks)

    def _encoding(self) -> Iterator[Way]:
        """The VAE and the frozen text encoders are loaded one after the other, before the denoiser is."""
        workload, ranks = self._workload, self._workload.job.hardware.devices
        pictures = VAE_BYTES + BYTES_TO_ENCODE_A_PIXEL * workload.pixels
        frozen = workload.preparation.encoder_weights - sum(encoder.weights for encoder in workload.encoders)
        yield self._way(max(pictures, frozen * self._itemsize + ACTIVATION_BYTES), ranks=ranks)
        # Embeddings stay on the device, and are up to a seventh of an encoder.
        streamed = frozen * self._itemsize / 7 + ACTIVATION_BYTES
        yield self._way(max(pictures, streamed), "with the text encoders offloaded", ranks=ranks)

    def _loading(self) -> Way:
        """Weights go from their files to their place one at a time, and quantizing one makes three fp32 copies."""
        copies = 3 if self._workload.dequantizes(self._plan) else 1
        return self._beside_the_model(self._memory.resident_bytes(self._plan) + copies * 4 * self._largest_layer)

    def _previews(self) -> Iterator[Way]:
        workload, plan, samples = self._workload, self._plan, self._workload.job.samples
        held = self._memory.resident_bytes(plan)
        if plan.cuda_graphs:  # They keep a step's memory for good.
            without = self._memory.footprint(plan.model_copy(update={"cuda_graphs": False}))
            held = (without.device - self._memory.overhead) / ALLOCATOR_SLACK
        # Autocast keeps a half-precision copy of the fp32 weights for as long as a picture is denoised.
        is_cast = self._itemsize == 2 and workload.job.train.weights != "bf16" and not plan.offload
        casts = 2 * workload.trained_weights * (is_cast and not plan.shards_weights)
        scorers = LIKENESS_SCORER_BYTES * (samples.scorer != "none")
        scorers += PROMPT_SCORER_BYTES * (samples.prompt_scorer != "none")
        for size, words in self._drawing(len(samples.prompts) + len(samples.class_prompts or ()), casts):
            yield self._beside_the_model(held + size, words, host=scorers)

    def _drawing(self, pictures: int, casts: float = 0) -> Iterator[tuple[float, str]]:
        """Yields the bytes and the words of each way to denoise and then decode so many pictures, from the largest."""
        workload, side = self._workload, max(self._workload.job.preview_size)
        dequantized = 10 * self._largest_layer * bool(self._plan.base_on_host or workload.dequantizes(self._plan))
        sizes = preview_batches(pictures)
        denoising = [
            (casts + dequantized + denoising_bytes(workload, self._plan.precision, size), size) for size in sizes
        ]
        tiles = [(math.prod(workload.job.preview_size), 0), *((tile**2, tile) for tile in TILE_SIDES if tile < side)]
        decoding = [(VAE_BYTES + BYTES_TO_DECODE_A_PIXEL * pixels, tile) for pixels, tile in tiles]
        while True:  # Whichever of the two takes more gives way.
            (to_denoise, size), (to_decode, tile) = denoising[0], decoding[0]
            words = [f"drawn {size} at a time"] * (size < sizes[0]) + [f"decoded in tiles of {tile} px"] * bool(tile)
            yield max(to_denoise, to_decode), " and ".join(words)
            if len(larger := denoising if to_denoise > to_decode else decoding) == 1:
                return
            larger.pop(0)

    def _export(self) -> Iterator[Way]:
        """Writing and verifying stream the base and a full fine-tune's weights from their files, a layer at a time.

        The spare VRAM in which verification keeps an adapter's base is not counted.
        """
        workload, job = self._workload, self._workload.job
        # A LoRA needs the stored weight and its fp32 copy. Merging another adapter, or quantizing, makes more copies.
        layer = self._largest_layer * (8 if job.method.kind in ("lora", "full") else 20)
        layer += self._largest_layer * 12 * (job.model.quantize != "none")
        adapters = 0 if workload.is_full_fine_tune else 4 * workload.trained_weights
        host = 3 * adapters + 4 * self._largest_layer
        if workload.is_full_fine_tune and not workload.family.flow:  # diffusers reads CLIP from one file into RAM.
            host += (4 if job.output.precision == "fp32" else 2) * workload.preparation.encoder_weights + VAE_BYTES
        yield self._way(PROBE_BYTES + layer + adapters, host=host)
        if self._device_spec.is_gpu:
            yield self._way(0, "verified on the CPU", host=host + PROBE_BYTES + layer + adapters)

    def sheet(self) -> Iterator[Way]:
        """The model is loaded anew on one device, without an optimizer. With several, it may offload more than this."""
        workload, plan = self._workload, self._plan
        offloadable, others = self._memory.frozen_bytes(plan)
        offloaded = offloadable * plan.base_on_host
        trained = workload.trained_weights * (self._itemsize if workload.is_full_fine_tune else 4)
        # A full fine-tune's weights are interpolated with the base's, one at a time and in fp32.
        mixing = 12 * self._largest_layer * workload.is_full_fine_tune
        for size, words in self._drawing(len(workload.job.samples.prompts[:SHEET_PROMPTS])):
            yield self._way(offloadable - offloaded + others + trained + max(size, mixing), words, host=offloaded)
