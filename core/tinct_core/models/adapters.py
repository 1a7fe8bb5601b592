"""The shapes of LoHa and LoKr layers, which the planner must know without torch."""

import math


def has_thin_factors(rank: int, inputs: int, outputs: int) -> bool:
    """Tells whether a LoHa takes less arithmetic as a LoRA of its rank squared than multiplied out."""
    return rank**2 * (inputs + outputs) < inputs * outputs


def kronecker_groups(size: int, factor: int | None) -> int:
    """Returns the side of a LoKr's first factor along an axis of this size, as peft and LyCORIS choose it."""
    if factor and size % factor == 0:
        return factor
    return max(groups for groups in range(1, min(factor or size, math.isqrt(size)) + 1) if size % groups == 0)
