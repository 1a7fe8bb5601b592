"""Checks that an imported job means what the other trainer's settings meant."""

import json
import re
import tomllib

import pytest

from tests.founding import COMMANDS
from tinct_core.config.dotted_names import options_of
from tinct_core.config.job_file import parse_job
from tinct_core.importers.common.builder import Status
from tinct_core.importers.convert import import_job
from tinct_core.system.errors import Refusal

LORA = "python train_network.py --pretrained_model_name_or_path a/b --train_data_dir img --resolution 512"
FULL = LORA.replace("train_network", "train_db")
DREAMBOOTH = "python train_dreambooth.py --pretrained_model_name_or_path a/b --instance_data_dir img"
LYCORIS = f"{LORA} --network_dim 8 --network_alpha 2 --network_module lycoris.kohya --network_args"
FLUX = LORA.replace("train_network", "flux_train_network")
PLAIN_FLUX = f"{FLUX} --model_prediction_type raw --guidance_scale 1"
SD3 = LORA.replace("train_network", "sd3_train_network")
GUI = {"pretrained_model_name_or_path": "a/b", "train_data_dir": "img", "max_resolution": "768,768", "seed": ""}
GUI_LORA = GUI | {"LoRA_type": "Standard", "learning_rate": "0.0002", "conv_dim": 1, "max_train_steps": 0, "epoch": 3}
DATASET = """
[general]
shuffle_caption = true
keep_tokens = 1
resolution = 512
enable_bucket = true

[[datasets]]
batch_size = 4
keep_tokens = 2
  [[datasets.subsets]]
  image_dir = 'dogs\\rex'
  class_tokens = "sks dog"
  num_repeats = 10
  [[datasets.subsets]]
  image_dir = "class"
  class_tokens = "dog"
  is_reg = true

[[datasets]]
batch_size = 2
resolution = [768, 768]
  [[datasets.subsets]]
  image_dir = "10_more"
  shuffle_caption = false
  color_aug = true
"""


def imported(source, *folders, **others):
    text = json.dumps(source) if isinstance(source, dict) else source
    return import_job({"settings": text, **others}, folders)


def assert_options(result, expected):
    options = options_of(parse_job(tomllib.loads(result.toml())))
    by_key = {name.rpartition(".")[2]: value for name, value in options.items() if not name.startswith("samples.")}
    assert {key: (options | by_key)[key] for key in expected} == expected


def named(result, status):
    return {entry.name for entry in result.entries if entry.status is status}


def dreambooth(variant):
    return DREAMBOOTH.replace(".py", f"_{variant}.py")


def launch(options, command):
    return command.replace("python", f"accelerate launch {options}")


FOUNDING = {
    "kohya_deepspeed": {"kind": "full", "text_encoder": True, "strategy": "zero2", "offload": True, "batch_size": 1},
    "shivam_deepspeed": {"text_encoder": True, "offload": True, "vae": "V", "images": 2, "prompt": "a photo of a dog"},
    "two_machines": {"kind": "lora", "machines": 2, "devices": 1, "batch_size": 2, "checkpoint_every": 2},
    "kohya_several_gpus": {"devices": 2, "optimizer": "adamw8bit", "clip_skip": 2, "warmup_steps": 2, "buckets": True},
    "fp16_lora": {"batch_size": 4, "schedule": "cosine", "flip": True, "crop": "center", "precision": "fp16"},
    "fp16_lora_sdxl": {"vae": "V", "batch_size": 4, "weight_decay": 1e-4, "precision": "fp16"},
}


