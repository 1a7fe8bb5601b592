"""Continuing from a LoRA file, and training through a frozen one."""

import json
import re
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file

from tests.engine.loras import PEFT, change_in, changes, layer_weights, on_every_layer, random_lora
from tests.engine.weights import adapter, column, identical, training_module_of, weights
from tests.support import small_job, usually
from tinct_core.config.job_file import parse_job
from tinct_core.engine.tasks.demo_base import TEXT_WIDTH
from tinct_core.families.catalog import FAMILIES
from tinct_core.runs.run import Run
from tinct_core.submission.access import FileAccess
from tinct_core.submission.prepare import prepare_job
from tinct_core.system.errors import Refusal
from tinct_core.system.files import sha256

BARELY = {"learning_rate": 1e-7}


@pytest.mark.parametrize("family", usually(["sdxl", "sd3"], "sdxl"))
def test_a_run_starts_where_its_own_earlier_export_ended(train, family):
    method = {"rank": 4, "alpha": 1, "text_encoder": True}
    first = train(family, method=method, output={"dtype": "fp32"}, train={"learning_rate": 1e-2})
    second = train(family, method={"start_from": str(first.output / "model.safetensors")})
    assert (second.job.method.rank, second.job.method.text_encoder) == (4, True)
    ended = training_module_of(first)
    ended.use_weights(weights(first).items())
    torch.testing.assert_close(changes(training_module_of(second)), changes(ended))


@pytest.mark.parametrize("family", usually(FAMILIES, "sdxl", "sd3", "flux1"))
def test_a_lora_on_every_layer_keeps_its_strength_on_the_way_in_and_out(train, bases, tmp_path, family):
    """Its ranks and alphas differ from layer to layer, and some of its layers never reach the prediction."""
    entry, stock = FAMILIES[family], DiffusionPipeline.from_pretrained(bases(family))
    parts = (entry.denoiser, *entry.trainable_encoders)
    weights = {
        f"{part}.{name}": weight for part in parts for name, weight in layer_weights(getattr(stock, part)).items()
    }
    weights = {
        name: weight for name, weight in weights.items() if not re.search(entry.unexportable_layers or "^$", name)
    }
    file = random_lora(tmp_path / "a.safetensors", on_every_layer(weights, str))
    run = train(family, method={"start_from": file}, train={"steps": 1} | BARELY, output={"dtype": "fp32"})
    stock.load_lora_weights(run.output, weight_name="model.safetensors")
    loaded = {f"{part}.{name}": change for part in parts for name, change in changes(getattr(stock, part)).items()}
    tensors = load_file(file)
    torch.testing.assert_close(loaded, {name: change_in(tensors, name) for name in weights}, atol=1e-5, rtol=0)


def test_a_fused_layer_is_exported_split_and_the_job_adds_layers_of_its_own_rank(train, bases, tmp_path):
    key, clip = "lora_unet_single_blocks_0_linear1", "lora_te1_text_model_encoder_layers_0_self_attn_q_proj"
    layers = {key: ((2, 32), 7 * 32, 1), clip: ((2, TEXT_WIDTH), TEXT_WIDTH, 1)}
    layers["lora_unet_final_layer_linear"] = ((2, 32), 24, 1)  # diffusers' `proj_out`, as in each single block.
    file = random_lora(tmp_path / "a.safetensors", layers)
    method = {"start_from": file, "rank": 8, "targets": "attention", "rank_stabilized": True}
    exported = adapter(train("flux1", method=method, train={"steps": 1} | BARELY, output={"dtype": "fp32"}))
    block = "transformer.single_transformer_blocks.0"
    pieces = [
        change_in(exported, f"{block}.{name}", PEFT) for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ]
    torch.testing.assert_close(torch.cat(pieces), change_in(load_file(file), key), atol=1e-5, rtol=0)
    assert len(exported["transformer.transformer_blocks.0.attn.to_q.lora_A.weight"]) == 8
    assert f"{block}.proj_out.lora_A.weight" not in exported
    [row] = [line for line in (train.run.output / "README.md").read_text().splitlines() if "stabilized" in line]
    assert row.startswith("| New layers")


def test_one_alpha_for_several_ranks_is_exported_and_a_bundled_embedding_is_named(
    train, bases, photos, settings, tmp_path
):
    block, clip = "lora_unet_middle_block", "lora_te2_text_model_encoder_layers_0_self_attn"
    layers = {
        f"{block}_1_transformer_blocks_0_attn1_to_q": ((8, 32), 32, 4),
        f"{block}_0_in_layers_2": ((2, 32, 3, 3), 32, 4),
        f"{clip}_q_proj": ((2, TEXT_WIDTH), TEXT_WIDTH, 4),
    }
    file = random_lora(tmp_path / "a.safetensors", layers, extra={"bundle_emb.dog.clip_l": torch.ones(1, TEXT_WIDTH)})
    job = {"method": {"start_from": file, "rank": 4}, "train": {"steps": 1} | BARELY, "output": {"dtype": "fp32"}}
    plan = prepare_job(parse_job(small_job(bases("sdxl"), photos, **job)), FileAccess(settings, submitted=False))
    assert any("also holds embeddings (dog)" in warning for warning in plan.warnings)
    exported, stored = adapter(train("sdxl", **job)), load_file(file)
    for key in layers:
        torch.testing.assert_close(change_in(exported, key), change_in(stored, key), atol=1e-5, rtol=0)


