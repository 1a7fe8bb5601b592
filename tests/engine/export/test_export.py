"""The exported file: its keys, metadata and model card, and the verification that must catch a wrong one."""

import json
import shutil
from itertools import product

import pytest
import torch
from diffusers import DiffusionPipeline, UNet2DConditionModel
from huggingface_hub import ModelCard
from safetensors import safe_open
from safetensors.torch import load_file

from tests.engine.export.support import tamper, verify_again
from tests.engine.weights import CPU, adapter
from tests.support import cases
from tinct_core.engine.export import verification
from tinct_core.engine.export.probe import Probe
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.families.sdxl.engine import StableDiffusionXL
from tinct_core.runs.model_files import describe
from tinct_core.runs.run import ExportRecord, Report, Run
from tinct_core.system.errors import Failure


@pytest.mark.parametrize(
    ("family", "layers", "metadata"),
    [
        (
            "sd15",
            [
                "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q",
                "lora_unet_mid_block_attentions_0_transformer_blocks_0_ff_net_0_proj",
                "lora_te_text_model_encoder_layers_0_self_attn_q_proj",
            ],
            {"ss_base_model_version": "sd_v1", "ss_v2": "False", "modelspec.architecture": "stable-diffusion-v1/lora"},
        ),
        (
            "sd2",
            ["lora_unet_up_blocks_1_attentions_1_transformer_blocks_0_attn2_to_out_0"],
            {"ss_v2": "True", "modelspec.prediction_type": "v"},
        ),
        (
            "sdxl",
            [
                "lora_unet_input_blocks_3_1_transformer_blocks_0_attn2_to_k",
                "lora_unet_middle_block_1_transformer_blocks_0_ff_net_2",
                "lora_te1_text_model_encoder_layers_0_mlp_fc1",
                "lora_te2_text_model_encoder_layers_1_self_attn_out_proj",
            ],
            {"ss_base_model_version": "sdxl_base_v1-0", "modelspec.architecture": "stable-diffusion-xl-v1-base/lora"},
        ),
    ],
)
def test_the_file_has_the_keys_and_metadata_that_comfyui_and_a1111_read(train, family, layers, metadata):
    run = train(family, name="my toy", method={"rank": 8, "alpha": 2, "text_encoder": True}, output={"captions": True})
    tensors = adapter(run)
    for layer in layers:
        assert tensors[f"{layer}.alpha"] == 2
        assert tensors[f"{layer}.lora_down.weight"].shape[0] == tensors[f"{layer}.lora_up.weight"].shape[1] == 8
        assert tensors[f"{layer}.lora_up.weight"].dtype == torch.float16
    with safe_open(run.output / "my toy.safetensors", "pt") as file:
        stored = file.metadata()
    assert stored.items() >= {**metadata, "ss_output_name": "my toy", "modelspec.resolution": "64x64"}.items()
    assert {f"modelspec.{key}" for key in ("sai_model_spec", "implementation", "title")} <= set(stored)
    assert json.loads(stored["ss_tag_frequency"])["data"]["sks toy"] == 5
    assert str(run.path.parent.parent) not in json.dumps(stored)


@pytest.mark.parametrize(
    ("block", "sgm"),
    [
        ("down_blocks.1.attentions.0", "input_blocks_4_1"),
        ("down_blocks.1.attentions.1", "input_blocks_5_1"),
        ("down_blocks.2.attentions.0", "input_blocks_7_1"),
        ("mid_block.attentions.0", "middle_block_1"),
        ("up_blocks.0.attentions.0", "output_blocks_0_1"),
        ("up_blocks.1.attentions.2", "output_blocks_5_1"),
    ],
)
def test_sdxl_keys_at_the_real_depth(block, sgm):
    with torch.device("meta"):
        pipeline = type("Pipeline", (), {"unet": UNet2DConditionModel(layers_per_block=2)})
    key = StableDiffusionXL(pipeline, None).adapter_key("unet", f"{block}.transformer_blocks.9.attn1.to_q")
    assert key == f"lora_unet_{sgm}_transformer_blocks_9_attn1_to_q"


TAMPERINGS = {
    "keys that nothing loads": (lambda key, value: (key.replace("lora_unet_", "lora_net_"), value), "keys are missing"),
    "keys that only diffusers loads": (lambda key, value: (key.replace("te_text_model_", "te_"), value), "ComfyUI"),
    "alpha equal to rank": (lambda key, value: (key, value * 4 if key.endswith("alpha") else value), "prediction is"),
    "alpha a tenth off": (lambda key, value: (key, value * 1.1 if key.endswith("alpha") else value), "prediction is"),
    "nothing learned": (lambda key, value: (key, value * 0 if "lora_up" in key else value), "prediction is"),
    "no text encoder": (lambda key, value: None if "lora_te" in key else (key, value), "prompt_embeds is"),
    "NaN": (lambda key, value: (key, value * torch.nan if "mid_block" in key else value), "NaN"),
}


