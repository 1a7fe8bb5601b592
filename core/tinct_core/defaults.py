"""The optimizers as data, and the defaults that follow from them."""

from dataclasses import dataclass

from tinct_core.family_entry import FamilyEntry
from tinct_core.job import Method, Train


@dataclass(frozen=True)
class OptimizerEntry:
    rate_factor: float | None
    """Its default rate over the family's rate for AdamW. None for one that finds its own step size, at a rate of 1."""
    checkpoint_bytes: int
    """What one weight that trains takes in a checkpoint, with its state."""
    elementwise: bool = True
    """Whether each weight's update is its own, so that cutting tensors into shards changes nothing."""


OPTIMIZERS = {
    "adamw": OptimizerEntry(1, 12),
    "adamw8bit": OptimizerEntry(1, 6, elementwise=False),
    "adafactor": OptimizerEntry(1, 5, elementwise=False),
    "prodigy": OptimizerEntry(None, 20, elementwise=False),
    "lion": OptimizerEntry(0.2, 8),
    "sgd": OptimizerEntry(1000, 4),
}


def bytes_per_weight(train: Train) -> int:
    """For one that trains, with all of its state."""
    return OPTIMIZERS[train.optimizer].checkpoint_bytes + 4 * bool(train.ema_decay)


def default_learning_rate(optimizer: str, method: Method, family: FamilyEntry) -> float:
    adapter, full, full_with_text = family.adamw_rates
    adamw = adapter if method.kind != "full" else full_with_text if method.text_encoder else full
    factor = OPTIMIZERS[optimizer].rate_factor
    return round(adamw * factor, 12) if factor else 1.0


def default_steps(pictures: int, batch_size: int) -> int:
    return min(max(round(100 * pictures / batch_size), 500), 2000)
