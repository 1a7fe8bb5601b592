"""Describes FLUX.1 dev and schnell: its components, published models, defaults and single-file layout."""

import math
from dataclasses import replace

from tinct_core.families.components import Denoiser, HeaderSizes, flow_scheduler
from tinct_core.families.entry import Distilled, Editing, FamilyEntry, KnownBase, Sampling
from tinct_core.families.layout import Layout, with_keys
from tinct_core.families.names import EDIT, FINAL_LAYER
from tinct_core.families.text_encoders import CLIP_L, T5_XXL
from tinct_core.families.vaes import FLUX_VAE

GUIDANCE_KEY = "guidance_in.in_layer.weight"
# The families that descend from FLUX.1 share these.
SIZES = {"in_channels": 64, "joint_attention_dim": 4096, "num_layers": 19, "num_single_layers": 38}
HEADER_SIZES = HeaderSizes(
    {"double_blocks": "num_layers", "single_blocks": "num_single_layers"},
    {"img_in.weight": "in_channels", "txt_in.weight": "joint_attention_dim"},
)
SCALES = r"\.(query|key)_norm"
ORIGINAL_NAMES = FINAL_LAYER | {
    "^x_embedder": "img_in",
    "^context_embedder": "txt_in",
    r"^\w+\.timestep_embedder": "time_in",
    r"^\w+\.guidance_embedder": "guidance_in",
    r"^\w+\.text_embedder": "vector_in",
    "linear_1$": "in_layer",
    "linear_2$": "out_layer",
    r"^single_transformer_blocks(\.\d+)\.(attn\.to_[qkv].*|proj_mlp)": r"single_blocks\1.linear1",
    r"^single_transformer_blocks(\.\d+)\.(attn\.to_out|proj_out)": r"single_blocks\1.linear2",
    r"^single_transformer_blocks(\.\d+)\.norm\.": r"single_blocks\1.modulation.",
    "^transformer_blocks": "double_blocks",
    r"attn\.to_[qkv]$": "img_attn.qkv",
    r"attn\.add_[qkv]_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"norm1\.": "img_mod.",
    r"norm1_context\.": "txt_mod.",
    r"(mod|modulation\w*)\.linear$": r"\1.lin",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net\.0\.proj|linear_in": "0",
    r"net\.2|linear_out": "2",
}
ORIGINAL_KEYS = {
    r"^single_transformer_blocks(\.\d+)\.attn\.": r"single_blocks\1.",
    r"\.attn\.norm_added_": ".txt_attn.norm_",
    r"\.attn\.norm_": ".img_attn.norm_",
    r"norm_q\.weight": "norm.query_norm.scale",
    r"norm_k\.weight": "norm.key_norm.scale",
}
TRANSFORMER = Denoiser(
    "FluxTransformer2DModel",
    SIZES | {"guidance_embeds": True},
    packing=4,
    header_sizes=HEADER_SIZES._replace(optional={GUIDANCE_KEY: "guidance_embeds"}),
    original_names=ORIGINAL_NAMES,
    original_keys=ORIGINAL_KEYS,
    scales=SCALES,
)
DEV = KnownBase("black-forest-labs/FLUX.1-dev", "flux-1-dev-non-commercial-license", gated=True, mark=GUIDANCE_KEY)
SCHNELL = KnownBase(
    "black-forest-labs/FLUX.1-schnell",
    "apache-2.0",
    gated=True,
    changes={"transformer": {"guidance_embeds": False}, "scheduler": {"shift": 1.0, "use_dynamic_shifting": False}},
)

ENTRY = FamilyEntry(
    name="flux1",
    title="FLUX.1",
    position=5,
    pipeline="FluxPipeline",
    components={
        "transformer": TRANSFORMER,
        "text_encoder": CLIP_L,
        "text_encoder_2": T5_XXL,
        "vae": FLUX_VAE,
        "scheduler": flow_scheduler(shift=3.0, use_dynamic_shifting=True),
    },
    resolution=1024,
    guidance=3.5,
    steps=28,
    cfg_above=math.inf,  # The denoiser takes the guidance scale as an input, so there is never a second pass.
    distilled=Distilled(lambda base: not base.denoiser.get("guidance_embeds"), Sampling(guidance=1.0, steps=4)),
    bases=(DEV, replace(DEV, location="black-forest-labs/FLUX.1-Krea-dev", named=r"krea\b"), SCHNELL),
    layout=Layout(with_keys("double_blocks.0.img_mod.lin.weight", "vector_in.in_layer.weight", "txt_in.weight")),
    editing=Editing(rf"kontext|{EDIT}"),
    modelspec=("flux-1-dev",) * 2,
    kohya_version=("flux1",) * 2,
    implementation="https://github.com/black-forest-labs/flux",
)
