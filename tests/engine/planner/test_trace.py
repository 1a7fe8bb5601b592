"""Traced profiles, against whole passes of real models at other sizes than the traced ones."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from tests.cards import gpu, workload
from tests.engine.families.loading import loader, targeted
from tests.support import cases
from tinct_core.engine.model.family import crop_conditioning
from tinct_core.engine.model.quantization import kept_in_fp32
from tinct_core.engine.runtime.device import DTYPES
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.speed.attention import attend, attention_by
from tinct_core.engine.speed.layers import use_half_precision_norms
from tinct_core.engine.tasks.trace import component as tracer
from tinct_core.engine.tasks.trace.__main__ import known_profiles
from tinct_core.families.catalog import FAMILIES
from tinct_core.models.profile_store import (
    TraceError,
    changed_settings,
    folder_profiles,
    settings_key,
    shipped_profiles,
)
from tinct_core.models.targets import PRESETS, with_matches
from tinct_core.planner.memory import MemoryModel

OUTDATED = "Run `python -m tinct_core.engine.tasks.trace {}`."
COMPONENTS = [(name, component) for name, entry in FAMILIES.items() for component in entry.weighted_components[:-1]]
WAYS = [("all-linear", "bf16"), (None, "fp32"), ("attention", "bf16"), ("all-linear", "fp32"), (None, "bf16")]
TOKENS = 96


def shipped(family, component):
    return shipped_profiles(FAMILIES[family])[component]


@pytest.mark.parametrize(("family", "component"), COMPONENTS)
def test_every_known_base_has_a_shipped_profile_under_the_installed_defaults(family, component):
    entry, known = FAMILIES[family], shipped(family, component)
    assert known.defaults == tracer.default_settings(entry, component), OUTDATED.format(family)
    configs = (entry.published_config(base, component) for base in entry.bases)
    keys = {settings_key(changed_settings(config, known.defaults)) for config in configs}
    assert set(known.profiles) == keys, OUTDATED.format(family)


@pytest.mark.parametrize(
    ("family", "component"),
    cases(COMPONENTS, lambda *case: case in [("z-image", "transformer"), ("z-image", "text_encoder")]),
)
def test_the_shipped_profiles_are_what_a_fresh_trace_gives(family, component):
    assert shipped(family, component) == known_profiles(FAMILIES[family], component), OUTDATED.format(family)


@pytest.mark.parametrize("family", cases([(name,) for name in FAMILIES], lambda name: name == "qwen-image"))
def test_fake_tensors_give_the_profile_that_real_ones_do(bases, family, monkeypatch):
    entry, denoiser = (
        FAMILIES[family],
        loader(bases, family)(FAMILIES[family].denoiser).component(FAMILIES[family].denoiser),
    )
    settings = changed_settings(denoiser.config, shipped(family, entry.denoiser).defaults)
    real = folder_profiles(entry, bases(family))[entry.denoiser]
    monkeypatch.setattr(tracer, "MOST_REAL_WEIGHTS", 0)
    assert tracer.trace_component(entry, entry.denoiser, settings) == real


def test_a_unet_that_projects_its_text_is_traced_also_while_attention_is_patched():
    widths = {"block_out_channels": [32], "encoder_hid_dim": 12, "cross_attention_dim": 8, "mid_block_type": None}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    with attention_by(attend):
        profile = tracer.trace_component(FAMILIES["sd15"], "unet", widths | blocks)
    assert profile.layer_shapes()["encoder_hid_proj"] == (8, 12)
    assert [len(block.attention) for block in profile.repeated_blocks()] == [0, 2, 0, 0]


def test_a_denoiser_with_no_blocks_is_refused():
    with pytest.raises(TraceError, match="no blocks"):
        tracer.trace_component(FAMILIES["krea2"], "transformer", {"num_layers": 0})


def test_a_trace_leaves_the_global_rng_alone():
    before = torch.get_rng_state()
    tracer.trace_component(FAMILIES["sd15"], "text_encoder", {"hidden_size": 16, "num_hidden_layers": 1})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("family", "targets", "precision"),
    [
        *cases(
            [(family, *way) for family in FAMILIES for way in WAYS],
            lambda family, *way: way == WAYS[list(FAMILIES).index(family) % len(WAYS)],
        ),
        ("sd15", r"attn|_in$|up_blocks\.1.*(ff|conv1)", "fp32"),
    ],
)
def test_the_planner_predicts_the_flops_and_activations_of_a_real_pass(bases, family, targets, precision):
    entry, loaded, dtype = FAMILIES[family], loader(bases, family)(), DTYPES[precision]
    model, blocks, saved = loaded.component(entry.denoiser).requires_grad_(not targets), [], {}
    with torch.no_grad():
        text = loaded.encode_text(["a caption"])
    if entry.reads_mask:  # Its captions vary in length.
        text = {name: tensor[:, [0] * TOKENS] for name, tensor in text.items()}
    latents = torch.randn(2, loaded.latent_channels, 32, 24)
    profile = folder_profiles(entry, bases(family))[entry.denoiser]
    if targets not in (None, *PRESETS):
        profile = with_matches(profile, entry, entry.denoiser, targets)
    planned = workload(family, method={"targets": targets} if targets else {"kind": "full"})
    planned = replace(planned, denoiser=profile, pixels=256 * 192, caption_tokens=TOKENS)
    assert planned.weights == model.num_parameters()

    def predict(examples):
        conditioning = {name: tensor.to(dtype) if tensor.ndim > 2 else tensor for name, tensor in text.items()}
        conditioning |= crop_conditioning([tracer.ANY_CROP])
        conditioning = {name: torch.cat([tensor] * examples) for name, tensor in conditioning.items()}
        with torch.autocast("cpu", enabled=precision == "bf16", cache_enabled=False):
            loaded.predict(latents[:examples].clone(), torch.ones(examples), conditioning)

    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    formulas = {cpu_attention: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, torch.no_grad():
        predict(1)
    flops = sum(block.layer_flops(planned.size) + block.attention_flops(planned.size) for block in planned.blocks)
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.001)

    if targets:
        inject_adapter_in_model(LoraConfig(r=16, target_modules=targeted(loaded, entry.denoiser, targets)), model)
    assert planned.trained_weights == model.num_parameters(only_trainable=True)
    fuse_adapters(model)
    use_half_precision_norms(model)
    in_fp32 = kept_in_fp32(model)
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad or id(weight) in in_fp32 else weight.data.to(dtype)
    model.enable_gradient_checkpointing(lambda block, *inputs: blocks.append(block) or block(*inputs))

    def bytes_saved(examples):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda new: saved.update({new.untyped_storage()._cdata: new}), id
        ):
            predict(examples)
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    # Weights and their casts are saved once whatever the batch, so they drop out of the difference. So do the
    # tables of positions, which the planner counts for each example, and which weigh more in a tiny model.
    by_one_more = bytes_saved(2) - bytes_saved(1)
    assert MemoryModel(planned, gpu(80), precision).activations() == pytest.approx(by_one_more, rel=0.08)
    assert 2 * len(planned.checkpointable_blocks) == len(blocks)
