"""Describes Chroma: its components, published models, defaults and single-file layout.

It is FLUX.1 schnell retrained without CLIP and without the distillation. One small network, the distilled guidance
layer, gives every block its modulation, in place of FLUX.1's modulation layers.
"""

from tinct_core.families.components import Denoiser, flow_scheduler
from tinct_core.families.entry import Distilled, FamilyEntry, KnownBase, Sampling
from tinct_core.families.flux1 import entry as flux1
from tinct_core.families.layout import IN_ANY_DENOISER, Layout, Sign, with_keys
from tinct_core.families.names import words_of
from tinct_core.families.text_encoders import T5_XXL
from tinct_core.families.vaes import FLUX_VAE

TRANSFORMER = Denoiser(
    "ChromaTransformer2DModel",
    flux1.SIZES,
    packing=4,
    header_sizes=flux1.HEADER_SIZES,
    original_names=flux1.ORIGINAL_NAMES,
    original_keys=flux1.ORIGINAL_KEYS | {r"(\.norms\.\d+)\.weight": r"\1.scale"},
    scales=rf"{flux1.SCALES}|^distilled_guidance_layer\.norms\.\d+",
)

ENTRY = FamilyEntry(
    name="chroma",
    title="Chroma",
    pipeline="ChromaPipeline",
    components={
        "transformer": TRANSFORMER,
        "text_encoder": T5_XXL,
        "vae": FLUX_VAE,
        "scheduler": flow_scheduler(shift=3.0),
    },
    reads_mask=True,
    resolution=1024,
    guidance=5.0,
    steps=35,
    distilled=Distilled(lambda base: "flash" in words_of(base.name).split(), Sampling(guidance=1.0, steps=12)),
    bases=(
        KnownBase("lodestones/Chroma1-HD", "apache-2.0"),
        KnownBase("lodestones/Chroma1-Base", "apache-2.0", named=r"^(?!.*\bflash\b).*\bbase\b"),
        KnownBase("lodestones/Chroma1-Flash", "apache-2.0", named=r"\bflash\b", changes={"scheduler": {"shift": 1.0}}),
    ),
    layout=Layout(
        with_keys("distilled_guidance_layer.in_proj.weight", "double_blocks.0.img_attn.qkv.weight"),
        lookalikes={Sign(IN_ANY_DENOISER + r"nerf_blocks\."): "Chroma Radiance, which works on pixels and has no VAE"},
    ),
    unexportable_layers="distilled_guidance_layer",
    modelspec=("chroma",) * 2,
    kohya_version=("chroma",) * 2,
    implementation="https://huggingface.co/lodestones/Chroma",
)
