"""The rule for each setting of sd-scripts."""

from tinct_core.importers.common import training
from tinct_core.importers.common.hardware import PRECISIONS, SPEED
from tinct_core.importers.common.readers import Reader, choice, count, if_on, number, numbers, positive, switch, text
from tinct_core.importers.common.rules import Automatic, DependsOn, MapsTo, ReadByCode, Rules, Unsupported, maps_if_set
from tinct_core.importers.kohya.network import ADAPTER, ALL_BLOCKS

LIST_OPTIONS = ("text_encoder_lr", "base_weights", "base_weights_multiplier")


def _passed_on(names: str, read: Reader) -> dict[str, MapsTo]:
    """Returns the rules for optimizer arguments that have the same names under `train.optimizer_args`."""
    return {name: MapsTo(f"train.optimizer_args.{name}", read) for name in names.split()}


# Each of these may be given for a subset, a data set, [general] or the whole run.
SUBSET = Rules(
    {
        "shuffle_caption": maps_if_set("shuffle_tags", switch),
        "keep_tokens": maps_if_set("keep_tags", count),
        "caption_tag_dropout_rate": maps_if_set("tag_dropout", number),
        "caption_dropout_rate": maps_if_set("caption_dropout", number),
        "flip_aug": maps_if_set("flip", switch),
        "random_crop": MapsTo("crop", if_on("random")),
        "alpha_mask": MapsTo("mask", if_on("alpha")),
        "class_tokens": MapsTo("prompt", text),
        "caption_extention caption_extension": MapsTo("caption_extension", lambda value: "." + text(value).lstrip(".")),
    }
)
DATASET = Rules(
    {
        **SUBSET,
        """image_dir is_reg num_repeats dataset_repeats batch_size resolution enable_bucket bucket_no_upscale
        conditioning_data_dir prior_loss_weight validation_split""": ReadByCode(),
        "min_bucket_reso max_bucket_reso bucket_reso_steps": training.OWN_BUCKETS,
        "cache_info": SPEED,
        "metadata_file in_json": Unsupported("that file is not read; captions come from NAME.txt or metadata.jsonl"),
        "caption_prefix": Unsupported("`trigger` under [[data]] comes close"),
        "caption_suffix": Unsupported("nothing is added to the end of captions"),
        "caption_separator": Unsupported("tags are separated by commas", off=(",",)),
        "keep_tokens_separator": Unsupported("only ||| is read as that; write it in the captions", off=(0, "|||")),
        "secondary_separator": Unsupported("only ;;; is read as that; write it in the captions", off=(0, ";;;")),
        "enable_wildcard": Unsupported("{a|b} is read, but a caption's lines are joined, not chosen among"),
        "caption_dropout_every_n_epochs": Unsupported("`caption_dropout` under [[data]] comes close"),
        "token_warmup_step": Unsupported("captions are whole from the first step"),
        "token_warmup_min": DependsOn("token_warmup_step"),
        "color_aug face_crop_aug_range": Unsupported("pictures are only flipped and cropped"),
        "resize_interpolation": Unsupported("Tinct has one resampling filter", off=("lanczos",)),
        "network_multiplier": Unsupported("the adapter trains at full strength", off=(1,)),
        "custom_attributes": Unsupported("no custom attributes"),
        "validation_seed": Automatic("the job's seed chooses the held-out pictures"),
    }
)
OPTIMIZER_ARGS = Rules(
    {
        "weight_decay": MapsTo("train.weight_decay", number),
        **_passed_on("betas", numbers),
        **_passed_on("slice_p", positive),
        **_passed_on("eps momentum d_coef d0 growth_rate beta3 clip_threshold decay_rate beta1", number),
        **_passed_on("decouple use_bias_correction safeguard_warmup scale_parameter", switch),
        "relative_step warmup_init warmup_steps": ReadByCode(),
        "r": Unsupported("every step counts the same in the average"),
        "weight_lr_power": Unsupported("a warm-up step counts by the square of its learning rate", off=(2,)),
        "amsgrad nesterov dampening decoupled_weight_decay": Unsupported("the optimizer has only its plain form"),
        "fused foreach is_paged use_triton fsdp_in_use": Automatic("Tinct chooses the kernel"),
    }
)
ADAFACTOR_ARGS = OPTIMIZER_ARGS | {"eps": Unsupported("Adafactor has its library's two epsilons", off=((1e-30, 1e-3),))}
JOB = {
    **training.COMMON,
    "output_name": MapsTo("name", text),
    "v_parameterization": MapsTo("model.prediction", if_on("v_prediction")),
    "zero_terminal_snr": maps_if_set("model.zero_terminal_snr", switch),
    "clip_skip": MapsTo("model.clip_skip", count, off=(1,)),
    "max_token_length": MapsTo("model.caption_tokens", lambda value: count(value) or 75),
    "min_snr_gamma": maps_if_set("train.min_snr_gamma", number),
    "min_timestep": maps_if_set("train.min_timestep", count),
    "max_timestep": MapsTo("train.max_timestep", count, off=(1000,)),
    "multires_noise_iterations": maps_if_set("train.multires_noise_levels", count),
    "loss_type": MapsTo("train.loss", lambda value: "huber" if text(value) == "huber" else None),
    "huber_c": MapsTo("train.huber_c", number),
    "lr_scheduler_num_cycles": MapsTo("train.cycles", count),
    "lr_scheduler_power": MapsTo("train.power", number),
    "save_last_n_epochs": maps_if_set("train.keep_checkpoints", count),
    "save_precision": MapsTo("output.dtype", choice(PRECISIONS)),
    "log_with": maps_if_set("output.trackers", training.TRACKERS),
}