@pytest.mark.parametrize("report", COMMANDS)
def test_the_founding_reports_import_whole(report):
    result = imported(COMMANDS[report].format(base="B", data="D", vae="V", steps=6, resolution=64, class_images=2))
    assert_options(result, FOUNDING[report] | {"base": "B", "data[0].path": "D", "steps": 6, "resolution": 64})
    assert named(result, Status.UNSUPPORTED) | named(result, Status.UNKNOWN) == set()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (LORA, {"rank": 4, "alpha": 1, "learning_rate": 2e-6, "steps": 1600, "batch_size": 1, "text_encoder": True}),
        (LORA, {"buckets": False, "crop": "center", "caption_tokens": 75, "repeats": "auto", "dtype": "fp32"}),
        (f"{LORA} --max_train_steps 9 --max_train_epochs 2", {"steps": None, "epochs": 2}),
        (f"{LORA} --learning_rate 3e-4 --unet_lr 1e-4", {"learning_rate": 1e-4, "text_encoder_learning_rate": 3e-4}),
        (f"{LORA} --network_train_unet_only --text_encoder_lr 1e-5", {"text_encoder": False}),
        (f"{LORA} --text_encoder_lr 0", {"text_encoder": False}),
        (f"{LORA} --optimizer_args weight_decay=0.1 'betas=(0.9, 0.999)'", {"weight_decay": 0.1}),
        (f"{LORA} --optimizer_type SGD", {"optimizer": "sgd", "weight_decay": 0}),
        (f"{LORA} --lr_warmup_steps 50", {"warmup_steps": 0}),
        (f"{LORA} --lr_scheduler constant_with_warmup --lr_warmup_steps 50", {"warmup_steps": 50}),
        (f"{LORA} --lr_scheduler cosine --lr_warmup_steps 0.1", {"warmup_steps": 160}),
        (launch("--num_processes 4", f"{LORA} --lr_scheduler linear --lr_warmup_steps 5%"), {"warmup_steps": 80}),
        (launch("--num_processes 4", f"{LORA} --lr_scheduler linear --lr_warmup_steps 80"), {"warmup_steps": 20}),
        (f"{LORA} --reg_data_dir r --train_batch_size 4", {"batch_size": 2, "steps": 1600, "prior.path": "r"}),
        (f"{LORA} --reg_data_dir r --save_every_n_steps 100", {"batch_size": 1, "steps": 800, "checkpoint_every": 50}),
        (f"{LORA} --v_parameterization --alpha_mask", {"prediction": "v_prediction", "mask": "alpha"}),
        (LORA.replace("train_n", "sdxl_train_n") + " --clip_skip 2", {"clip_skip": 1}),
        (FULL, {"kind": "full", "text_encoder": True}),
        (f"{FULL} --stop_text_encoder_training -1", {"text_encoder": False}),
        (FULL.replace("train_db", "sdxl_train"), {"text_encoder": False}),
        (
            FULL.replace("train_db", "sdxl_train") + " --train_text_encoder --learning_rate_te2 0",
            {"text_encoder_learning_rate": [2e-6, 0]},
        ),
        (DREAMBOOTH, {"learning_rate": 5e-6, "batch_size": 4, "epochs": 1, "crop": "random", "warmup_steps": 0}),
        (f"{DREAMBOOTH} --instance_prompt sks", {"own_captions": False, "repeats": 1, "samples.prompts": []}),
        (f"{DREAMBOOTH} --instance_prompt sks --read_prompts_from_txts", {"own_captions": True}),
        (f"{DREAMBOOTH} --lr_scheduler cosine --offset_noise", {"warmup_steps": 500, "noise_offset": 0.1}),
        (f"{DREAMBOOTH} --max_train_steps 9 --num_train_epochs 2", {"steps": 9, "epochs": None}),
        (f"{DREAMBOOTH} --with_prior_preservation --class_prompt dog", {"images": 100, "steps": 25, "batch_size": 4}),
        (
            launch("--num_processes 4 --num_machines 2", f"{DREAMBOOTH} --gradient_accumulation_steps 3 --scale_lr"),
            {"batch_size": 48, "learning_rate": 2.4e-4, "devices": 2, "machines": 2},
        ),
        (DREAMBOOTH.replace("python", "torchrun --nproc-per-node 2 --nnodes=3"), {"batch_size": 24, "devices": 2}),
        (DREAMBOOTH.replace(".py", "_lora.py") + " --rank 8", {"alpha": 8, "targets": "attention"}),
        (
            DREAMBOOTH.replace(".py", "_lora_sdxl.py") + " --train_text_encoder --scale_lr",
            {"resolution": 1024, "learning_rate": 4e-4, "text_encoder_learning_rate": 5e-6},
        ),
        (f"{DREAMBOOTH} --push_to_hub --hub_model_id me/dog", {"push_to": "me/dog", "public": False}),
        (f"{DREAMBOOTH} --hub_model_id me/dog", {"push_to": None}),
        (f"{LORA} --huggingface_repo_id me/dog --huggingface_repo_visibility public", {"public": False}),
        (GUI_LORA, {"epochs": 3, "resolution": 768, "learning_rate": 2e-4, "text_encoder": True}),
        (GUI_LORA | {"unet_lr": 1e-4, "text_encoder_lr": 0}, {"learning_rate": 1e-4, "text_encoder": False}),
        (GUI_LORA | {"max_train_steps": "500", "lr_scheduler": "cosine", "lr_warmup": 10}, {"warmup_steps": 50}),
        (GUI_LORA | {"max_train_steps": 500, "max_train_epochs": "7"}, {"epochs": 7}),
        (GUI_LORA | {"num_processes": 2, "train_batch_size": 3}, {"batch_size": 6, "epochs": 6}),
        (GUI_LORA | {"noise_offset": 0.1, "noise_offset_type": "Multires"}, {"noise_offset": 0}),
        (GUI_LORA | {"network_dim": 8, "additional_parameters": '--network_dim "32"'}, {"rank": 32}),
        (
            GUI_LORA | {"sample_prompts": "a dog --n cat --s 30 --l 6\n# no\na pup", "sample_every_n_steps": 40},
            {"samples.prompts": ["a dog", "a pup"], "samples.steps": 30, "samples.guidance": 6, "samples.every": 40},
        ),
        (GUI | {"learning_rate_te": 1e-6}, {"kind": "full", "text_encoder_learning_rate": 1e-6, "epochs": 1}),
        (GUI | {"sdxl": True, "learning_rate_te1": 0, "learning_rate_te2": 0}, {"text_encoder": False}),
        ({"image_folder": "i", "dataset_repeats": "5", "batch_size": 8}, {"repeats": 5, "batch_size": 1}),
        (f"{LORA} --network_args conv_dim=8", {"kind": "lora", "conv_rank": 8, "conv_alpha": 1}),
        (f"{LORA} --network_args conv_dim=0 conv_alpha=4", {"conv_rank": None, "conv_alpha": None}),
        (f"{LYCORIS} algo=loha factor=4", {"kind": "loha", "conv_rank": 8, "conv_alpha": 2, "factor": None}),
        (f"{LYCORIS} algo=locon dora_wd=True preset=attn-mlp", {"kind": "dora", "conv_rank": None}),
        (f"{LYCORIS} algo=lokr factor=6 conv_dim=100000", {"factor": 6, "rank": 8, "conv_rank": 1024}),
        (f"{LYCORIS} algo=lokr factor=-1 full_matrix=True", {"factor": None, "rank": 1024, "alpha": 1024}),
        (GUI_LORA | {"LoRA_type": "Kohya LoCon", "conv_alpha": 3}, {"conv_rank": 1, "conv_alpha": 3}),
        (GUI_LORA | {"LoRA_type": "LyCORIS/LoKr", "factor": 8}, {"kind": "lokr", "factor": 8}),
        (GUI_LORA | {"dora_wd": True}, {"kind": "lora", "conv_rank": None}),
        (dreambooth("lora_sdxl") + " --use_dora", {"kind": "dora"}),
        (
            f"{LORA} --optimizer_type Prodigy --learning_rate 1 --optimizer_args d_coef=2 decouple=False beta3=None",
            {"optimizer": "prodigy", "weight_decay": 0, "d_coef": 2, "decouple": False, "beta3": None},
        ),
        (f"{LORA} --optimizer_type Prodigy --unet_lr 1 --text_encoder_lr 0.5", {"text_encoder_learning_rate": 1}),
        (f"{LORA} --optimizer_type Adafactor --optimizer_args relative_step=False", {"scale_parameter": True}),
        (f"{LORA} --use_lion_optimizer --optimizer_args betas=.9,.95", {"optimizer": "lion", "betas": [0.9, 0.95]}),
        (f"{DREAMBOOTH} --adam_beta2 0.99 --adam_epsilon 1e-6", {"betas": [0.9, 0.99], "eps": 1e-6}),
        (
            dreambooth("lora_flux") + " --optimizer prodigy --learning_rate 1 --train_text_encoder",
            {"safeguard_warmup": True, "use_bias_correction": True, "text_encoder_learning_rate": None},
        ),
        (f"{LORA} --network_dropout 0.2 --network_args rank_dropout=0.5 dropout=0.9", {"dropout": 0.6}),
        (f"{LYCORIS} dropout=0.1 module_dropout=0.3 --network_dropout 0.2", {"dropout": 0, "module_dropout": 0.3}),
        (f"{LYCORIS} bypass_mode=True dropout=0.1 --network_dropout 0.2", {"dropout": 0.1}),
        (f"{LYCORIS} bypass_mode=True --network_dropout 0.2", {"dropout": 0.2}),
        (f"{LYCORIS} bypass_mode=True rank_dropout=0.2 rank_dropout_scale=True", {"dropout": 0.2}),
        (f"{SD3} --max_timestep 800", {"max_timestep": 800}),
        (GUI_LORA | {"rank_dropout": 0.1, "loraplus_lr_ratio": 0}, {"dropout": 0.1, "lora_plus_ratio": 1}),
        (dreambooth("lora_sdxl") + " --lora_dropout 0.1", {"dropout": 0.1}),
        (f"{LYCORIS} rs_lora=True --network_alpha 0", {"rank_stabilized": True, "alpha": 8, "conv_alpha": 8}),
        (f"{LORA} --network_args rs_lora=True loraplus_lr_ratio=16", {"rank_stabilized": False, "lora_plus_ratio": 16}),
        (f"{LORA} --network_args loraplus_lr_ratio=16 loraplus_unet_lr_ratio=4", {"lora_plus_ratio": 4}),
        (f"{LORA} --min_timestep 100 --max_timestep 800", {"min_timestep": 100, "max_timestep": 800}),
        (
            f"{LORA} --multires_noise_iterations 6 --multires_noise_discount 0.2",
            {"multires_noise_levels": 6, "multires_noise_discount": 0.2},
        ),
        (f"{LORA} --multires_noise_iterations 6 --multires_noise_discount 0", {"multires_noise_levels": 0}),
        (
            GUI_LORA
            | {"multires_noise_iterations": 6, "multires_noise_discount": 0, "clip_skip": 0, "max_timestep": 0},
            {"multires_noise_levels": 6, "multires_noise_discount": 0.3, "clip_skip": 1, "max_timestep": 1000},
        ),
        (f"{LORA} --lr_scheduler polynomial --lr_scheduler_power 0", {"schedule": "constant"}),
        (f"{LORA} --lr_scheduler cosine_with_restarts --lr_scheduler_num_cycles 0", {"schedule": "constant"}),
        (f"{LORA} --lr_scheduler cosine --lr_scheduler_num_cycles 0 --lr_scheduler_power 0", {"schedule": "cosine"}),
        (f"{DREAMBOOTH} --lr_scheduler cosine_with_restarts --lr_num_cycles 0", {"schedule": "constant"}),
        (GUI_LORA | {"lr_scheduler": "polynomial", "lr_scheduler_power": 0}, {"schedule": "polynomial", "power": 1}),
        (f"{FULL} --full_bf16 --fused_backward_pass", {"weights": "bf16", "fused_backward": True}),
        (GUI | {"full_fp16": True, "fused_optimizer_groups": 0}, {"weights": "bf16", "fused_backward": "auto"}),
        (f"{FULL} --fused_optimizer_groups 10", {"weights": "auto", "fused_backward": True}),
        (f"{FLUX} --multires_noise_iterations 6 --min_timestep 100", {"multires_noise_levels": 0, "min_timestep": 0}),
        (
            f"{LORA} --lr_scheduler cosine_with_min_lr --lr_scheduler_min_lr_ratio 0.1",
            {"schedule": "cosine", "schedule_floor": 0.1},
        ),
        (f"{LORA} --lr_scheduler cosine --lr_scheduler_min_lr_ratio 0.1", {"schedule_floor": 0}),
        (
            f"{LORA} --optimizer_type AdamWScheduleFree --lr_scheduler cosine --optimizer_args warmup_steps=50",
            {"optimizer": "adamw-schedule-free", "schedule": "constant", "warmup_steps": 50, "weight_decay": 0},
        ),
        (f"{LORA} --lr_scheduler cosine_with_restarts", {"cycles": 1}),
        (f"{LORA} --lr_scheduler polynomial --lr_scheduler_power 3", {"power": 3}),
        (f"{DREAMBOOTH} --lr_scheduler polynomial", {"power": 1}),
        (GUI_LORA | {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": ""}, {"cycles": 3}),
        (f"{LORA} --loss_type huber --huber_scale 3", {"loss": "huber", "huber_c": 0.1, "huber_schedule": "snr"}),
        (f"{LORA} --loss_type huber --huber_schedule constant --huber_scale 2", {"huber_c": 0.2}),
        ("python train_text_to_image.py --use_ema", {"ema_decay": 0.9999}),
        (f"{LORA} --validation_split 0.2 --validate_every_n_steps 30", {"split": 0.2, "validation.every": 30}),
        (f"{FLUX} --fp8_base --blocks_to_swap 8", {"quantize": "fp8", "offload_base": True}),
        (FLUX.replace("_network", "") + " --fp8_base --blocks_to_swap 8", {"quantize": "auto", "offload_base": "auto"}),
        (f"{FLUX} --noise_offset 0.1 --vae v", {"timesteps": "uniform", "shift": 3, "noise_offset": 0, "vae": "v"}),
        (
            f"{FLUX} --ae ae.sft --clip_l l.safetensors --t5xxl t5.safetensors",
            {"model.vae": "ae.sft", "model.text_encoder": ["l.safetensors", "t5.safetensors"]},
        ),
        (f"{FLUX} --timestep_sampling sigmoid --sigmoid_scale 2", {"shift": 1, "logit_deviation": 2}),
        (f"{FLUX} --timestep_sampling shift --discrete_flow_shift 2", {"timesteps": "logit-normal", "shift": 2}),
        (f"{FLUX} --timestep_sampling flux_shift --discrete_flow_shift 2", {"shift": "auto"}),
        (f"{FLUX} --weighting_scheme logit_normal --logit_mean 0.5", {"logit_mean": -0.5}),
        (f"{SD3} --weighting_scheme logit_normal --logit_mean 0.5", {"logit_mean": 0.5, "shift": 1}),
        (f"{SD3} --text_encoder_lr 1e-5 2e-5 3e-5", {"text_encoder_learning_rate": [1e-5, 2e-5]}),
        ("network_module = 'networks.lora_sd3'\ntraining_shift = 2", {"shift": 2}),
        (
            GUI_LORA | {"LoRA_type": "Flux1", "flux1_checkbox": True, "weighting_scheme": "mode"},
            {"timesteps": "uniform"},
        ),
        (GUI | {"sd3_checkbox": True, "weighting_scheme": "mode", "mode_scale": 1}, {"kind": "full", "mode_scale": 1}),
        (dreambooth("lora_flux") + " --rank 16", {"alpha": 4, "timesteps": "uniform", "shift": 1, "resolution": 512}),
        (dreambooth("lora_sd3") + " --rank 16 --logit_mean 1", {"alpha": 16, "logit_mean": -1, "shift": "auto"}),
        (dreambooth("lora_krea2"), {"rank": 32, "alpha": 32, "learning_rate": 3e-4}),
        (dreambooth("lora_z_image") + " --use_aspect_ratio_buckets", {"buckets": True, "shift": "auto"}),
        ('[a]\nnetwork_dim = 8\n[b]\nresolution = "640,640"\n', {"rank": 8, "alpha": 1, "resolution": 640}),
    ],
)
def test_the_job_means_the_same(source, expected):
    result = imported(source)
    assert_options(result, expected)
    assert named(result, Status.UNKNOWN) == set()


