"""The recipe decides what is learned; how the work is cut up does not."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.weights import (
    adapter,
    column,
    identical,
    model_of,
    relative_error,
    training_module_of,
    update,
    weights,
)
from tests.support import usually
from tinct_core.config.job import Train
from tinct_core.data.buckets import Size, crop_at
from tinct_core.engine.checkpoint.state import Counters, latest_checkpoint
from tinct_core.engine.model.family import crop_conditioning
from tinct_core.engine.model.noise import Diffusion
from tinct_core.engine.optim.schedules import lr_factor
from tinct_core.engine.speed.gradient_checkpointing import apply_gradient_checkpointing
from tinct_core.engine.training import step as step_file

pytestmark = pytest.mark.export(False)


# Adam and clipping would both hide a wrong gradient scale.
PLAIN_SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "weight_decay": 0}


@pytest.mark.parametrize("kind", usually(["lora", "full"], "lora"))
def test_micro_batch_checkpointing_and_previews_change_nothing(train, kind):
    recipe = {
        "method": {"kind": kind, "text_encoder": True},
        "prior": {"prompt": "a toy", "images": 2, "weight": 0.5},
        "train": {**PLAIN_SGD, "batch_size": 3, "noise_offset": 0.1, "min_snr_gamma": 5},
    }
    whole = train("sdxl", **recipe)
    cut = train("sdxl", **recipe, hardware={"micro_batch": 1, "gradient_checkpointing": True})
    previewed = train("sdxl", **recipe, samples={"prompts": ["a"], "every": 1, "steps": 2})
    assert relative_error(cut, whole) < 1e-4
    assert column(cut, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-5)
    assert identical(weights(previewed), weights(whole))


def test_gradient_checkpointing_recomputes_in_the_denoiser_and_the_text_encoder(train):
    run = train(method={"text_encoder": True})
    training_module = training_module_of(run)
    apply_gradient_checkpointing(training_module, None)
    calls = []
    training_module.unet.mid_block.resnets[1].conv1.register_forward_pre_hook(lambda *_: calls.append("unet"))
    training_module.text_encoder.encoder.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append("text"))
    text = training_module.family.encode_text(["a"])
    training_module.family.predict(torch.ones(1, 4, 8, 8), torch.ones(1), text).sum().backward()
    assert sorted(calls) == ["text", "text", "unet", "unet"]


def test_cached_text_gives_the_loss_that_a_live_encoder_gives(train):
    cached, live = (train("sdxl", method={"text_encoder": trains}, train={"steps": 1}) for trains in (False, True))
    assert column(cached, "loss") == pytest.approx(column(live, "loss"), rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"model": {"clip_skip": 2}},
        {"method": {"alpha": 4}},
        {"train": {"noise_offset": 0.2}},
        {"train": {"min_snr_gamma": 0.01}},
        {"train": {"weight_decay": 0.5}},
        {"train": {"schedule": "linear"}},
        {"train": {"warmup_steps": 2}},
    ],
    ids=str,
)
def test_no_setting_is_ignored(train, reference, change):
    assert not identical(weights(train(**change)), weights(reference({})))


def test_the_loss_is_the_subject_mean_plus_the_weighted_class_mean(train):
    def first_loss(**changes):
        return column(train(train={"steps": 1}, **changes), "loss")[0]

    subject = first_loss()
    one, three = (first_loss(prior={"prompt": "a toy", "images": 2, "weight": weight}) for weight in (1, 3))
    assert three - subject == pytest.approx(3 * (one - subject), rel=1e-5)
    assert 0.5 < (one - subject) / subject < 2  # An untrained model errs about equally on both.


def test_clipping_bounds_the_update_and_sgd_follows_the_gradient(train):
    free = train(train={**PLAIN_SGD, "steps": 1}, method={"kind": "full"})
    clipped = train(train={**PLAIN_SGD, "steps": 1, "max_grad_norm": 0.01}, method={"kind": "full"})
    assert update(free).norm() == pytest.approx(0.05 * column(free, "grad_norm")[0], rel=1e-3)
    assert update(clipped).norm() == pytest.approx(0.05 * 0.01, rel=1e-2)


@pytest.mark.export(True)
def test_each_text_encoder_has_its_own_learning_rate_and_zero_leaves_one_untouched(train, bases):
    def tuned(rates):
        method, options = {"kind": "full", "text_encoder": True}, {**PLAIN_SGD, "steps": 1}
        run = train(
            "sdxl", method=method, train={**options, "text_encoder_learning_rate": rates}, output={"dtype": "fp32"}
        )
        parts = ("text_encoder", "text_encoder_2")
        pairs = [
            [load_file(root / part / "model.safetensors") for root in (run.output / "model", bases("sdxl"))]
            for part in parts
        ]
        # The export has ComfyUI's prefix, which one of transformers' two CLIP classes leaves out.
        pairs = [[{key.removeprefix("text_model."): file[key] for key in file} for file in pair] for pair in pairs]
        return [math.hypot(*((new[key] - old[key]).norm() for key in old)) for new, old in pairs]

    slow, fast = tuned([0.1, 0]), tuned([0.2, 0.1])
    assert slow[1] == 0 < fast[1]
    assert fast[0] == pytest.approx(2 * slow[0], rel=1e-2)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_layers_past_clip_skip_do_not_train(train, kind):
    run = train(model={"clip_skip": 2}, method={"kind": kind, "text_encoder": True})
    layers = {name.split(".")[3] for name in weights(run) if name.startswith("text_encoder.encoder.layers.")}
    assert layers == {"0", "1"}


def test_clip_skip_reads_the_normalised_earlier_layer(train):
    run = train(model={"clip_skip": 2})
    family = model_of(run).load({"text_encoder": torch.float32})
    skipped = family.encode_text(["a dog"])["prompt_embeds"]
    del family.pipeline.text_encoder.encoder.layers[-1]
    torch.testing.assert_close(skipped, family.pipeline.encode_prompt("a dog", "cpu", 1, False)[0])


@pytest.mark.export(True)
def test_attention_targets_leave_out_the_feed_forward_layers(train):
    attention, linear = (set(adapter(train(method={"targets": targets}))) for targets in ("attention", "all-linear"))
    assert attention < linear
    assert all("_attn" in key for key in attention)
    assert all("_ff_net_" in key for key in linear - attention)


def test_an_fp16_overflow_redoes_the_step_at_a_lower_scale(train, monkeypatch):
    recipe = {"train": PLAIN_SGD, "method": {"kind": "full"}, "hardware": {"precision": "fp16"}}
    calm = train(**recipe)
    monkeypatch.setattr(step_file, "Counters", lambda: Counters(loss_scale=2.0**30))
    overflowed = train(**recipe)
    assert latest_checkpoint(overflowed).counters.loss_scale < 2.0**25
    assert column(overflowed, "step") == [1, 2, 3]
    assert relative_error(overflowed, calm) < 0.005


def test_the_loss_scale_grows_again(train, monkeypatch):
    monkeypatch.setattr(step_file, "Counters", lambda: Counters(loss_scale=4))
    monkeypatch.setattr(step_file, "STEPS_TO_DOUBLE_SCALE", 2)
    assert latest_checkpoint(train(hardware={"precision": "fp16"})).counters.loss_scale == 8


def test_schedules():
    cosine, warmed = Train(schedule="cosine"), Train(schedule="linear", warmup_steps=4)
    assert [lr_factor(cosine, step, 100) for step in (1, 51, 101)] == pytest.approx([1, 0.5, 0])
    assert [lr_factor(warmed, step, 8) for step in range(1, 9)] == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]


def test_the_logged_learning_rate_is_the_one_that_was_applied(train):
    warmed = train(train={**PLAIN_SGD, "steps": 1, "warmup_steps": 4})
    assert column(warmed, "lr") == [0.05 / 4]
    assert update(warmed).norm() == pytest.approx(0.05 / 4 * column(warmed, "grad_norm")[0], rel=1e-3)


def test_min_snr_weights():
    velocity, epsilon = Diffusion((), True, Train(min_snr_gamma=5)), Diffusion((), False, Train(min_snr_gamma=5))
    assert [velocity.weight(snr) for snr in (0, 1, 9)] == [0, 0.5, 0.5]
    assert [epsilon.weight(snr) for snr in (0, 1, 20)] == [1, 1, 0.25]


def test_sdxl_is_told_the_original_size_and_the_mirrored_crop_unrounded(train):
    family = model_of(train("sdxl")).load(dict.fromkeys(["unet", "text_encoder", "text_encoder_2"], torch.bfloat16))
    seen = []
    family.pipeline.unet.add_time_proj.register_forward_pre_hook(lambda _, given: seen.extend(given[0].tolist()))
    crop = crop_at(Size(1535, 1023), Size(96, 32))._replace(left=3)
    family.predict(
        torch.ones(1, 4, 4, 12).bfloat16(), torch.ones(1), family.encode_text(["a"]) | crop_conditioning([crop])
    )
    assert seen == [1023, 1535, 16, 3, 32, 96]