RULES = Rules(
    {
        **DATASET,
        **ADAPTER,
        **JOB,
        # These are saved for every family, and read only by the scripts of the flow families.
        """weighting_scheme logit_mean logit_std mode_scale timestep_sampling sigmoid_scale discrete_flow_shift
        model_prediction_type training_shift guidance_scale ae clip_l clip_g t5xxl t5xxl_device t5xxl_dtype save_clip
        save_t5xxl t5xxl_max_token_length apply_t5_attn_mask apply_lg_attn_mask clip_l_dropout_rate clip_g_dropout_rate
        t5_dropout_rate pos_emb_random_crop_rate enable_scaled_pos_embed model_type train_t5xxl learning_rate_te3
        num_last_block_to_freeze""": ReadByCode(),
        """config_file dataset_config train_data_dir reg_data_dir masked_loss network_module network_args
        network_train_unet_only network_train_text_encoder_only train_text_encoder stop_text_encoder_training
        learning_rate unet_lr text_encoder_lr learning_rate_te learning_rate_te1 learning_rate_te2 optimizer_type
        optimizer_args use_8bit_adam use_lion_optimizer lr_scheduler lr_scheduler_type lr_warmup_steps lr_decay_steps
        vae huber_schedule huber_scale validate_every_n_steps validate_every_n_epochs lr_scheduler_timescale
        lr_scheduler_min_lr_ratio train_batch_size gradient_accumulation_steps max_train_steps max_train_epochs
        save_every_n_steps save_every_n_epochs sample_prompts sample_every_n_steps sample_every_n_epochs
        huggingface_repo_id huggingface_repo_visibility""": ReadByCode(),
        """xformers sdpa mem_eff_attn diffusers_xformers torch_compile lowram highvram blocks_to_swap cache_latents
        cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk skip_cache_check
        vae_batch_size text_encoder_batch_size max_data_loader_n_workers persistent_data_loader_workers
        cpu_offload_checkpointing disable_mmap_load_safetensors
        tokenizer_cache_dir ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph split_mode mem_eff_save
        single_blocks_to_swap double_blocks_to_swap skip_latents_validity_check
        use_t5xxl_cache_only""": SPEED,
        "full_bf16 full_fp16 fused_backward_pass fused_optimizer_groups blockwise_fused_optimizers": ReadByCode(),
        "fp16_master_weights_and_gradients": Automatic("under ZeRO, weights that train are fp32"),
        "no_half_vae": Automatic("the VAE never runs in fp16"),
        "v2": Automatic("the family is read from the base"),
        "dim_from_weights": Automatic("a LoRA that is continued keeps its ranks"),
        "save_model_as use_safetensors": Automatic("models are saved as safetensors"),
        """save_state save_state_on_train_end save_n_epoch_ratio save_last_n_steps save_last_n_steps_state
        save_last_n_epochs_state""": Automatic(
            "the newest train.keep_checkpoints checkpoints are kept, and each can be resumed"
        ),
        """log_prefix log_tracker_name log_tracker_config log_config wandb_run_name console_log_level console_log_file
        console_log_simple output_config""": training.RUN_FOLDER,
        """no_metadata training_comment metadata_title metadata_author metadata_description metadata_license
        metadata_tags metadata_usage_hint metadata_thumbnail metadata_merged_from metadata_trigger_phrase
        metadata_preprocessor metadata_is_negative_embedding""": Automatic(
            "Tinct writes its own metadata and model card"
        ),
        "huggingface_repo_type huggingface_path_in_repo save_state_to_huggingface async_upload": Automatic(
            "only the finished model and its card are pushed"
        ),
        "huggingface_token wandb_api_key": training.SECRET,
        "sample_sampler sample_at_first": training.PREVIEWS,
        "debug_dataset": Automatic("see `tinct check --preview`"),
        "resume resume_from_huggingface initial_epoch initial_step skip_until_initial_step": training.RESUME,
        "network_weights": Unsupported("only a plain LoRA can be continued"),
        "loss_type": Unsupported("the loss is the squared error, unless you set train.loss to huber", off=("l2",)),
        "max_validation_steps": Automatic("every held-out picture is measured"),
        "multires_noise_discount": ReadByCode(),
        "noise_offset_random_strength adaptive_noise_scale": Unsupported("the noise offset is constant"),
        "ip_noise_gamma": Unsupported("no input perturbation"),
        "ip_noise_gamma_random_strength": DependsOn("ip_noise_gamma"),
        "scale_v_pred_loss_like_noise_pred v_pred_like_loss debiased_estimation_loss": Unsupported(
            "the loss is weighted only by train.min_snr_gamma"
        ),
        "weighted_captions": Unsupported("captions are plain text"),
        "no_token_padding": Unsupported("captions are always padded"),
        "network_dropout": training.NO_DROPOUT,
        "scale_weight_norms": Unsupported("no limit on the adapter's norm"),
        "base_weights": Unsupported("merge that LoRA into the base first"),
        "base_weights_multiplier": DependsOn("base_weights"),
        "block_lr": ALL_BLOCKS,
        "lr_scheduler_args": Unsupported("schedules take no arguments"),
        "dataset_class": Unsupported("no custom code is run"),
        "train_inpainting": Unsupported("no inpainting models"),
    }
)
