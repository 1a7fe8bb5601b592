"""Converts the adapter settings of sd-scripts and LyCORIS, which call an adapter a network."""

from tinct_core.importers.common import training
from tinct_core.importers.common.builder import Status
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.hardware import SPEED
from tinct_core.importers.common.importer import Script
from tinct_core.importers.common.readers import above_zero, choice, count, if_on, integer, location, number
from tinct_core.importers.common.rules import Automatic, MapsTo, ReadByCode, Rules, Unsupported, maps_if_set, split_keys

LYCORIS_MODULE = "lycoris.kohya"
MAX_RANK = 1024
RANKS_AND_ALPHAS = (("method.rank", "method.alpha"), ("method.conv_rank", "method.conv_alpha"))
# The methods' usual names, by network_module or by LyCORIS's algo.
NAMES = split_keys(
    {
        "networks.lora networks.lora_flux networks.lora_sd3": "LoRA",
        "lora locon": "LoCon",
        "networks.loha loha": "LoHa",
        "networks.lokr lokr": "LoKr",
        "networks.dylora dylora": "DyLoRA",
        "networks.oft networks.oft_flux": "OFT",
        "networks.lora_fa": "LoRA-FA",
        "glora": "GLoRA",
        "ia3": "iA3",
        "full": "LyCORIS's native fine-tuning",
    }
)
KINDS = {"lora": "lora", "locon": "lora", "dora": "dora", "loha": "loha", "lokr": "lokr"}
# Every layer of the transformer blocks is adapted, with a UNet's proj_in and proj_out or a flow model's modulation.
CLIP_LAYERS = "self_attn|mlp"
FLUX_BLOCKS = {"all": "transformer_blocks", "double": r"\.transformer_blocks", "single": "single_transformer_blocks"}
# The presets of LyCORIS that Tinct can express, and whether each includes the convolution blocks.
PRESETS = {"full": True, "attn-mlp": False}

ALL_BLOCKS = Unsupported("every block has the same rank and rate")
ADAPTER = Rules(
    {
        "network_dim": MapsTo("method.rank", count),
        "network_alpha": maps_if_set("method.alpha", number),  # In sd-scripts, 0 stands for the rank.
        "fp8_base fp8_base_unet": MapsTo("model.quantize", if_on("fp8")),
    }
)
ARGUMENTS = Rules(
    {
        "factor": MapsTo("method.factor", integer, off=(-1, 0)),
        "algo preset conv_dim conv_alpha wd_on_output full_matrix train_blocks split_qkv verbose": ReadByCode(),
        "bypass_mode": SPEED,
        "dora_wd": Unsupported("DoRA cannot be joined with LoHa or LoKr"),
        "train_t5xxl": Unsupported("only CLIP is trained"),
        "train_norm": Unsupported("normalisation layers are not trained"),
        "rs_lora loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio": ReadByCode(),
        "decompose_both use_tucker use_cp use_conv_cp use_scalar unbalanced_factorization": Unsupported(
            "adapters have only their plain form"
        ),
        "ggpo_sigma ggpo_beta": Unsupported("no GGPO"),
        "dropout rank_dropout module_dropout": training.NO_DROPOUT,
        "rank_dropout_scale": Automatic("the ranks that are kept are always scaled up"),
        """block_dims block_alphas conv_block_dims conv_block_alphas down_lr_weight mid_lr_weight up_lr_weight
        block_lr_zero_threshold network_reg_dims network_reg_lrs in_dims emb_dims""": ALL_BLOCKS,
        """img_attn_dim img_mlp_dim img_mod_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_dim single_mod_dim
        context_attn_dim context_mlp_dim context_mod_dim x_attn_dim x_mlp_dim x_mod_dim""": Unsupported(
            ALL_BLOCKS.note, off=()
        ),
        """train_block_indices train_double_block_indices train_single_block_indices include_patterns
        exclude_patterns""": Unsupported("choose the layers with a pattern in method.targets", off=("all",)),
    }
)


def convert_adapter(settings: SettingGroup, script: Script) -> SettingGroup:
    """Converts the adapter's kind, rank, alpha, dropout and layers. Returns its `network_args`."""
    arguments = settings.arguments("network_args")
    arguments.parent = settings  # The GUI keeps these among its other settings.
    module = settings.get_text("network_module")
    lycoris = module == LYCORIS_MODULE
    name = (arguments.get_text("algo") or "lora").lower() if lycoris else module
    name = NAMES.get(name, name)
    keys = ["network_module", "algo"] if lycoris else ["network_module"]
    if name == "LoCon" and arguments.is_on("dora_wd"):
        name, keys = "DoRA", [*keys, "dora_wd"]
        if not arguments.is_on("wd_on_output"):
            settings.job.notes.append("DoRA scales each output here, as LyCORIS does with wd_on_output.")
    kind = settings.look_up("method", name, KINDS, "network_module")
    arguments.set_option("method.kind", kind, *keys)
    settings.apply_rules(ADAPTER)
    arguments.apply_rules(ARGUMENTS)
    if kind == "lora":
        settings.copy("method.start_from", "network_weights", location)
        _convert_dropout(settings, arguments, lycoris=lycoris)
    if script.flow:
        _convert_flow_layers(settings, arguments, script)
    else:
        _convert_unet_layers(arguments, lycoris=lycoris)
    if kind == "lokr":
        _limit_ranks(arguments)
    if lycoris and arguments.is_on("rs_lora"):
        _convert_rank_stabilized(arguments)
    arguments.classify_remaining(ARGUMENTS)
    return arguments


