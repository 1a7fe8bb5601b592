"""One file for each model family. `tinct_core.catalog` has the part that needs no torch."""

from pkgutil import resolve_name

from tinct_core.engine.families.base import Family

# By name, since importing a pipeline imports its text encoders' code too.
CLASSES = {
    "sd15": "sd:StableDiffusion",
    "sd2": "sd:StableDiffusion",
    "sdxl": "sdxl:StableDiffusionXL",
    "sd3": "sd3:StableDiffusion3",
    "flux1": "flux1:Flux1",
    "flux2-klein": "flux2_klein:Flux2Klein",
    "qwen-image": "qwen_image:QwenImage",
    "z-image": "z_image:ZImage",
    "krea2": "krea2:Krea2",
}


def family_class(name: str) -> type[Family]:
    found: type[Family] = resolve_name(f"{__name__}.{CLASSES[name]}")
    return found
