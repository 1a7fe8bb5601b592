"""Defines what the training step needs of a strategy: one device, DDP, FSDP or DeepSpeed ZeRO.

Each strategy calls torch or DeepSpeed directly. accelerate's `Accelerator` is not used, since it falls back silently
(to DDP on a CPU, and to DeepSpeed's own clipping), and under ZeRO saves checkpoints that fit one layout only.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.training_module import TrainingModule


class Layout(NamedTuple):
    """How a model is spread over devices, and the precision in which it computes."""

    strategy: str
    world_size: int
    offload: bool
    precision: str | None

    def __str__(self) -> str:
        offload = " with offload" if self.offload else ""
        return f"{self.strategy}{offload} on {self.world_size} device(s) in {self.precision}"


class Strategy(Protocol):
    """A wrapped training module with its optimizer. Every rank must make the same calls in the same order."""

    training_module: TrainingModule
    optimizer: torch.optim.Optimizer
    """The unwrapped optimizer. Each parameter group names its component under the key `part`."""
    recovers_from_errors: bool
    """Whether a forward or backward pass that raised can simply be done again."""

    def backward(self, batch: Batch, scale: float, *, last: bool) -> Tensor:
        """Accumulates the gradients of `scale` times the batch's loss, summed over the ranks.

        Returns each example's loss, [B]. `last` marks the step's last micro-batch.
        """

    def step(self, learning_rates: Mapping[str, float], scale: float) -> Tensor | float:
        """Unscales and clips the gradients, updates the weights, and clears the gradients. Returns their norm.

        `learning_rates` is by component. After an fp16 overflow it only clears, and the norm is not finite.
        """

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the whole value of each weight that trains, gathering one at a time."""

    def optimizer_state(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields a parameter's name, a key of its optimizer state and the whole value, gathering one at a time."""

    def refresh(self) -> None:
        """Makes the model compute with the weights that the optimizer holds, after they were changed outside a step."""

    def observed_layout(self) -> Layout:
        """Returns the layout that the wrapper and the last forward pass really had, whatever the job asked for."""