@pytest.mark.parametrize(
    ("source", "left", "weights"),
    [
        (LORA, {"--full_bf16"}, "auto"),
        (f"{FULL} --optimizer_type Prodigy", {"--full_bf16", "--fused_backward_pass"}, "auto"),
        (f"{FULL} --deepspeed", {"--full_bf16", "--fused_backward_pass"}, "auto"),
        (launch("--num_processes 2", FULL), {"--fused_backward_pass"}, "bf16"),
    ],
)
def test_a_way_to_save_vram_that_the_job_cannot_take_is_left_out(source, left, weights):
    result = imported(f"{source} --full_bf16 --fused_backward_pass")
    assert named(result, Status.AUTOMATIC) == left
    assert_options(result, {"weights": weights, "fused_backward": "auto"})


def test_each_status_is_listed():
    extra = "--xformers --color_aug --min_timestep 0 --huber_c 0.3 --shiny 3 --optimizer_args amsgrad=True"
    result = imported(f"{LORA} {extra} --ip_noise_gamma 0.1 --ip_noise_gamma_random_strength")
    assert named(result, Status.AUTOMATIC) == {"--xformers"}
    assert named(result, Status.NO_EFFECT) == {"--min_timestep", "--huber_c"}
    assert named(result, Status.UNKNOWN) == {"--shiny"}
    lost = {"--color_aug", "optimizer_args.amsgrad", "--ip_noise_gamma", "--ip_noise_gamma_random_strength"}
    assert named(result, Status.UNSUPPORTED) == lost
    assert all(name in "\n".join(result.warnings()) for name in (*lost, "--shiny"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (f"{LYCORIS} algo=lokr decompose_both=True", "network_args.decompose_both"),
        (f"{LYCORIS} algo=loha dora_wd=True", "network_args.dora_wd"),
        (f"{LYCORIS} preset=unet-only", "network_args.preset"),
        (f"{LYCORIS} algo=loha --network_weights old.safetensors", "--network_weights"),
        (f"{LORA} --optimizer_type Prodigy --unet_lr 1 --text_encoder_lr 0.5", "--text_encoder_lr"),
        (f"{LORA} --loss_type smooth_l1", "--loss_type"),
        (f"{LORA} --loss_type huber --huber_schedule exponential", "--huber_schedule"),
        (f"{FLUX} --guidance_scale 3.5", "--guidance_scale"),
        (f"{FLUX} --model_prediction_type sigma_scaled", "--model_prediction_type"),
        (f"{PLAIN_FLUX} --network_args train_t5xxl=True", "network_args.train_t5xxl"),
        (GUI_LORA | {"sd3_checkbox": True, "sd3_t5_dropout_rate": 0.1}, "sd3_t5_dropout_rate"),
        (dreambooth("flux") + " --weighting_scheme cosmap", "--weighting_scheme"),
        (dreambooth("lora_flux") + " --lora_layers x_embedder,to_k", "--lora_layers"),
        (f"{DREAMBOOTH} --push_to_hub", "--push_to_hub"),
        (f"{DREAMBOOTH} --concepts_list gone.json", "--concepts_list"),
        (f"{LORA} --dataset_config gone.toml", "--dataset_config"),
        (f"{LORA} --config_file gone", "--config_file"),
        (f"{LORA} --sample_prompts gone.txt --sample_at_first", "--sample_prompts"),
        (f"{LORA} --resolution 512,768", "--resolution"),
        (f"{FULL} --optimizer_type=Prodigy --deepspeed", "--deepspeed"),
        (f"{FULL} --stop_text_encoder_training 100", "--stop_text_encoder_training"),
        (launch("--multi_gpu", LORA), "--multi_gpu"),
        (GUI_LORA | {"lr_scheduler": "cosine", "lr_warmup": 10}, "lr_warmup"),
        (GUI_LORA | {"LoRA_type": "LyCORIS/LoHa", "rank_dropout": 0.1}, "rank_dropout"),
        (f"{LYCORIS} rank_dropout=0.1 dropout=0.1", "network_args.rank_dropout"),
        (f"{SD3} --training_shift 3 --min_timestep 0 --max_timestep 800", "--max_timestep"),
        (dreambooth("lora_sdxl") + " --use_dora --lora_dropout 0.1", "--lora_dropout"),
        (f"{LORA} --optimizer_type Prodigy --network_args loraplus_lr_ratio=4", "network_args.loraplus_lr_ratio"),
        (f"{LORA} --network_args loraplus_unet_lr_ratio=4", "network_args.loraplus_unet_lr_ratio"),
        (f"{LORA} --lr_scheduler cosine_with_min_lr --lr_scheduler_num_cycles 2", "--lr_scheduler_num_cycles"),
    ],
)
def test_unsupported_settings_are_named(source, name):
    assert named(imported(source), Status.UNSUPPORTED) == {name}


