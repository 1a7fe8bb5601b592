"""Continuing from a LoRA file, and training through a frozen one."""

import pytest
import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tests.engine.weights import adapter, column, identical, trainee_of, weights
from tinct_core.engine.adapters.kinds import adapter_layers
from tinct_core.errors import Refusal
from tinct_core.files import sha256

ATTENTION = "lora_unet_mid_block_attentions_0"


def random_lora(path, layers, names=("lora_down", "lora_up")):
    """`layers` has the shape of `down`, the outputs and the alpha, by key."""
    torch.manual_seed(0)
    tensors = {}
    for key, (down, outputs, alpha) in layers.items():
        tensors[f"{key}.{names[0]}.weight"] = torch.randn(down) / 4
        tensors[f"{key}.{names[1]}.weight"] = torch.randn(outputs, down[0], *[1] * (len(down) - 2)) / 4
        tensors |= {f"{key}.alpha": torch.tensor(alpha, dtype=torch.bfloat16)} if alpha else {}
    save_file(tensors, path)
    return str(path)


def changes(model):
    """What each layer's adapter adds to its weight, where that is anything."""
    found = {name: layer.get_delta_weight(next(iter(layer.r))).detach() for name, layer in adapter_layers(model)}
    return {name: change for name, change in found.items() if change.any()}


@pytest.mark.parametrize("family", ["sdxl", "sd3"])
def test_a_run_starts_where_its_own_earlier_export_ended(train, family):
    method = {"rank": 4, "alpha": 1, "text_encoder": True}
    first = train(family, method=method, output={"dtype": "fp32"}, train={"learning_rate": 1e-2})
    second = train(family, method={"start_from": str(first.output / "model.safetensors")})
    assert (second.job.method.rank, second.job.method.text_encoder) == (4, True)
    ended = trainee_of(first)
    ended.use_weights(weights(first).items())
    torch.testing.assert_close(changes(trainee_of(second)), changes(ended))


def test_mixed_ranks_and_alphas_keep_their_strength_on_the_way_in_and_out(train, bases, tmp_path):
    layers = {
        f"{ATTENTION}_transformer_blocks_0_attn1_to_q": ((16, 32), 32, 16),
        f"{ATTENTION}_transformer_blocks_0_attn1_to_v": ((64, 32), 32, 64),
        f"{ATTENTION}_proj_in": ((2, 32, 1, 1), 32, 1),
        "lora_unet_mid_block_resnets_0_conv1": ((4, 32, 3, 3), 32, 8),
    }
    file = random_lora(tmp_path / "kohya.safetensors", layers)
    stored = load_file(file)
    run = train(method={"start_from": file, "rank": 8}, train={"learning_rate": 1e-7}, output={"dtype": "fp32"})
    stock = DiffusionPipeline.from_pretrained(bases("sd15"))
    stock.load_lora_weights(run.output, weight_name="model.safetensors")
    loaded = {f"lora_unet_{name.replace('.', '_')}": change for name, change in changes(stock.unet).items()}
    for key, (down, _, alpha) in layers.items():
        expected = stored[f"{key}.lora_up.weight"].flatten(1) @ stored[f"{key}.lora_down.weight"].flatten(1)
        torch.testing.assert_close(loaded[key].flatten(1), expected * alpha / down[0], atol=1e-4, rtol=0)
    assert len(adapter(run)[f"{ATTENTION}_transformer_blocks_0_attn1_to_k.lora_down.weight"]) == 8


def test_a_lora_from_diffusers_scripts_is_read_with_its_alpha(train, bases, tmp_path):
    pipeline = DiffusionPipeline.from_pretrained(bases("sdxl"))
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["to_k", "to_out.0"], init_lora_weights=False)
    pipeline.unet.add_adapter(config)
    layers = get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights(tmp_path, unet_lora_layers=layers, unet_lora_adapter_metadata=config.to_dict())
    run = train("sdxl", method={"start_from": str(tmp_path / "pytorch_lora_weights.safetensors")})
    torch.testing.assert_close(changes(trainee_of(run).unet), changes(pipeline.unet))


def test_a_fused_layer_in_the_original_layout_is_split(train, tmp_path):
    layers = {"diffusion_model.double_blocks.0.img_attn.qkv": ((2, 32), 96, None)}
    file = random_lora(tmp_path / "a.safetensors", layers, ("lora_A", "lora_B"))
    down, up = (tensor for _, tensor in sorted(load_file(file).items()))
    run = train("flux2-klein", method={"start_from": file})
    found = changes(trainee_of(run))
    torch.testing.assert_close(
        torch.cat([found[f"transformer.transformer_blocks.0.attn.to_{x}"] for x in "qkv"]), up @ down
    )


def test_the_run_keeps_its_own_copy_of_the_file(train, tmp_path):
    method = {"start_from": random_lora(tmp_path / "a.safetensors", {f"{ATTENTION}_proj_in": ((2, 32, 1, 1), 32, 1)})}
    unbroken = train(method=method)
    train(into="resumed", method=method, train={"steps": 1})
    (tmp_path / "a.safetensors").unlink()
    assert identical(weights(train(into="resumed", method=method)), weights(unbroken))


@pytest.mark.parametrize(
    ("layers", "options", "cause"),
    [
        ({f"{ATTENTION}_proj_in": ((2, 48, 1, 1), 32, 1)}, {}, "does not fit the base's unet.mid_block"),
        ({"lora_unet_double_blocks_0_img_attn_qkv": ((2, 32), 96, 1)}, {}, "fits no layer of the base"),
        ({"lora_te2_text_model_encoder_layers_0_mlp_fc1": ((2, 32), 64, 1)}, {}, "adapts a text_encoder_2"),
        ({"lora_te_text_model_encoder_layers_0_mlp_fc1": ((2, 32), 64, 1)}, {"text_encoder": False}, "would be lost"),
        ({"lora_unet_a.hada_w1_a": ((2, 32), 64, 1)}, {}, "is a LoHa"),
        ({}, {}, "is not a LoRA"),
    ],
)
def test_a_file_that_cannot_be_continued_is_refused_before_anything_is_encoded(
    train, tmp_path, settings, layers, options, cause
):
    with pytest.raises(Refusal, match=cause):
        train(method={"start_from": random_lora(tmp_path / "a.safetensors", layers), **options})
    assert not (settings.home / "cache" / "latents").exists()


def test_a_training_adapter_shapes_training_and_is_in_no_preview_or_export(train, tmp_path, hub):
    layers = {
        "diffusion_model.layers.0.attention.to_v": ((2, 32), 32, None),
        "diffusion_model.layers.0.feed_forward.w3": ((2, 32), 85, None),
    }
    hub.repositories["ostris/zimage_turbo_training_adapter"] = tmp_path
    file = random_lora(tmp_path / "zimage_turbo_training_adapter_v2.safetensors", layers, ("lora_A", "lora_B"))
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
