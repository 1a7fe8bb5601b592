"""`ExecutionPlan`, which says how a job runs, and `Footprint`, the memory that it takes. Runs store their fields."""

from pydantic import BaseModel, Field

from tinct_core.config.values import Precision


class ExecutionPlan(BaseModel, frozen=True):
    """One way to run a job: every `[hardware]` value, with none left at auto."""

    precision: Precision
    strategy: str
    offload: bool
    """Whether the optimizer's state is offloaded to host RAM."""
    micro_batch: int
    recomputed_blocks: int = 0
    """How many of the denoiser's first blocks have gradient checkpointing."""
    base_on_host: float = 0
    """The share of the weights of the denoiser's blocks that is offloaded to host RAM."""
    keeps_packed: bool = False
    """Whether a quantized file's weights stay in its format, and are dequantized on use. The result is the same."""
    fused_backward: bool = False
    """Whether each weight is updated within the backward pass. All of a step's micro-batches are then held at once."""
    fused_adapters: bool = Field(default=True, exclude=True)
    """Whether adapters run in Tinct's layers. They run in peft's only where those failed the self-test."""
    compile: bool = False
    cuda_graphs: bool = False

    @property
    def shards_weights(self) -> bool:
        """Whether the model is sharded, so that no rank can run it without the others."""
        return self.strategy in ("zero3", "fsdp")

    def loads_like(self, other: "ExecutionPlan") -> bool:
        """Tells whether a model that was loaded for one of the two plans can run the other."""
        keys = ("strategy", "offload", "base_on_host", "keeps_packed", "fused_backward")
        return all(getattr(self, key) == getattr(other, key) for key in keys)


class Footprint(BaseModel, frozen=True):
    """The peak memory of training, in bytes."""

    device: int
    """The VRAM of each GPU, or the RAM of each rank on a CPU."""
    host: int
    """The host RAM of all the ranks of one machine."""
