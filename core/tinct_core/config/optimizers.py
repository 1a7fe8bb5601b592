"""What is known of the optimizers without torch: the size of their state, and their learning rates."""

from dataclasses import dataclass

from tinct_core.config.job import Job, Method, Train
from tinct_core.config.values import Precision
from tinct_core.families.entry import FamilyEntry

PIECE_WEIGHTS = 2**24
"""The most weights that are updated at a time in bf16 or within the backward pass, unless one tensor has more."""


@dataclass(frozen=True)
class OptimizerEntry:
    """The facts about one optimizer that defaults, checks and the planner need."""

    learning_rate_factor: float | None
    """Its default learning rate as a multiple of AdamW's. None if it finds its own step size, and so takes 1."""
    checkpoint_bytes: int
    """The bytes that one trainable weight takes in a checkpoint, with its optimizer state."""
    float_tensors: int
    """How many of the tensors that make up those bytes have a float for each weight, counting the weight itself."""
    per_tensor: bool = True
    """Whether each tensor is updated independently of the others, so that they can be updated a few at a time."""
    shards: bool = True
    """Whether a tensor can be cut up among the ranks without changing its update."""
    offloads: bool = True
    """Whether it is fast enough on a CPU for a plan to offload it unasked."""
    averages: bool = False
    """Whether its result is an average of the weights, which it keeps in place of a schedule and an EMA."""


OPTIMIZERS = {
    "adamw": OptimizerEntry(learning_rate_factor=1, checkpoint_bytes=12, float_tensors=3),
    "adamw8bit": OptimizerEntry(learning_rate_factor=1, checkpoint_bytes=6, float_tensors=1, offloads=False),
    # Its average of the weights trails them by about half of the run.
    "adamw-schedule-free": OptimizerEntry(learning_rate_factor=2, checkpoint_bytes=16, float_tensors=4, averages=True),
    "adafactor": OptimizerEntry(learning_rate_factor=1, checkpoint_bytes=5, float_tensors=1, shards=False),
    "prodigy": OptimizerEntry(
        learning_rate_factor=None, checkpoint_bytes=20, float_tensors=5, per_tensor=False, shards=False
    ),
    "lion": OptimizerEntry(learning_rate_factor=0.2, checkpoint_bytes=8, float_tensors=2),
    "sgd": OptimizerEntry(learning_rate_factor=1000, checkpoint_bytes=4, float_tensors=1),
}


def float_tensors(train: Train) -> int:
    """Returns how many floats are kept for each weight: itself, the optimizer's, any momentum and any EMA."""
    arguments = train.optimizer_args
    has_momentum = bool(arguments and (arguments.momentum or arguments.beta1 is not None))
    return OPTIMIZERS[train.optimizer].float_tensors + has_momentum + bool(train.ema_decay)


def bytes_per_weight(train: Train, *, in_fp32: bool = False) -> int:
    """Returns the bytes of one trainable weight with its optimizer state and its EMA, in the job's format or fp32."""
    entry, itemsize = OPTIMIZERS[train.optimizer], 2 if train.weights == "bf16" and not in_fp32 else 4
    return entry.checkpoint_bytes - 4 * entry.float_tensors + itemsize * float_tensors(train)


def computes_on_bf16(precision: Precision, *, is_gpu: bool) -> bool:
    """Tells whether a model can compute on bf16 weights. If not, fp32 tensors hold their values.

    fp32 has no autocast, and a CPU's autocast to fp16 refuses to join a bf16 tensor with another.
    """
    return precision == "bf16" or (precision == "fp16" and is_gpu)


def has_update_kernel(job: Job) -> bool:
    """Tells whether a compiled plan also compiles the update of the job's bf16 weights."""
    train = job.train
    return job.method.is_full and train.weights == "bf16" and train.optimizer == "adamw" and not train.ema_decay


def needs_norm_first(train: Train, precision: Precision) -> bool:
    """Tells whether no weight can be updated before the whole gradient's norm is known, to clip or find an overflow."""
    return train.max_grad_norm > 0 or precision == "fp16"


def default_learning_rate(optimizer: str, method: Method, family: FamilyEntry) -> float:
    adapter, full, full_with_text = family.adamw_learning_rates
    adamw = adapter if method.kind != "full" else full_with_text if method.text_encoder else full
    factor = OPTIMIZERS[optimizer].learning_rate_factor
    return round(adamw * factor, 12) if factor else 1.0


def learning_rates(job: Job, family: FamilyEntry) -> dict[str, float]:
    """Returns the peak learning rate of each component that trains, by the component's name."""
    rates = dict.fromkeys(family.denoisers, job.train.learning_rate)
    if job.method.text_encoder:
        rate, encoders = job.train.text_encoder_learning_rate, family.trainable_encoders
        rates |= zip(encoders, rate if isinstance(rate, list) else [rate] * len(encoders), strict=True)
    return {component: rate for component, rate in rates.items() if rate}
