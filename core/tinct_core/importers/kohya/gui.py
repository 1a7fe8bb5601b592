"""Reads a JSON file that kohya_ss saved, as the settings that this GUI would pass to sd-scripts."""

from typing import Any, NamedTuple

from tinct_core.importers.common import hardware, shell
from tinct_core.importers.common.command import add_options
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.readers import count, number, text
from tinct_core.importers.common.rules import Automatic, ReadByCode, Rules
from tinct_core.importers.kohya.network import ARGUMENTS, LYCORIS_MODULE
from tinct_core.importers.kohya.rules import LIST_OPTIONS, RULES
from tinct_core.system.errors import Refusal


class LoraType(NamedTuple):
    """One choice of the GUI's `LoRA_type`: the `network_module`, and LyCORIS's `algo`."""

    module: str
    algo: str | None = None
    reads: str = ""
    """Those of TYPE_SETTINGS that the GUI passes on for this type."""


CONVOLUTIONS = "conv_dim conv_alpha"
LYCORIS = f"{CONVOLUTIONS} preset use_tucker use_scalar bypass_mode dora_wd rank_dropout_scale train_norm"
FLUX = """img_attn_dim img_mlp_dim img_mod_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_dim single_mod_dim in_dims
    train_double_block_indices train_single_block_indices split_qkv train_t5xxl ggpo_sigma ggpo_beta"""
LORA_TYPES = {
    "Standard": LoraType("networks.lora"),
    "Flux1": LoraType("networks.lora_flux", reads=FLUX),
    "Kohya LoCon": LoraType("networks.lora", reads=CONVOLUTIONS),
    "Kohya LoHa": LoraType("networks.loha", reads=f"{CONVOLUTIONS} use_tucker"),
    "Kohya LoKr": LoraType("networks.lokr", reads=f"{CONVOLUTIONS} use_tucker factor"),
    **dict.fromkeys(("LoCon", "LyCORIS/LoCon"), LoraType(LYCORIS_MODULE, "locon", LYCORIS)),
    "LyCORIS/LoHa": LoraType(LYCORIS_MODULE, "loha", LYCORIS),
    "LyCORIS/LoKr": LoraType(LYCORIS_MODULE, "lokr", f"{LYCORIS} factor use_cp decompose_both"),
}
TYPE_SETTINGS = f"""{LYCORIS} {FLUX} factor use_cp decompose_both conv_dims conv_alphas constrain rescaled
    train_on_input unit train_blocks"""
# The settings that the form saves for every family, but does not pass on for this one.
NOT_PASSED = {
    "flux_": "weighting_scheme logit_mean logit_std mode_scale sigmoid_scale",
    "sd3_": "t5xxl_max_token_length apply_t5_attn_mask",
}

RENAMED = {
    "optimizer": "optimizer_type",
    "LyCORIS_preset": "preset",
    "max_resolution": "resolution",
    "sample_prompts": "sample_text",
    "lora_network_weights": "network_weights",
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
    "image_folder": "train_data_dir",
    "sdxl_checkbox": "sdxl",
    "sdxl_no_half_vae": "no_half_vae",
    "sdxl_cache_text_encoder_outputs": "cache_text_encoder_outputs",
    "batch_size": "vae_batch_size",
}
"""The importer's key for each setting that the GUI saves under another name."""
FAMILY_BOXES = {
    "sdxl": "sdxl_",
    "flux1_checkbox": "flux_",
    "sd3_checkbox": "sd3_",
    "hunyuan_image_checkbox": "hunyuan_image_",
    "anima_checkbox": "anima_",
    "lumina_checkbox": "lumina_",
}
FAMILY_PREFIXES = ("flux1_", "flux_", "sd3_", "hunyuan_", "anima_", "lumina_")
OTHER_TABS = {"num_vectors_per_token": "textual inversion", "prompts_file": "LECO"}
# The form has no way to leave a number out, so 0 stands for that.
UNSET_AT_ZERO = """max_train_steps max_train_epochs unet_lr text_encoder_lr stop_text_encoder_training seed clip_skip
    max_timestep multires_noise_discount lr_scheduler_num_cycles lr_scheduler_power huber_scale loraplus_lr_ratio"""
NOISE_SETTINGS = {
    "Original": ("noise_offset", "noise_offset_random_strength", "adaptive_noise_scale"),
    "Multires": ("multires_noise_iterations", "multires_noise_discount"),
}

GUI_RULES = Rules(
    {
        **ARGUMENTS,
        """epoch lr_warmup sample_text noise_offset_type model_list save_as_bool file_path use_wandb t5xxl_lr
        train_lora_ggpo enable_all_linear show_timesteps show_timesteps_resolution""": ReadByCode(),
        "lowvram": hardware.SPEED,
        "sdxl": Automatic("the family is read from the base"),
        """train_dir caption_metadata_filename latent_metadata_filename create_caption create_buckets full_path
        generate_caption_database generate_image_buckets use_latent_files""": Automatic(
            "Tinct reads the pictures and their caption files with no step before"
        ),
    }
)


