"""What every family must satisfy, with its stock pipeline as the specification."""

import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline

from tests.engine.weights import CPU, model_of
from tinct_core.catalog import FAMILIES
from tinct_core.data.buckets import Size, crop_at
from tinct_core.engine.checkpoint import latest_checkpoint
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.trainee import build_trainee
from tinct_core.job import Model, Train
from tinct_core.models import inspect_base

pytestmark = pytest.mark.parametrize("name", FAMILIES)

SIZE = Size(96, 64)
CROP = crop_at(SIZE, SIZE)
CAPTIONS = ["a dog", "a much longer caption, with a comma"]


@pytest.fixture
def family(bases, name):
    options = Model(base=str(bases(name)))
    base, _ = inspect_base(options)
    assert base.family == name
    with torch.no_grad():
        yield ModelFiles.fetch(base, options).load(dict.fromkeys(base.entry.weighted_parts, torch.float32))


def stock_steps(pipeline, monkeypatch, **arguments):
    """Runs the pipeline. Gives each step's denoiser input, timestep, and what the scheduler was handed."""
    inputs, outputs, scheduler_step = [], [], pipeline.scheduler.step
    hook = pipeline.unet.register_forward_pre_hook(lambda _, given: inputs.append((given[0][-2:], given[1])))
    monkeypatch.setattr(pipeline.scheduler, "step", lambda out, *a, **k: outputs.append(out) or scheduler_step(out, *a))
    pipeline(CAPTIONS, **SIZE._asdict(), num_inference_steps=3, output_type="latent", **arguments)
    hook.remove()
    assert len(outputs) >= 3
    return [(x, torch.full((2,), float(t)), out) for (x, t), out in zip(inputs, outputs, strict=True)]


def test_predict_replays_the_pipeline(family, bases, name, monkeypatch):
    text, absent = family.encode_text(CAPTIONS), family.encode_text(["", ""])
    for x, t, expected in stock_steps(DiffusionPipeline.from_pretrained(bases(name)), monkeypatch, guidance_scale=3):
        with_text, without = family.predict(x, t, text, [CROP] * 2), family.predict(x, t, absent, [CROP] * 2)
        torch.testing.assert_close(without + 3 * (with_text - without), expected, atol=2e-5, rtol=0)


def test_encode_images_inverts_the_pipelines_denormalisation(family, bases, name):
    pixels = torch.rand(1, 3, SIZE.height, SIZE.width) * 2 - 1
    mean, deviation = family.encode_images(pixels)
    assert mean.shape[2:] == (SIZE.height // 8, SIZE.width // 8)
    stock = DiffusionPipeline.from_pretrained(bases(name))
    posterior = stock.vae.encode(pixels).latent_dist

    image = stock(
        "a",
        **SIZE._asdict(),
        num_inference_steps=2,
        output_type="pt",
        callback_on_step_end=lambda *_: {"latents": mean + deviation},
    ).images
    expected = stock.vae.decode(posterior.mean + posterior.std).sample
    torch.testing.assert_close(image, (expected / 2 + 0.5).clamp(0, 1), atol=2e-5, rtol=0)
    torch.testing.assert_close(family.decode_latents(mean + deviation), expected, atol=2e-5, rtol=0)


def test_an_example_alone_equals_itself_in_a_batch(family):
    x, t = torch.randn(2, 4, 8, 12), torch.tensor([10.0, 900.0])
    crops = [CROP, crop_at(Size(500, 200), SIZE)]
    together = family.predict(x, t, family.encode_text(CAPTIONS), crops)
    for i, caption in enumerate(CAPTIONS):
        alone = family.predict(x[i : i + 1], t[i : i + 1], family.encode_text([caption]), crops[i : i + 1])
        torch.testing.assert_close(alone[0], together[i], atol=1e-5, rtol=0)


def test_the_stock_scheduler_turns_our_target_into_the_clean_latents(family):
    scheduler = DDIMScheduler.from_config(family.pipeline.scheduler.config, clip_sample=False)
    scheduler.set_timesteps(10)
    clean, noise = torch.randn(2, 4, 8, 12)
    for timestep in (1, 401, 901):
        noised = family.objective(Train()).at(timestep, clean, noise)
        recovered = scheduler.step(noised.target, timestep, noised.latents).pred_original_sample
        torch.testing.assert_close(recovered, clean, atol=2e-5, rtol=0)


def test_an_adapter_with_alpha_unequal_to_rank_predicts_the_same_in_the_stock_pipeline(train, bases, name, monkeypatch):
    method = {"rank": 4, "alpha": 8, "text_encoder": True}
    run = train(name, method=method, train={"learning_rate": 1e-2}, output={"dtype": "fp32"})
    ours = build_trainee(run.job, model_of(run), CPU, latest_checkpoint(run)).family
    base = build_trainee(run.job, model_of(run), CPU, None).family
    stock = DiffusionPipeline.from_pretrained(bases(name))
    stock.load_lora_weights(run.output, weight_name="model.safetensors")

    for x, t, expected in stock_steps(stock, monkeypatch, guidance_scale=1):
        with torch.no_grad():
            torch.testing.assert_close(ours.predict(x, t, ours.encode_text(CAPTIONS), [CROP] * 2), expected)
            assert (base.predict(x, t, base.encode_text(CAPTIONS), [CROP] * 2) - expected).abs().max() > 5e-3
