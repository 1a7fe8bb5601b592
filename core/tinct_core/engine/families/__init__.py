"""One file for each model family. `tinct_core.catalog` has the part that needs no torch."""

from tinct_core.engine.families.base import Family
from tinct_core.engine.families.flux1 import Flux1
from tinct_core.engine.families.flux2_klein import Flux2Klein
from tinct_core.engine.families.krea2 import Krea2
from tinct_core.engine.families.qwen_image import QwenImage
from tinct_core.engine.families.sd import StableDiffusion
from tinct_core.engine.families.sd3 import StableDiffusion3
from tinct_core.engine.families.sdxl import StableDiffusionXL
from tinct_core.engine.families.z_image import ZImage

FAMILIES: dict[str, type[Family]] = {
    "sd15": StableDiffusion,
    "sd2": StableDiffusion,
    "sdxl": StableDiffusionXL,
    "sd3": StableDiffusion3,
    "flux1": Flux1,
    "flux2-klein": Flux2Klein,
    "qwen-image": QwenImage,
    "z-image": ZImage,
    "krea2": Krea2,
}