def save_with_peft(base, part, folder):
    denoiser = getattr(DiffusionPipeline.from_pretrained(base), part)
    config = LoraConfig(r=4, lora_alpha=16, target_modules=["to_k", "to_out.0"], init_lora_weights=False)
    get_peft_model(denoiser, config).save_pretrained(folder)
    return changes(denoiser)


@pytest.mark.export(False)
def test_the_run_keeps_its_own_copy_of_the_file_and_of_pefts_alpha(train, bases, tmp_path):
    expected = save_with_peft(bases("sd15"), "unet", tmp_path / "peft")
    method = {"start_from": str(tmp_path / "peft")}
    unbroken = train(method=method)
    train(into="resumed", method=method, train={"steps": 1})
    shutil.rmtree(tmp_path / "peft")
    resumed = train(into="resumed", method=method)
    assert identical(weights(resumed), weights(unbroken))
    torch.testing.assert_close(changes(training_module_of(resumed).unet), expected)


@pytest.mark.export(False)
def test_a_stored_run_keeps_the_scale_that_it_was_trained_with(train, bases, tmp_path):
    """Runs of format 2 did not read `adapter_config.json`, nor `use_rslora`."""
    pipeline = DiffusionPipeline.from_pretrained(bases("sd15"))
    config = LoraConfig(r=16, lora_alpha=16, use_rslora=True, target_modules=["to_k"], init_lora_weights=False)
    pipeline.unet.add_adapter(config)
    layers = get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights(tmp_path, unet_lora_layers=layers, unet_lora_adapter_metadata=config.to_dict())
    run = train(method={"start_from": str(tmp_path / "pytorch_lora_weights.safetensors")}, train={"steps": 1})
    torch.testing.assert_close(changes(training_module_of(run).unet), expected := changes(pipeline.unet))
    run.manifest_file.write_text(json.dumps(json.loads(run.manifest_file.read_text()) | {"format": 2}))
    then = {name: change / 4 for name, change in expected.items()}
    torch.testing.assert_close(changes(training_module_of(Run(run.path)).unet), then)


@pytest.mark.parametrize(
    ("key", "options", "cause"),
    [
        ("lora_unet_double_blocks_0_img_attn_qkv", {}, "fits no layer of the base"),
        ("lora_te_text_model_encoder_layers_0_self_attn_q_proj", {"text_encoder": False}, "would be lost"),
    ],
)
def test_a_file_that_cannot_be_continued_is_refused_before_there_is_a_run(train, tmp_path, key, options, cause):
    file = random_lora(tmp_path / "a.safetensors", {key: ((2, TEXT_WIDTH), TEXT_WIDTH, 1)})
    with pytest.raises(Refusal, match=cause):
        train(into="run", method={"start_from": file, **options})
    assert not (tmp_path / "run").exists()


@pytest.mark.export(False)
def test_a_training_adapter_acts_at_pefts_scale_on_any_layer(train, bases, tmp_path):
    pipeline = DiffusionPipeline.from_pretrained(bases("sd3"))
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["pos_embed.proj", "to_v"], init_lora_weights=False)
    (adapted := get_peft_model(pipeline.transformer, config)).save_pretrained(tmp_path / "peft")
    adapted.merge_and_unload()
    pipeline.save_pretrained(tmp_path / "merged")
    through = train("sd3", model={"training_adapter": str(tmp_path / "peft")})
    expected = train("sd3", model={"base": str(tmp_path / "merged")})
    assert column(through, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-4)


def test_a_training_adapter_shapes_training_and_is_in_no_preview_or_export(train, tmp_path, hub):
    layers = {
        "diffusion_model.layers.0.attention.to_v": ((2, 32), 32, None),
        "diffusion_model.layers.0.feed_forward.w3": ((2, 32), 85, None),
    }
    hub.repositories["ostris/zimage_turbo_training_adapter"] = tmp_path
    file = random_lora(tmp_path / "zimage_turbo_training_adapter_v2.safetensors", layers, PEFT)
    job = {"method": {"targets": "attention"}, "samples": {"prompts": ["a"]}}
    through = train("z-image-turbo", **job, hardware={"gradient_checkpointing": True})
    plain = train("z-image-turbo", **job, model={"training_adapter": "none"})
    assert (through.job.samples.steps, through.job.samples.guidance) == (8, 0)
    assert sha256(through.samples / "step-000000-00.png") == sha256(plain.samples / "step-000000-00.png")
    assert adapter(through).keys() == adapter(plain).keys()

    merged = DiffusionPipeline.from_pretrained(plain.job.model.base)
    merged.load_lora_weights(file)
    merged.fuse_lora()
    merged.unload_lora_weights()
    merged.save_pretrained(tmp_path / "merged")
    expected = train("z-image-turbo", **job, model={"base": str(tmp_path / "merged")})
    assert column(through, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-4)
    assert column(through, "grad_norm") != pytest.approx(column(plain, "grad_norm"), rel=1e-2)
