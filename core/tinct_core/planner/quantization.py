"""Decides what `model.quantize = "auto"` becomes on a given GPU."""

import math
from collections.abc import Sequence
from typing import Literal

from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.search import Planner, best_planner
from tinct_core.planner.timeline import Timeline
from tinct_core.planner.workload import Workload
from tinct_core.system.settings import GIB

Format = Literal["w8a8", "int8", "fp8", "nf4"]
GAIN_FOR_8_BITS, GAIN_FOR_NF4 = 4 / 3, 2
"""How many times as fast a format must make the job, to be worth its rounding."""
SMALL_HOST = 16 * GIB


def choose_quantization(workload: Workload, device_specs: Sequence[DeviceSpec]) -> tuple[Format, float] | None:
    """Returns the format that is worth its change to the result, if the base does not fit in VRAM as it is.

    With it comes how many times as fast it makes the job, which is infinite if the job would not fit without it.
    The job's `[hardware]` and `[samples]` are left aside, since they must not change what is learned.
    """
    workload = workload.left_at_auto()
    unchanged = best_planner(workload, device_specs)
    plan = unchanged.best.plan
    if workload.is_full_fine_tune or (unchanged.has_room and not (plan.base_on_host or plan.shards_weights)):
        return None

    def seconds_in(format: Format) -> float:
        usable = [device_spec for device_spec in device_specs if format not in device_spec.failed_paths]
        return _seconds(best_planner(workload.changed(model={"quantize": format}), usable)) if usable else math.inf

    # Where little host RAM would force 8 bits, any gain justifies them. Otherwise more RAM could make the job slower.
    spec = unchanged.device_spec
    small_host = spec.model_copy(update={"host_memory": min(SMALL_HOST, spec.host_memory)})
    gain_for_8_bits = GAIN_FOR_8_BITS if Planner(workload, small_host).has_room else 1
    eight_bits: Format = "fp8" if "int8" in spec.failed_paths else "int8"
    candidates: dict[Format, float] = {eight_bits: gain_for_8_bits, "nf4": GAIN_FOR_NF4}
    chosen, unquantized = None, _seconds(unchanged)
    fastest = unquantized
    for format, gain in candidates.items():
        if (seconds := seconds_in(format)) * gain < fastest:
            chosen = format, unquantized / seconds
        fastest = min(fastest, seconds)
    # Any layer may turn out to have outliers, so w8a8 must be worth its rounding at the speed of int8.
    if chosen and chosen[0] == "int8" and (seconds := seconds_in("w8a8")) < seconds_in("int8"):
        return "w8a8", unquantized / seconds
    return chosen


def _seconds(planner: Planner) -> float:
    """Returns the job's time without previews, which is infinite if it does not fit."""
    return sum(Timeline(planner, planner.best.plan).without_previews().values()) if planner.has_room else math.inf
