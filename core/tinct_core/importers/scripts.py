"""The training scripts that can be imported, with the defaults that they have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tinct_core.errors import Refusal


@dataclass(frozen=True)
class Script:
    project: Literal["sd-scripts", "diffusers"]
    adapter: bool
    defaults: Mapping[str, Any]
    ignores: tuple[str, ...] = ()
    """Settings of its project that do nothing in this script."""
    encoder_rates: tuple[str, ...] = ()
    """The settings for its text encoders' learning rates."""


KOHYA = {
    "learning_rate": 2e-6,
    "train_batch_size": 1,
    "max_train_steps": 1600,
    "max_token_length": 75,
    "optimizer_type": "AdamW",
    "lr_scheduler": "constant",
    "save_precision": "float",
}
NETWORK = KOHYA | {"network_module": "networks.lora", "network_dim": 4, "network_alpha": 1, "train_text_encoder": True}
NETWORK_IGNORES = ("train_text_encoder", "stop_text_encoder_training")

DIFFUSERS = {"resolution": 512, "lr_scheduler": "constant", "lr_warmup_steps": 500, "optimizer": "AdamW"}
DREAMBOOTH = DIFFUSERS | {"train_batch_size": 4, "num_train_epochs": 1, "num_class_images": 100}
CAPTIONED = DIFFUSERS | {"train_batch_size": 16, "num_train_epochs": 100, "learning_rate": 1e-4}
LORA, XL = {"rank": 4}, {"resolution": 1024}
DREAMBOOTH_XL = {
    "learning_rate": 1e-4,
    "text_encoder_lr": 5e-6,
    "adam_weight_decay": 1e-4,
    "adam_weight_decay_text_encoder": 1e-3,
}

SCRIPTS = {
    "train_network": Script("sd-scripts", True, NETWORK, NETWORK_IGNORES, ("text_encoder_lr",)),
    "sdxl_train_network": Script("sd-scripts", True, NETWORK, (*NETWORK_IGNORES, "clip_skip"), ("text_encoder_lr",)),
    "train_db": Script(
        "sd-scripts", False, KOHYA | {"train_text_encoder": True}, ("train_text_encoder",), ("learning_rate_te",)
    ),
    "fine_tune": Script("sd-scripts", False, KOHYA, ("stop_text_encoder_training",), ("learning_rate_te",)),
    "sdxl_train": Script(
        "sd-scripts",
        False,
        KOHYA,
        ("clip_skip", "stop_text_encoder_training", "prior_loss_weight"),
        ("learning_rate_te1", "learning_rate_te2"),
    ),
    "train_dreambooth": Script("diffusers", False, DREAMBOOTH | {"learning_rate": 5e-6}),
    "train_dreambooth_lora": Script("diffusers", True, DREAMBOOTH | LORA | {"learning_rate": 5e-4}),
    "train_dreambooth_lora_sdxl": Script(
        "diffusers", True, DREAMBOOTH | LORA | XL | DREAMBOOTH_XL, encoder_rates=("text_encoder_lr",)
    ),
    "train_text_to_image": Script("diffusers", False, CAPTIONED),
    "train_text_to_image_lora": Script("diffusers", True, CAPTIONED | LORA),
    "train_text_to_image_sdxl": Script("diffusers", False, CAPTIONED | XL),
    "train_text_to_image_lora_sdxl": Script("diffusers", True, CAPTIONED | LORA | XL),
}

# A part of a script's name, and the family that it stands for. The first that fits is taken.
LACKING_FAMILIES = {
    "flux2": "FLUX.2",
    "flux": "FLUX.1",
    "sd3": "SD3",
    "qwen": "Qwen-Image",
    "z_image": "Z-Image",
    "lumina": "Lumina",
    "hunyuan": "HunyuanImage",
    "anima": "Anima",
    "sana": "Sana",
    "hidream": "HiDream",
}


def script_named(name: str) -> Script:
    if name in SCRIPTS:
        return SCRIPTS[name]
    family = next((title for part, title in LACKING_FAMILIES.items() if part in name), None)
    lacks = f"the family {family}" if family else "this script"
    raise Refusal.of(f"{name}.py", f"Tinct lacks {lacks}. It imports {', '.join(SCRIPTS)}")