@pytest.mark.parametrize(
    ("source", "present", "absent"),
    [
        (f"{FLUX} --ae ae.sft", ["guidance_scale is 3.5", "sigma squared"], []),
        (PLAIN_FLUX, ["split_qkv"], ["model.parts", "guidance", "sigma squared"]),
        (f"{SD3} --weighting_scheme sigma_sqrt", [], ["sigma squared", "weighting_scheme"]),
        (dreambooth("sd3"), ["max_sequence_length is 77", "sigma squared"], []),
        (dreambooth("lora_flux2_klein"), ["9, 18 and 27"], ["guidance"]),
        (dreambooth("lora_flux2_klein") + " --text_encoder_out_layers 9 18 27", [], ["9, 18 and 27"]),
        (dreambooth("lora_krea2"), ["img_in"], []),
    ],
)
def test_a_scripts_defaults_that_tinct_lacks_are_noted(source, present, absent):
    warnings = " ".join(" ".join(imported(source).warnings()).split())
    assert [words for words in present + absent if words in warnings] == present


LAYERS = [
    "unet.down_blocks.0.attentions.0.proj_in",
    "unet.down_blocks.0.resnets.0.time_emb_proj",
    "text_encoder.encoder.layers.0.mlp.fc1",
    "text_encoder.encoder.layers.0.self_attn.q_proj",
    "transformer.transformer_blocks.1.attn.to_k",
    "transformer.transformer_blocks.12.attn.to_k",
    "transformer.transformer_blocks.1.norm1.linear",
    "transformer.single_transformer_blocks.1.attn.to_k",
]