def read_gui(values: dict[str, Any], launcher: SettingGroup, settings: SettingGroup) -> str:
    """Fills the launcher's and the script's settings. Returns the name of the script that the GUI would start."""
    for key, tab in OTHER_TABS.items():
        if key in values:
            raise Refusal.of(key, f"Tinct lacks the method {tab}. It imports the LoRA, DreamBooth and fine-tune tabs")
    for name, value in values.items():
        for_launcher = name in hardware.LAUNCHER and name not in hardware.SHARED
        (launcher if for_launcher else settings).add(RENAMED.get(name, name), value, name)
    family = next((prefix for key, prefix in FAMILY_BOXES.items() if settings.is_on(key)), "")
    for key in [key for key in settings.given if key.startswith(FAMILY_PREFIXES)]:
        prefix, _, plain = key.partition("_")
        if f"{prefix.removesuffix('1')}_" == family and plain in RULES:
            settings.override(plain, settings.given.pop(key))
        settings.discard([key])
    settings.discard(NOT_PASSED.get(family, "").split())
    if values.get("lr_scheduler_num_cycles") == "":
        settings.defaults["lr_scheduler_num_cycles"] = settings.get("epoch", count) or 1
    settings.discard(key for key in UNSET_AT_ZERO.split() if settings.get(key, number) == 0)
    settings.defaults["resolution"] = 512
    if settings.is_on("use_wandb") and not settings.find("log_with"):
        settings.given["use_wandb"].value = "wandb"
        settings.override("log_with", settings.given.pop("use_wandb"))

    if values.keys() & {"LoRA_type", "network_dim"}:
        script = f"{family}train_network"
        _read_lora_tab(settings)
    elif "image_folder" in values:
        script = f"{family}train" if family else "fine_tune"
        _read_fine_tune_tab(settings)
    else:
        script = f"{family}train" if family else "train_db"
        _read_dreambooth_tab(settings)
    if not settings.find("dataset_config"):
        settings.defaults["epoch"] = 1
    else:  # The GUI cannot count those pictures, and leaves the length to sd-scripts.
        settings.discard(["epoch"])
    _add_typed_options(settings, "extra_accelerate_launch_args", launcher, hardware.LAUNCHER)
    _add_typed_options(settings, "additional_parameters", settings, RULES)
    return script


def _add_typed_options(settings: SettingGroup, key: str, into: SettingGroup, rules: Rules) -> None:
    """Adds the options that the user typed into one of the GUI's free text fields to the group `into`."""
    for words in shell.commands(key, settings.unpack(key, text) or "", settings.job):
        add_options(into, words, rules, LIST_OPTIONS)


def _read_lora_tab(settings: SettingGroup) -> None:
    name = settings.get_text("LoRA_type") or "Standard"
    kind = next((row for key, row in LORA_TYPES.items() if key.lower() == name.lower()), LoraType(name))
    if setting := settings.given.pop("LoRA_type", None):
        setting.value = kind.module
        settings.override("network_module", setting)
    settings.defaults["algo"] = kind.algo
    settings.discard(key for key in TYPE_SETTINGS.split() if key not in kind.reads.split())
    settings.discard(key for key in FLUX.split() if key in settings.given and not settings.given[key].value)
    if not settings.is_on("train_lora_ggpo"):
        settings.discard(["ggpo_sigma", "ggpo_beta"])
    if settings.is_on("split_mode"):
        settings.defaults["train_blocks"] = "single"
    noise = settings.get_text("noise_offset_type")
    for other, keys in NOISE_SETTINGS.items():
        if noise in NOISE_SETTINGS and noise != other:
            settings.discard(keys)
    # With only one of the two learning rates, only that component trains. With neither, both use learning_rate.
    unet, encoder = bool(settings.find("unet_lr")), bool(settings.find("text_encoder_lr"))
    settings.defaults["network_train_unet_only"] = unet and not encoder
    settings.defaults["network_train_text_encoder_only"] = encoder and not unet


def _read_dreambooth_tab(settings: SettingGroup) -> None:
    if settings.is_on("sdxl"):
        lr_keys = ("learning_rate_te1", "learning_rate_te2")
        settings.defaults["train_text_encoder"] = any(settings.get(key, number) for key in lr_keys)
    elif (percent := settings.get("stop_text_encoder_training", number) or 0) > 0:
        if percent < 100:
            settings.mark_unsupported("stop_text_encoder_training", "the text encoder trains until the end")
        settings.discard(["stop_text_encoder_training"])


def _read_fine_tune_tab(settings: SettingGroup) -> None:
    settings.defaults |= {"enable_bucket": True, "dataset_repeats": 1}
    if settings.is_on("flip_aug") and not settings.find("max_train_epochs"):
        settings.job.notes.append("With flip_aug, the fine-tune tab runs half the steps. This job runs them all.")
