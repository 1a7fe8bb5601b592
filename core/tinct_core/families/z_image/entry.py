"""Describes Z-Image and Z-Image Turbo: its components, published models, defaults and single-file layout."""

from tinct_core.families.components import Denoiser, HeaderSizes, flow_scheduler
from tinct_core.families.entry import Distilled, Editing, FamilyEntry, HubFile, KnownBase, Sampling, is_named_turbo
from tinct_core.families.layout import IN_ANY_DENOISER, Layout, Sign, with_keys
from tinct_core.families.names import EDIT, TURBO
from tinct_core.families.text_encoders import QWEN3
from tinct_core.families.vaes import FLUX_VAE

TRANSFORMER = Denoiser(
    "ZImageTransformer2DModel",
    {"in_channels": 16, "cap_feat_dim": 2560, "n_layers": 30, "n_refiner_layers": 2, "axes_lens": [1536, 512, 512]},
    header_sizes=HeaderSizes(
        {"layers": "n_layers", "noise_refiner": "n_refiner_layers"}, {"cap_embedder.1.weight": "cap_feat_dim"}
    ),
    # These are ComfyUI's names. Its makers use diffusers'.
    original_names={r"^all_(\w+)\.2-1": r"\1", "to_[qkv]$": "qkv", r"to_out\.0": "out"},
    original_keys={r"\.norm_([qk])\.": r".\1_norm."},
)

ENTRY = FamilyEntry(
    name="z-image",
    title="Z-Image",
    position=8,
    pipeline="ZImagePipeline",
    components={
        "transformer": TRANSFORMER,
        "text_encoder": QWEN3,
        "vae": FLUX_VAE,
        "scheduler": flow_scheduler(shift=6.0),
    },
    reads_mask=True,
    resolution=1024,
    guidance=5.0,
    steps=50,
    cfg_above=0,
    distilled=Distilled(
        is_named_turbo,
        Sampling(guidance=0.0, steps=8),
        HubFile("ostris/zimage_turbo_training_adapter", "zimage_turbo_training_adapter_v2.safetensors"),
    ),
    bases=(
        KnownBase("Tongyi-MAI/Z-Image", "apache-2.0"),
        KnownBase("Tongyi-MAI/Z-Image-Turbo", "apache-2.0", named=TURBO, changes={"scheduler": {"shift": 3.0}}),
    ),
    layout=Layout(with_keys("cap_pad_token", "layers.0.adaLN_modulation.0.weight")),
    editing=Editing(EDIT, marks=(Sign(IN_ANY_DENOISER + r"siglip_embedder\."),)),  # Z-Image Omni has that embedder.
    modelspec=("Z-Image",) * 2,
    kohya_version=("z_image",) * 2,
    implementation="https://github.com/Tongyi-MAI/Z-Image",
)