@pytest.mark.parametrize(
    ("source", "among", "expected"),
    [
        (LORA, "unet", [0, 2, 3]),
        (f"{LYCORIS} conv_dim=0", "unet", [0, 1, 2, 3]),
        (FLUX, "transformer", [2, 3, 4, 5, 6, 7]),
        (f"{FLUX} --network_args train_blocks=double", "transformer", [2, 3, 4, 5, 6]),
        (dreambooth("lora_flux") + " --train_text_encoder", "transformer", [3, 4, 5, 7]),
        (dreambooth("lora_sd3") + " --lora_layers attn.to_k --lora_blocks 1,2", "transformer", [4]),
    ],
)
def test_the_same_layers_are_adapted(source, among, expected):
    pattern = re.compile(imported(source).job.method.targets)
    adapted = [at for at, name in enumerate(LAYERS) if name.startswith((among, "text")) and pattern.search(name)]
    assert adapted == expected


def test_epochs_become_steps_where_the_pictures_can_be_counted(tmp_path):
    for name in ("10_sks dog/a.png", "10_sks dog/b.JPG", "10_sks dog/a.txt", "5_sks pup/c.webp"):
        (tmp_path / "img" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "img" / name).touch()
    gui = GUI_LORA | {"lr_scheduler": "cosine", "lr_warmup": 20, "save_every_n_epochs": 2}
    assert_options(imported(gui, tmp_path), {"epochs": 3, "warmup_steps": 15, "checkpoint_every": 50})
    assert_options(imported(f"{DREAMBOOTH} --num_train_epochs 8", tmp_path), {"steps": 8})
    prior = f"{DREAMBOOTH} --with_prior_preservation --class_prompt dog --class_data_dir"
    assert imported(f"{prior} img", tmp_path).job.prior.path == "img"
    assert imported(f"{prior} not-yet", tmp_path).job.prior.path is None


