"""What imported settings mean."""

import json
import tomllib

import pytest

from tests.founding import COMMANDS
from tinct_core.errors import Refusal
from tinct_core.importers.convert import import_job
from tinct_core.importers.ledger import Fate
from tinct_core.jobfile import parse_job
from tinct_core.recipe import options_of

LORA = "python train_network.py --pretrained_model_name_or_path a/b --train_data_dir img --resolution 512"
FULL = LORA.replace("train_network", "train_db")
DREAMBOOTH = "python train_dreambooth.py --pretrained_model_name_or_path a/b --instance_data_dir img"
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


def named(result, fate):
    return {outcome.name for outcome in result.outcomes if outcome.fate is fate}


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
    assert named(result, Fate.LOST) | named(result, Fate.UNKNOWN) == set()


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
        ('[a]\nnetwork_dim = 8\n[b]\nresolution = "640,640"\n', {"rank": 8, "alpha": 1, "resolution": 640}),
    ],
)
def test_the_job_means_the_same(source, expected):
    result = imported(source)
    assert_options(result, expected)
    assert named(result, Fate.UNKNOWN) == set()


def test_each_kind_of_fate_is_listed():
    extra = "--xformers --color_aug --min_timestep 0 --huber_c 0.3 --shiny 3 --optimizer_args betas=0.9,0.99"
    result = imported(f"{LORA} {extra} --multires_noise_iterations 6 --multires_noise_discount 0.3")
    assert named(result, Fate.HANDLED) == {"--xformers"}
    assert named(result, Fate.NO_EFFECT) == {"--min_timestep", "--huber_c"}
    assert named(result, Fate.UNKNOWN) == {"--shiny"}
    lost = {"--color_aug", "optimizer_args.betas", "--multires_noise_iterations", "--multires_noise_discount"}
    assert named(result, Fate.LOST) == lost
    assert all(name in "\n".join(result.warnings()) for name in (*lost, "--shiny"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (f"{DREAMBOOTH} --adam_beta1 0", "--adam_beta1"),
        (f"{DREAMBOOTH} --push_to_hub", "--push_to_hub"),
        (f"{DREAMBOOTH} --concepts_list gone.json", "--concepts_list"),
        (f"{LORA} --dataset_config gone.toml", "--dataset_config"),
        (f"{LORA} --config_file gone", "--config_file"),
        (f"{LORA} --sample_prompts gone.txt --sample_at_first", "--sample_prompts"),
        (f"{LORA} --resolution 512,768", "--resolution"),
        (f"{FULL} --use_8bit_adam --deepspeed", "--deepspeed"),
        (f"{FULL} --stop_text_encoder_training 100", "--stop_text_encoder_training"),
        (launch("--multi_gpu", LORA), "--multi_gpu"),
        (GUI_LORA | {"lr_scheduler": "cosine", "lr_warmup": 10}, "lr_warmup"),
        (GUI_LORA | {"rank_dropout": 0.1}, "rank_dropout"),
    ],
)
def test_what_cannot_be_carried_is_named(source, name):
    assert named(imported(source), Fate.LOST) == {name}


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
    assert named(result, Fate.LOST) == {"datasets[1].batch_size", "datasets[1].subsets[0].color_aug"}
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
    assert (result.job.prior.prompt, named(result, Fate.LOST)) == ("a x", {"concepts[1].class_prompt"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{LORA} --optimizer_type DAdaptAdam --lr_scheduler inverse_sqrt", "(?s)DAdaptAdam.*schedule inverse_sqrt"),
        (f"{LORA} --lr_scheduler_type CosineAnnealingLR", "schedule CosineAnnealingLR"),
        (f"{LORA} --network_args conv_dim=4", "network_args.conv_dim: .*method LoCon"),
        (f"{LORA} --network_module lycoris.kohya --network_args algo=glora", "method GLoRA"),
        (DREAMBOOTH.replace(".py", "_lora_sdxl.py") + " --use_dora", "method DoRA"),
        (GUI_LORA | {"LoRA_type": "LyCORIS/LoKr"}, "LoRA_type: .*method LoKr"),
        (GUI_LORA | {"text_encoder_lr": 1e-4, "unet_lr": 0}, "without the UNet"),
        (GUI_LORA | {"flux1_checkbox": True}, "family FLUX.1"),
        (GUI | {"num_vectors_per_token": 2}, "textual inversion"),
        ("network_dim = 4\nclip_g = 'g.safetensors'", "family SD3"),
        ("python train_controlnet.py --seed 1", "train_controlnet.py: Tinct lacks this script"),
        (f"{LORA} --network_dim many", "--network_dim: must be a number"),
        (f"{LORA} --network_dim 5000", "--network_dim: does not fit method.rank"),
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
