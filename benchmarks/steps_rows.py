"""Lists the jobs whose steps benchmarks/steps.py times."""

from typing import Any, NamedTuple

from tinct_core.config.optimizers import OPTIMIZERS
from tinct_core.families.catalog import FAMILIES


class Row(NamedTuple):
    """A job at batch 1. Its name is GROUP/VARIANT, and it is compared with the first row of its group that ran."""

    name: str
    family: str
    job: dict[str, Any] = {}
    plan: dict[str, Any] = {}
    """Fields of the execution plan that are forced. The planner chooses the others."""
    is_whole: bool = False
    """Whether a transformer has all its blocks. A UNet always has."""
    gib: int = 7
    """The VRAM that the job is planned for, and held to."""
    card: str = ""
    """The GPU whose speeds the planner goes by, if not the one at hand."""


EAGER = {"compile": False, "cuda_graphs": False}
COMPILED = {"compile": True, "cuda_graphs": False}
GRAPHS = {"compile": False, "cuda_graphs": True}
BOTH = {"compile": True, "cuda_graphs": True}
CHECKPOINTED = {"gradient_checkpointing": True}
ADAFACTOR = {"optimizer": "adafactor"}
FULL = {"kind": "full"}
VARIANTS: dict[str, dict[str, Any]] = {
    "lora": {},
    **{kind: {"method": {"kind": kind}} for kind in ("dora", "lokr", "loha", "full")},
    **{quantize: {"model": {"quantize": quantize}} for quantize in ("w8a8", "int8", "fp8", "nf4")},
}
CPU_AIMS = {"eager/dora": 1.3, "eager/lokr": 1.2, "eager/w8a8": 0.8, "eager/int8": 1.2, "eager/fp8": 1.3}
"""The most that a step should take on a CPU, as a multiple of `eager/lora`'s."""
GIB = {"sd2": 9, "sdxl": 16, "z-image": 10, "krea2": 10, "qwen-image": 8}

ROWS = [
    *(
        Row(f"{group}/{name}", "flux1", job, plan, gib=18 if name == "full" else 9)
        for group, plan in {"eager": EAGER, "graphs": GRAPHS, "compiled": BOTH}.items()
        for name, job in VARIANTS.items()
        if plan is EAGER or name != "full"
    ),
    *(Row(f"optimizer/{name}", "flux1", {"train": {"optimizer": name}}, EAGER) for name in OPTIMIZERS),
    *(
        Row(f"full/{name}", "flux1", {"method": FULL, "train": {"optimizer": name}}, EAGER, gib=18)
        for name in OPTIMIZERS
    ),
    *(
        Row(f"{family}/{name}", family, {}, plan, gib=GIB.get(family, 7) * (2 if plan["cuda_graphs"] else 1))
        for family, entry in FAMILIES.items()
        for name, plan in {"eager": EAGER, "compiled": COMPILED, "graphs": GRAPHS, "both": BOTH}.items()
        if not (entry.reads_mask and plan["cuda_graphs"])
    ),
    Row("sdxl/checkpointed", "sdxl", {"hardware": CHECKPOINTED}, BOTH, gib=12),
    Row("offload/none", "flux1", {"hardware": CHECKPOINTED}, EAGER, is_whole=True, gib=32),
    Row("offload/half", "flux1", {"hardware": CHECKPOINTED}, EAGER | {"base_on_host": 0.5}, is_whole=True, gib=20),
    Row("offload/all", "flux1", {"hardware": CHECKPOINTED}, EAGER | {"base_on_host": 1.0}, is_whole=True, gib=12),
    Row("24gb/sdxl-full", "sdxl", {"method": FULL}, gib=24, card="RTX 4090"),
    Row("24gb/klein-full", "flux2-klein", {"method": FULL, "train": ADAFACTOR}, is_whole=True, gib=24, card="RTX 4090"),
    Row("24gb/z-image-full", "z-image", {"method": FULL, "train": ADAFACTOR}, is_whole=True, gib=24, card="RTX 4090"),
    Row("12gb/sdxl-full", "sdxl", {"method": FULL, "train": ADAFACTOR}, gib=12, card="RTX 3060"),
    Row("whole-flux1/auto", "flux1", is_whole=True, gib=76),
    Row("12gb/flux1", "flux1", {"model": {"quantize": "auto"}}, is_whole=True, gib=12, card="RTX 3060"),
    Row("8gb/sdxl", "sdxl", gib=8, card="RTX 3060 8GB"),
    Row("24gb/flux1", "flux1", {"model": {"quantize": "auto"}}, is_whole=True, gib=24, card="RTX 4090"),
]