def test_a_data_set_file_alone_inherits_and_says_what_to_fill_in():
    result = imported(DATASET)
    first, second = result.job.data
    assert (first.path, first.prompt, first.repeats, first.resolution) == ("dogs/rex", "sks dog", 10, 512)
    assert (first.shuffle_tags, first.keep_tags, second.shuffle_tags, second.keep_tags) == (True, 2, False, 1)
    assert (second.repeats, second.resolution) == (1, 768)
    assert_options(result, {"prior.path": "class", "images": 1, "batch_size": 2, "base": "FILL IN", "rank": 16})
    assert named(result, Status.UNSUPPORTED) == {"datasets[1].batch_size", "datasets[1].subsets[0].color_aug"}
    assert result.to_do[-1].startswith("model.base")


def test_named_files_are_followed_and_the_command_wins(tmp_path):
    files = {
        "run.toml": "network_dim = 8\nnetwork_alpha = 4\ndataset_config = 'C:\\x\\set.toml'\n"
        "sample_prompts = 'p.json'\nsample_every_n_steps = 9",
        "set.toml": DATASET,
        "p.json": '[{"prompt": "a dog", "scale": 3}]',
    }
    command = "python train_network.py --config_file run --network_dim 64"
    assert imported(command).job.method.alpha == 1
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for result in (imported(command, tmp_path), imported(command, **files)):
        assert_options(result, {"rank": 64, "alpha": 4, "data[1].path": "10_more", "samples.guidance": 3})