@pytest.mark.parametrize("tampering", TAMPERINGS)
def test_the_verifier_fails_a_wrong_adapter(reference, tmp_path, tampering):
    right = reference({"method": {"rank": 8, "alpha": 2, "text_encoder": True}})
    run = Run(shutil.copytree(right.path, tmp_path / "copy"))
    change, complaint = TAMPERINGS[tampering]
    tamper(run.output / "model.safetensors", change)
    assert complaint in " ".join(verify_again(run).problems)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    cases(
        product(["lora", "full"], [torch.bfloat16, torch.float16]),
        lambda kind, dtype: (kind == "lora") == (dtype == torch.float16),
    ),
)
def test_the_verifier_tells_right_from_wrong_on_a_base_in_half_precision_too(train, bases, tmp_path, kind, dtype):
    DiffusionPipeline.from_pretrained(bases("sd15"), dtype=dtype).save_pretrained(tmp_path / "half")
    run = train(model={"base": str(tmp_path / "half")}, method={"kind": kind, "text_encoder": kind == "lora"})
    assert run.read(Report).verification.error < 1e-4
    if kind == "lora":
        tamper(run.output / "model.safetensors", TAMPERINGS["alpha equal to rank"][0])
    else:
        file = "unet/diffusion_pytorch_model.safetensors"
        (run.output / "model" / file).write_bytes((bases("sd15") / file).read_bytes())
    assert "prediction is" in " ".join(verify_again(run).problems)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_run_with_no_gradient_fails_although_weight_decay_moved_it(train, monkeypatch, kind):
    forward = TrainingModule.forward
    monkeypatch.setattr(TrainingModule, "forward", lambda self, batch: forward(self, batch) * 0)
    with pytest.raises(Failure, match="unet never had a gradient"):
        train(method={"kind": kind}, train={"weight_decay": 0.9})


def test_an_update_that_the_output_format_rounds_away_fails_and_the_file_stays(train):
    with pytest.raises(Failure, match="predicts just what the base does") as raised:
        train(train={"learning_rate": 1e-12})
    run = train.run
    assert (run.read(Report).verified, raised.value.kind) == (False, "no_effect")
    assert (run.output / "model.safetensors").exists()
    assert "**Not verified:**" in (run.output / "README.md").read_text()
    (run.output / "README.md").write_text("**Verified.** Or so says an edited card.")
    assert describe(run, run.output).check == "failed"


def test_an_export_is_verified_by_its_hidden_record_and_an_old_one_by_its_card(train):
    run = train()
    card, record = run.output / "README.md", run.output / ExportRecord.FILE
    assert [file.path for file in run.artifacts(("output",))] == ["output/README.md", "output/model.safetensors"]
    card.write_text("A user's own words.")
    assert describe(run, run.output).check == "verified"
    record.write_text("{")
    assert describe(run, run.output).check == "failed"
    record.unlink()
    for verdict, expected in (("**Verified.** Loaded by diffusers", "verified"), ("**Not verified:** NaN", "failed")):
        card.write_text(f"# model\n\n{verdict}\n")
        assert describe(run, run.output).check == expected


def test_users_text_stays_text_in_the_card(train):
    name = "a; b 'c' <img src=x> [d](e)"
    run = train(name=name, samples={"prompts": ["```'); exit('"], "steps": 1, "every": 100}, output={"captions": True})
    card = ModelCard.load(run.output / "README.md")
    assert card.data.tags == ["text-to-image", "tinct", "lora"]
    assert r"# a; b 'c' \<img src=x\> \[d\](e)" in card.text
    code = "\n".join(line[4:] for line in card.text.splitlines() if line.startswith("    "))
    constants = compile(code, "card", "exec").co_consts
    assert {f"{name}.safetensors", "```'); exit('"} <= set(constants)


def test_by_default_a_model_that_fp16_would_blur_is_exported_in_fp32(train):
    def formats(run):
        tensors = load_file(run.output / "model.safetensors").values()
        return {tensor.dtype for tensor in tensors if tensor.ndim and tensor.is_floating_point()}

    assert formats(train()) == {torch.float16}
    run = train(method={"kind": "full"}, train={"learning_rate": 3e-7})
    assert (formats(run), run.read(Report).verification.rounding) == ({torch.float32}, 0)
    assert run.written_job().output.dtype == "auto"


def test_heavy_rounding_is_stated_and_exporting_again_in_fp32_ends_it(train):
    job = {"into": "run", "method": {"kind": "full"}, "train": {"learning_rate": 2e-6}}
    run = train(**job, output={"dtype": "bf16"})
    assert all("Rounding to output.dtype" in file.read_text() for file in (run.output / "README.md", run.log_file))
    run = train(**job, output={"dtype": "fp32"})
    assert run.read(Report).verification.rounding == 0
    assert "Rounding" not in (run.output / "README.md").read_text()


def test_a_gpu_too_small_for_the_verifier_does_not_fail_a_good_file(train, monkeypatch):
    def on_a_small_gpu(exported, *arguments):
        if exported.device != CPU:
            raise torch.OutOfMemoryError
        return Probe(exported, *arguments)

    monkeypatch.setattr(verification, "Probe", on_a_small_gpu)
    run = train(hardware={"precision": "bf16"})  # This makes its device differ from the one that is fallen back on.
    assert run.read(Report).verified
    assert "verified on the CPU" in run.log_file.read_text()
