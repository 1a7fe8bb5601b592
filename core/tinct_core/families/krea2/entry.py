"""Describes Krea 2 Raw and Turbo: its components, published models, defaults and single-file layout."""

from dataclasses import replace

from tinct_core.families.components import Denoiser, HeaderSizes, Identity, flow_scheduler
from tinct_core.families.entry import Distilled, Editing, FamilyEntry, HubFile, KnownBase, Sampling, says_distilled
from tinct_core.families.layout import Layout, with_keys
from tinct_core.families.names import EDIT, TURBO
from tinct_core.families.text_encoders import QWEN3, QWEN3_4B_SIZES, VISION_TOWER, qwen_config
from tinct_core.families.vaes import QWEN_VAE

TRANSFORMER = Denoiser(
    "Krea2Transformer2DModel",
    {"in_channels": 64, "text_hidden_dim": 2560, "num_layers": 28},
    packing=4,
    header_sizes=HeaderSizes(
        {"blocks": "num_layers"}, {"first.weight": "in_channels", "txtmlp.1.weight": "text_hidden_dim"}
    ),
    original_names={
        "^img_in": "first",
        r"^time_embed\.linear_1": "tmlp.0",
        r"^time_embed\.linear_2": "tmlp.2",
        "^time_mod_proj": "tproj.1",
        r"^txt_in\.linear_1": "txtmlp.1",
        r"^txt_in\.linear_2": "txtmlp.3",
        "^text_fusion": "txtfusion",
        "^transformer_blocks": "blocks",
        "^final_layer": "last",
        "to_([qkv])$": r"w\1",
        r"to_out\.0": "wo",
        "to_gate": "gate",
        r"\.ff\.": ".mlp.",
    },
    original_keys={
        r"^txt_in\.norm\.weight": "txtmlp.0.scale",
        r"^last\.norm\.weight": "last.norm.scale",
        r"^last\.scale_shift_table": "last.modulation.lin",
        "scale_shift_table": "mod.lin",
        r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
    },
    flattened=r"\.mod\.lin$",
    scales=r"\.(q|k|pre|post)norm|^last\.norm|^txtmlp\.0",
)
LANGUAGE_MODEL = qwen_config(**QWEN3_4B_SIZES, rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
QWEN3_VL = replace(
    QWEN3,
    class_name="Qwen3VLModel",
    config={"text_config": LANGUAGE_MODEL},
    title="Qwen3-VL 4B",
    identity=Identity("qwen 3 vl 4 b( instruct)?", named=r"\bvl\b", twin=r"qwen 3( 4 b|$)", mark=VISION_TOWER),
)
RAW = KnownBase("krea/Krea-2-Raw", "krea-2-community-license", gated=True)

ENTRY = FamilyEntry(
    name="krea2",
    title="Krea 2",
    position=9,
    pipeline="Krea2Pipeline",
    components={
        "transformer": TRANSFORMER,
        "text_encoder": QWEN3_VL,
        "vae": QWEN_VAE,
        "scheduler": flow_scheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
    },
    reads_mask=True,
    resolution=1024,
    guidance=4.5,
    steps=28,
    cfg_above=0,
    distilled=Distilled(
        says_distilled,
        Sampling(guidance=0.0, steps=8),
        HubFile("ostris/krea2_turbo_training_adapter", "krea2_turbo_training_adapter_v1.safetensors"),
    ),
    bases=(RAW, replace(RAW, location="krea/Krea-2-Turbo", named=TURBO, changes={"pipeline": {"is_distilled": True}})),
    layout=Layout(with_keys("txtfusion.projector.weight")),
    editing=Editing(EDIT),
    modelspec=("Krea-2",) * 2,
    kohya_version=("krea2",) * 2,
    implementation="https://github.com/krea-ai/krea-2",
)