def test_the_concepts_of_shivams_fork_become_sources():
    concepts = [{"instance_prompt": name, "instance_data_dir": name, "class_prompt": f"a {name}"} for name in "xy"]
    command = f"{DREAMBOOTH} --concepts_list c.json --with_prior_preservation"
    result = imported(command, **{"c.json": json.dumps(concepts)})
    assert [(source.path, source.prompt) for source in result.job.data] == [("x", "x"), ("y", "y")]
    assert (result.job.prior.prompt, named(result, Status.UNSUPPORTED)) == ("a x", {"concepts[1].class_prompt"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{LORA} --optimizer_type DAdaptAdam --lr_scheduler inverse_sqrt", "(?s)DAdaptAdam.*schedule inverse_sqrt"),
        (f"{LORA} --lr_scheduler_type CosineAnnealingLR", "schedule CosineAnnealingLR"),
        (f"{LORA} --optimizer_type Adafactor", "relative_step"),
        (f"{LORA} --optimizer_type Adafactor --optimizer_args relative_step=False warmup_init=True", "relative_step"),
        (f"{LORA} --network_module lycoris.kohya --network_args algo=glora", "method GLoRA"),
        (GUI_LORA | {"LoRA_type": "LyCORIS/iA3"}, "LoRA_type: .*method LyCORIS/iA3"),
        (GUI_LORA | {"text_encoder_lr": 1e-4, "unet_lr": 0}, "without the UNet"),
        (GUI_LORA | {"lumina_checkbox": True}, "family Lumina"),
        (f"{FLUX} --model_type chroma", "family Chroma"),
        (dreambooth("lora_flux2"), "family FLUX.2 dev"),
        (GUI | {"num_vectors_per_token": 2}, "textual inversion"),
        ("network_dim = 4\nae = 'a'\ngemma2 = 'g'", "family Lumina"),
        ("python train_controlnet.py --seed 1", "train_controlnet.py: Tinct lacks this script"),
        (f"{LORA} --network_dim many", "--network_dim: must be a number"),
        (f"{LORA} --network_dim 5000", "--network_dim: does not fit method.rank"),
        (f"{LORA} --clip_skip 0", "--clip_skip: does not fit model.clip_skip"),
        (f"{LORA} --max_timestep 0", "--max_timestep: does not fit train.max_timestep"),
        (f"{LORA} --network_args loraplus_lr_ratio=0", "loraplus_lr_ratio: must be above 0"),
        (f"{LORA} --loss_type huber --huber_schedule constant --huber_scale 0", "--huber_scale: must be above 0"),
        (dreambooth("lora_flux") + " --lora_alpha 0", "--lora_alpha: must be above 0"),
        ("python train_text_to_image.py --snr_gamma 0", "--snr_gamma: must be above 0"),
        (f"{LORA} --vae", "--vae: needs one value"),
        (f"{DREAMBOOTH} --instance_prompt a dog", "--instance_prompt: .*in quotes"),
        (f'{DREAMBOOTH} --instance_prompt "a dog', "never closed"),
        (f"{LORA} --xformers \u2014flip_aug", "is not written as --name"),
        (f"{LORA} --output_name a; --flip_aug", "belong to no command"),
        (f"{LORA}\n{FULL}", "2 training commands"),
        ('{"seed": 1,}', "not valid JSON"),
        ('vae = "C:\\Users\\me"', "write / for each"),
        ('[model]\nbase = "a/b"\n[[data]]\npath = "x"', "is a job for Tinct already"),
        ("[[datasets]]\nresolution = 512", r"datasets\[0\].subsets: "),
        ("", "is not a kohya_ss JSON file"),
    ],
)
def test_refusals_name_the_cause(source, message):
    with pytest.raises(Refusal, match=message):
        imported(source)


def test_a_data_set_file_that_is_named_as_the_config_is_read_once():
    result = imported(f"{LORA} --config_file set.toml", **{"set.toml": DATASET})
    assert named(result, Status.UNKNOWN) == {"datasets"}
