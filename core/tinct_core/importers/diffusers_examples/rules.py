"""The rule for each option of diffusers' example scripts."""

from tinct_core.importers.common import training
from tinct_core.importers.common.hardware import SPEED
from tinct_core.importers.common.readers import (
    above_zero,
    choice,
    count,
    if_on,
    location,
    number,
    positive,
    switch,
    text,
    texts,
)
from tinct_core.importers.common.rules import Automatic, DependsOn, MapsTo, ReadByCode, Rules, Unsupported, maps_if_set

CONCEPT = Rules({"instance_data_dir instance_prompt class_data_dir class_prompt num_class_images": ReadByCode()})

DATA = Rules(
    {
        "instance_data_dir train_data_dir dataset_name": MapsTo("path", location),
        "random_flip hflip": maps_if_set("flip", switch),
        "dataset_config_name": MapsTo("subset", text),
        "image_column": MapsTo("image_column", text, off=("image",)),
        "caption_column": MapsTo("caption_column", text),
        "instance_prompt": MapsTo("prompt", text),
        "repeats": MapsTo("repeats", positive),
        "proportion_empty_prompts caption_dropout": maps_if_set("caption_dropout", number),
    }
)
JOB = Rules(
    {
        **training.COMMON,
        "pretrained_vae_model_name_or_path pretrained_vae_name_or_path": MapsTo("model.vae", location),
        "prediction_type": MapsTo("model.prediction", choice({"epsilon": "epsilon", "v_prediction": "v_prediction"})),
        "train_text_encoder": maps_if_set("method.text_encoder", switch),
        "adam_weight_decay": MapsTo("train.weight_decay", number),
        "adam_epsilon": MapsTo("train.optimizer_args.eps", number),
        "prodigy_beta3": MapsTo("train.optimizer_args.beta3", number),
        # The scripts read these with `bool`, so any word turns them on, False included.
        "prodigy_decouple": MapsTo("train.optimizer_args.decouple", bool),
        "prodigy_use_bias_correction": MapsTo("train.optimizer_args.use_bias_correction", bool),
        "prodigy_safeguard_warmup": MapsTo("train.optimizer_args.safeguard_warmup", bool),
        "lr_num_cycles": MapsTo("train.cycles", count),
        "lr_power": MapsTo("train.power", number),
        "use_ema": MapsTo("train.ema_decay", if_on(0.9999)),
        "use_aspect_ratio_buckets": MapsTo("train.buckets", switch),
        "snr_gamma": MapsTo("train.min_snr_gamma", above_zero),
        "offset_noise": MapsTo("train.noise_offset", if_on(0.1)),
        "checkpointing_steps save_interval": maps_if_set("train.checkpoint_every", count),
        "checkpoints_total_limit": maps_if_set("train.keep_checkpoints", count),
        "validation_prompt validation_prompts save_sample_prompt": MapsTo("samples.prompts", texts),
        "validation_steps": maps_if_set("samples.every", count),
        "save_infer_steps": MapsTo("samples.steps", positive),
        "save_guidance_scale": MapsTo("samples.guidance", number),
        "report_to": maps_if_set("output.trackers", training.TRACKERS),
    }
)
RULES = Rules(
    {
        **JOB,
        **CONCEPT,
        **DATA,
        """with_prior_preservation prior_loss_weight concepts_list read_prompts_from_txts center_crop resolution rank
        use_dora optimizer use_8bit_adam learning_rate text_encoder_lr scale_lr lr_scheduler lr_warmup_steps
        train_batch_size gradient_accumulation_steps max_train_steps num_train_epochs validation_epochs push_to_hub
        hub_model_id adam_weight_decay_text_encoder adam_beta1 adam_beta2 lora_alpha lora_layers lora_blocks
        weighting_scheme logit_mean logit_std mode_scale precondition_outputs guidance_scale max_sequence_length
        text_encoder_out_layers pretrained_tokenizer_4_name_or_path
        pretrained_text_encoder_4_name_or_path""": ReadByCode(),
        """enable_xformers_memory_efficient_attention enable_npu_flash_attention allow_tf32 set_grads_to_none
        dataloader_num_workers sample_batch_size prior_generation_precision pre_compute_text_embeddings
        not_cache_latents cache_dir offload_ema foreach_ema cache_latents offload fsdp_text_encoder""": SPEED,
        """num_validation_images validation_scheduler validation_images n_save_sample save_sample_negative_prompt
        final_validation_prompt skip_final_inference validation_model_path validation_num_inference_steps
        validation_guidance_scale""": training.PREVIEWS,
        "log_interval save_min_steps tracker_project_name debug_loss skip_save_text_encoder": training.RUN_FOLDER,
        "hub_token": training.SECRET,
        "output_kohya_format": Automatic("one file serves diffusers, ComfyUI and A1111"),
        "pad_tokens": Automatic("captions are always padded"),
        "variant": Automatic("Tinct chooses among the base's weight files"),
        "resume_from_checkpoint": training.RESUME,
        "revision non_ema_revision": Unsupported("Tinct reads the main revision", off=("main",)),
        "tokenizer_name": Unsupported("the base's own tokenizer is used"),
        "tokenizer_max_length": Unsupported("CLIP reads 77 tokens", off=(77,)),
        "aspect_ratio_buckets": training.OWN_BUCKETS,
        "upcast_before_saving": Automatic("the weights are saved as output.dtype"),
        "bnb_quantization_config_path": Unsupported("that file is not read; set model.quantize to nf4 or int8 by it"),
        "do_fp8_training": Unsupported("no arithmetic in fp8; set model.quantize to w8a8 for arithmetic in int8"),
        "image_interpolation_mode": Unsupported("Tinct has one resampling filter", off=("lanczos",)),
        "lora_dropout": training.NO_DROPOUT,
        "max_train_samples": Unsupported("every picture is used"),
        "input_perturbation": Unsupported("no input perturbation"),
        "do_edm_style_training": Unsupported("no EDM objective"),
        "dream_training": Unsupported("no DREAM objective"),
        "dream_detail_preservation": DependsOn("dream_training"),
        "timestep_bias_strategy": Unsupported("timesteps are uniform", off=("none",)),
        "timestep_bias_multiplier timestep_bias_begin timestep_bias_end timestep_bias_portion": DependsOn(
            "timestep_bias_strategy"
        ),
        "text_encoder_use_attention_mask class_labels_conditioning": Unsupported("is for DeepFloyd IF"),
    }
)