def convert_lora_plus(arguments: SettingGroup) -> None:
    """Converts LoRA+, once the optimizer and the components that train are known."""
    options, shared = arguments.job.options, "loraplus_lr_ratio"
    keys = ["loraplus_unet_lr_ratio", *["loraplus_text_encoder_lr_ratio"] * options["method.text_encoder"]]
    keys = [key if arguments.get(key, number) else shared for key in keys]
    ratios = [arguments.get(key, above_zero) or 1 for key in keys]
    if options["method.kind"] not in ("lora", "dora") or options.get("train.optimizer") == "prodigy":
        for key in (key for key, ratio in zip(keys, ratios, strict=True) if ratio != 1):
            arguments.mark_unsupported(key, "LoRA+ needs a LoRA or a DoRA, and another optimizer than Prodigy")
        return
    if ratios[0] != 1:
        arguments.set_option("train.lora_plus_ratio", ratios[0], *keys)
    if ratios[-1] != ratios[0]:
        key = keys[-1] if arguments.get(keys[-1], number) else keys[0]
        arguments.mark_unsupported(key, f"the text encoders get the denoiser's ratio of {ratios[0]:g}")


def _convert_dropout(settings: SettingGroup, arguments: SettingGroup, *, lycoris: bool) -> None:
    """Converts those of a plain LoRA's dropouts that the network really applies."""
    arguments.apply_rules({"module_dropout": maps_if_set("method.module_dropout", number)})
    bypasses = lycoris and arguments.is_on("bypass_mode")
    # Only LyCORIS reads `dropout`, which overrides `network_dropout`. It applies either only in bypass mode.
    if lycoris and (not bypasses or "dropout" in arguments.given):
        settings.discard(["network_dropout"])
    if not bypasses:
        arguments.discard(["dropout"])
    training.convert_dropout(arguments, "network_dropout", "dropout", "rank_dropout")
    rank_dropout = arguments.get("rank_dropout", number)
    if lycoris and rank_dropout and not (bypasses and arguments.is_on("rank_dropout_scale")):
        note = "Tinct drops ranks and scales the rest up, as LyCORIS does only with bypass_mode and rank_dropout_scale"
        arguments.mark_unsupported("rank_dropout", note)


def _convert_rank_stabilized(arguments: SettingGroup) -> None:
    """Converts rsLoRA. An alpha that stands for its rank is written out, since Tinct's default is then another."""
    options = arguments.job.options
    note = "a layer that is trained whole keeps a scale of 1" * (options["method.kind"] == "lokr")
    arguments.set_option("method.rank_stabilized", True, "rs_lora", note=note)
    for rank, alpha in RANKS_AND_ALPHAS:
        if rank in options:
            options.setdefault(alpha, options[rank])


def _convert_flow_layers(settings: SettingGroup, arguments: SettingGroup, script: Script) -> None:
    keys = ["train_blocks"] if script.family == "flux1" else []
    blocks = arguments.get("train_blocks", choice(FLUX_BLOCKS)) if keys else None
    arguments.set_option("method.targets", f"{blocks or FLUX_BLOCKS['all']}|{CLIP_LAYERS}", *keys)
    _convert_preset(arguments)  # There are no convolutions, but the preset may still be unsupported.
    settings.apply_rules({"blocks_to_swap": maps_if_set("hardware.offload_base", lambda value: count(value) > 0)})
    if not arguments.is_on("split_qkv"):
        settings.job.notes.append("Query, key and value get an adapter each, as with split_qkv.")


def _convert_preset(arguments: SettingGroup) -> bool:
    """Reports LyCORIS's preset. Returns whether it includes the convolution blocks."""
    preset = arguments.get_text("preset") or "full"
    if preset in PRESETS:
        arguments.mark("preset", Status.CONVERTED, "the adapted layers")
    else:
        arguments.mark_unsupported("preset", "the layers are those of `full`; give a pattern in method.targets")
    return PRESETS.get(preset, True)


def _convert_unet_layers(arguments: SettingGroup, *, lycoris: bool) -> None:
    options = arguments.job.options
    layers = options["method.targets"] = f"attentions|{CLIP_LAYERS}"
    arguments.defaults["conv_alpha"] = 1
    if lycoris:
        if not _convert_preset(arguments):
            return
        arguments.job.notes.append("LyCORIS also adapts conv_in, conv_out and the time embedding, and Tinct does not.")
        arguments.defaults = {"conv_dim": options["method.rank"], "conv_alpha": options.get("method.alpha")}
    if rank := arguments.get("conv_dim", count):
        arguments.set_option("method.conv_rank", rank, "conv_dim")
        arguments.apply_rules({"conv_alpha": maps_if_set("method.conv_alpha", number)})
    elif lycoris:  # Only the 3x3 layers are left out.
        arguments.set_option("method.targets", f"{layers}|time_emb_proj|conv_shortcut", "conv_dim")


def _limit_ranks(arguments: SettingGroup) -> None:
    """Caps LoKr's ranks. A huge rank is the usual way to ask LoKr for whole matrices, whose scale is 1."""
    options = arguments.job.options
    whole_matrices = arguments.is_on("full_matrix")
    note = f"Rank and alpha are {MAX_RANK}, Tinct's most. LoKr's factors are then whole up to {2 * MAX_RANK} wide."
    for rank, alpha in RANKS_AND_ALPHAS:
        if rank in options and (whole_matrices or options[rank] > MAX_RANK):
            arguments.set_option(rank, MAX_RANK, "full_matrix")
            options[alpha] = MAX_RANK
            arguments.job.notes.append(note)
