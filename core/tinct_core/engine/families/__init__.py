"""One file for each model family. `tinct_core.catalog` has the part that needs no torch."""

from tinct_core.engine.families.base import Family
from tinct_core.engine.families.sd import StableDiffusion
from tinct_core.engine.families.sdxl import StableDiffusionXL

FAMILIES: dict[str, type[Family]] = {"sd15": StableDiffusion, "sd2": StableDiffusion, "sdxl": StableDiffusionXL}
