"""Describes Stable Diffusion 3 and 3.5: its components, published models, defaults and single-file layout."""

from dataclasses import replace

from tinct_core.families.components import Denoiser, HeaderSizes, flow_scheduler
from tinct_core.families.entry import Distilled, FamilyEntry, KnownBase, Sampling, is_named_turbo
from tinct_core.families.layout import Layout, with_keys
from tinct_core.families.names import FINAL_LAYER, TURBO
from tinct_core.families.text_encoders import CLIP_G, CLIP_L, T5_XXL
from tinct_core.families.vaes import SD3_VAE

SECOND_ATTENTION = "joint_blocks.0.x_block.attn2.qkv.weight"
COMMUNITY_LICENCE = "stabilityai-ai-community"

TRANSFORMER = Denoiser(
    "SD3Transformer2DModel",
    {
        "in_channels": 16,
        "joint_attention_dim": 4096,
        "num_layers": 24,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 192,
        "sample_size": 128,
    },
    header_sizes=HeaderSizes(
        {"joint_blocks": "num_layers"},
        {"x_embedder.proj.weight": "in_channels", "context_embedder.weight": "joint_attention_dim"},
        {SECOND_ATTENTION: "dual_attention_layers", "joint_blocks.0.x_block.attn.ln_q.weight": "qk_norm"},
    ),
    original_names=FINAL_LAYER
    | {
        "^pos_embed": "x_embedder",
        r"^\w+\.timestep_embedder": "t_embedder",
        r"^\w+\.text_embedder": "y_embedder",
        "linear_1$": "mlp.0",
        "linear_2$": "mlp.2",
        r"^transformer_blocks(\.\d+)(?=.*(add|_context))": r"joint_blocks\1.context_block",
        r"^transformer_blocks(\.\d+)": r"joint_blocks\1.x_block",
        "(to_[qkv]|add_[qkv]_proj)$": "qkv",
        r"to_out\.0|to_add_out": "proj",
        r"norm1\w*\.linear": "adaLN_modulation.1",
        r"ff\w*\.net\.0\.proj": "mlp.fc1",
        r"ff\w*\.net\.2": "mlp.fc2",
    },
    original_keys={r"^x_embedder\.pos_embed": "pos_embed", r"\.norm_(added_)?([qk])\.": r".ln_\2."},
)
LARGE = KnownBase(
    "stabilityai/stable-diffusion-3.5-large",
    COMMUNITY_LICENCE,
    gated=True,
    mark="joint_blocks.37.x_block.mlp.fc1.weight",
    changes={
        "transformer": {
            "num_layers": 38,
            "num_attention_heads": 38,
            "caption_projection_dim": 2432,
            "qk_norm": "rms_norm",
        }
    },
)
MEDIUM = KnownBase(
    "stabilityai/stable-diffusion-3.5-medium",
    COMMUNITY_LICENCE,
    gated=True,
    mark=SECOND_ATTENTION,
    changes={"transformer": {"dual_attention_layers": [*range(13)], "pos_embed_max_size": 384, "qk_norm": "rms_norm"}},
)

ENTRY = FamilyEntry(
    name="sd3",
    title="Stable Diffusion 3 and 3.5",
    position=4,
    pipeline="StableDiffusion3Pipeline",
    components={
        "transformer": TRANSFORMER,
        "text_encoder": replace(CLIP_L, class_name="CLIPTextModelWithProjection", namings=("unprojected_clip",)),
        "text_encoder_2": CLIP_G,
        "text_encoder_3": replace(T5_XXL, max_tokens=256),
        "vae": SD3_VAE,
        "scheduler": flow_scheduler(shift=3.0),
    },
    guidance=7.0,
    steps=28,
    distilled=Distilled(is_named_turbo, Sampling(guidance=1.0, steps=4)),
    bases=(
        LARGE,
        replace(LARGE, location="stabilityai/stable-diffusion-3.5-large-turbo", named=TURBO),
        MEDIUM,
        KnownBase("stabilityai/stable-diffusion-3-medium-diffusers", "stabilityai-nc-research-community", gated=True),
    ),
    example=MEDIUM,
    layout=Layout(with_keys("joint_blocks.0.context_block.adaLN_modulation.1.bias")),
    unexportable_layers="text_projection",
    modelspec=("stable-diffusion-3",) * 2,
    kohya_version=("sd3",) * 2,
)
