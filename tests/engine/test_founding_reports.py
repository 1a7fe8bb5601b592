"""The reports that Tinct was founded on, each in its own configuration. The two-machine one is in tests/cli."""

import pytest
import torch
from diffusers import DiffusionPipeline

from tests import tiny
from tests.engine import ranks
from tests.engine.weights import column, weights
from tests.support import write_photos
from tinct_core.engine.checkpoint import latest_checkpoint
from tinct_core.runs import Drawn, Report

ZERO2_OFFLOAD = {"strategy": "zero2", "offload": True, "precision": "fp16"}
WITH_TEXT_ENCODER = {"kind": "full", "text_encoder": True}


def assert_trained_both(run, strategy, world_size):
    report = run.read(Report)
    assert (report.verified, report.strategy, report.world_size, report.precision) == (
        True,
        strategy,
        world_size,
        "fp16",
    )
    assert latest_checkpoint(run).counters.parts_with_gradient == ["text_encoder", "unet"]


def test_key_error_parameter_containing(train, in_ranks):
    in_ranks(ranks.require_deepspeeds_own_fp16_and_no_compiler)
    assert_trained_both(train(method=WITH_TEXT_ENCODER, hardware=ZERO2_OFFLOAD), "zero2", 1)


def test_key_error_only_when_the_text_encoder_trains(train, in_ranks, tmp_path):
    in_ranks(ranks.require_deepspeeds_own_fp16_and_no_compiler)
    tiny.vae(scaling_factor=0.6).save_pretrained(tmp_path / "vae")
    run = train(
        model={"vae": str(tmp_path / "vae")},
        prior={"prompt": "a toy", "images": 2},
        method=WITH_TEXT_ENCODER,
        hardware={**ZERO2_OFFLOAD, "gradient_checkpointing": True},
    )
    assert_trained_both(run, "zero2", 1)
    assert len(run.read(Drawn).pictures) == 2


def test_distributed_data_parallel_object_has_no_attribute_text_model(train, tmp_path):
    """From a diffusers folder, with the repeats that the report's `100_name` folder stands for."""
    folder = write_photos(tmp_path / "100_name", captions=False)
    run = train(
        model={"clip_skip": 2},
        data=[{"path": str(folder), "prompt": "name", "repeats": 100}],
        method=WITH_TEXT_ENCODER,
        train={"optimizer": "adamw8bit", "warmup_steps": 2},
        hardware={"devices": 2, "precision": "fp16"},
    )
    assert_trained_both(run, "ddp", 2)
    assert column(run, "lr") == [5e-4, 1e-3, 1e-3]
    assert not [name for name in weights(run) if "encoder.layers.2." in name]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_attempting_to_unscale_fp16_gradients(train, bases, tmp_path, family, device):
    """An fp16 LoRA with accumulation, clipping, cosine and flips; SDXL with its own VAE."""
    tiny.vae(scaling_factor=0.7).save_pretrained(tmp_path / "vae")
    folder = write_photos(tmp_path / "captioned", sizes=[(80, 64)] * 6)
    for precision in ("fp16", "fp32"):  # Without fp16, the report's file did not load.
        run = train(
            family,
            model={"vae": str(tmp_path / "vae")} if family == "sdxl" else {},
            data=[{"path": str(folder), "flip": True}],
            train={"steps": 4, "batch_size": 4, "schedule": "cosine", "max_grad_norm": 1.0},
            hardware={"precision": precision, "micro_batch": 1},
        )
        assert run.read(Report).verified
        stock = DiffusionPipeline.from_pretrained(bases(family))

        def draw(pipeline=stock):
            seed = torch.Generator().manual_seed(0)
            return pipeline("sks toy", num_inference_steps=2, generator=seed, output_type="latent").images

        before = draw()
        stock.load_lora_weights(run.output, weight_name="model.safetensors")
        assert draw().isfinite().all()
        assert not torch.equal(draw(), before)
