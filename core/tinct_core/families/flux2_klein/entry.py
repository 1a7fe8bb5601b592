"""Describes FLUX.2 klein, base and distilled: its components, published models, defaults and single-file layout."""

from dataclasses import replace

from tinct_core.families.components import Denoiser, flow_scheduler
from tinct_core.families.entry import Distilled, FamilyEntry, KnownBase, Sampling, says_distilled
from tinct_core.families.flux1 import entry as flux1
from tinct_core.families.layout import Layout, with_keys
from tinct_core.families.text_encoders import QWEN3
from tinct_core.families.vaes import FLUX2_VAE

# Its makers name the distilled klein by its size alone, and call its parent `base`.
DISTILLED_NAME = r"^(?!.*(\bbase|\b(un|de) ?distill)).*(klein [49] b\b|distill|turbo)"

TRANSFORMER = Denoiser(
    "Flux2Transformer2DModel",
    {
        "in_channels": 128,
        "joint_attention_dim": 7680,
        "num_layers": 5,
        "num_single_layers": 20,
        "num_attention_heads": 24,
        "guidance_embeds": False,
    },
    packing=4,
    header_sizes=flux1.HEADER_SIZES,
    original_names=flux1.ORIGINAL_NAMES,
    original_keys=flux1.ORIGINAL_KEYS,
    scales=flux1.SCALES,
)
BASE_4B = KnownBase("black-forest-labs/FLUX.2-klein-base-4B", "apache-2.0")
BASE_9B = KnownBase(
    "black-forest-labs/FLUX.2-klein-base-9B",
    "flux-non-commercial-license",
    gated=True,
    mark="single_blocks.23.linear1.weight",
    changes={
        "transformer": {
            "num_layers": 8,
            "num_single_layers": 24,
            "num_attention_heads": 32,
            "joint_attention_dim": 12288,
        },
        "text_encoder": {"hidden_size": 4096, "intermediate_size": 12288},
    },
)


def _distilled(parent: KnownBase) -> KnownBase:
    changes = {**parent.changes, "pipeline": {"is_distilled": True}}
    return replace(parent, location=parent.location.replace("-base", ""), named=DISTILLED_NAME, changes=changes)


ENTRY = FamilyEntry(
    name="flux2-klein",
    title="FLUX.2 klein",
    position=6,
    pipeline="Flux2KleinPipeline",
    components={
        "transformer": TRANSFORMER,
        "text_encoder": replace(QWEN3, class_name="Qwen3ForCausalLM"),
        "vae": FLUX2_VAE,
        "scheduler": flow_scheduler(shift=3.0, use_dynamic_shifting=True),
    },
    resolution=1024,
    adamw_learning_rates=(1e-4, 1e-6, 1e-6),
    guidance=4.0,
    steps=50,
    distilled=Distilled(says_distilled, Sampling(guidance=1.0, steps=4), takes_cfg=False),
    bases=(BASE_9B, _distilled(BASE_9B), BASE_4B, _distilled(BASE_4B)),
    example=BASE_4B,
    # FLUX.2 dev has the first key too, and a guidance embedding.
    layout=Layout(with_keys("single_stream_modulation.lin.weight", without=[flux1.GUIDANCE_KEY])),
    unexportable_layers="time_guidance_embed|stream_modulation",
    modelspec=("Flux.2-klein",) * 2,
    kohya_version=("flux_2_klein",) * 2,
    implementation="https://github.com/black-forest-labs/flux2",
)
