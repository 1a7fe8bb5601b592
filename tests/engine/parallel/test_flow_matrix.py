"""The flow families, the other adapters, quantisation, EMA and validation, on two real ranks against one process."""

from itertools import product

import pytest
import torch
from diffusers import DiffusionPipeline

from tests.engine.families.loading import FLOW_FAMILIES, entry_of
from tests.engine.parallel.support import BOUNDS, LAYOUTS, rewound
from tests.engine.training.support import validation
from tests.engine.weights import column, identical, relative_error, weights
from tests.support import cases
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.runs.run import Report

pytestmark = pytest.mark.export(False)


SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "steps": 2, "batch_size": 3}
# Each family shards its weights, here or in the next test.
CASES = [
    ("sd3", "full", "ddp"),
    ("flux2-klein", "lora", "fsdp"),
    ("qwen-image", "full", "zero3"),
    ("z-image", "lora", "zero3"),
    ("krea2", "lora", "zero2"),
]


@pytest.mark.parametrize(
    ("family", "kind", "layout"),
    cases(product(FLOW_FAMILIES, ("lora", "full"), list(LAYOUTS)[:5]), lambda *case: case in CASES),
)
def test_a_flow_family_learns_on_two_ranks_what_one_process_learns(train, family, kind, layout):
    job = {
        "family": family,
        "method": {"kind": kind, "text_encoder": bool(entry_of(family).trainable_encoders)},
        "train": SGD,
    }
    hardware = {**LAYOUTS[layout], "devices": 2, "gradient_checkpointing": kind == "lora"}
    run, alone = train(**job, hardware=hardware, samples={"prompts": ["a"], "steps": 1}), train(**job)
    print(f"\nflow {family} {kind} {layout} {(error := relative_error(run, alone)):.1e}")
    assert error < BOUNDS["fp32"]
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-4)
    assert (run.read(Report).world_size, run.read(Report).failed_previews) == (2, [])
    trained = [*entry_of(family).trainable_encoders, "transformer"]
    assert latest_checkpoint(run).counters.parts_with_gradient == trained


@pytest.mark.parametrize(
    ("base", "method", "quantize", "optimizer", "layout", "precision"),
    [
        pytest.param("sd15", "dora", "none", "sgd", "zero3", "fp32", marks=pytest.mark.exhaustive),
        ("flux1", "loha", "nf4", "sgd", "fsdp", "bf16"),
        pytest.param("krea2", "lokr", "fp8", "sgd", "zero2", "bf16", marks=pytest.mark.exhaustive),
        pytest.param("sd3", "lora", "int8", "lion", "zero3+offload", "fp32", marks=pytest.mark.exhaustive),
        pytest.param("z-image", "dora", "int8", "prodigy", "ddp", "fp32", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.export(True)
def test_the_other_options_are_the_same_on_two_ranks_and_resume_there(
    train, base, method, quantize, optimizer, layout, precision
):
    options = {**SGD, "optimizer": optimizer, "steps": 3, "checkpoint_every": 2, "ema_decay": 0.5}
    options |= {"lion": {"learning_rate": 1e-3}, "prodigy": {"learning_rate": 1, "optimizer_args": {"d0": 1e-3}}}.get(
        optimizer, {}
    )
    job = {"family": base, "model": {"quantize": quantize}, "method": {"kind": method, "rank": 2}, "train": options}
    job |= {"validation": {"every": 2}, "output": {"dtype": "fp32"}}
    hardware = {**LAYOUTS[layout], "devices": 2, "precision": precision}
    run, alone = train(**job, hardware=hardware, samples={"prompts": ["a"], "steps": 1, "every": 2}), train(**job)
    # Lion takes the sign of each gradient, so rounding flips the few that are nearly zero.
    bound = 0.05 if optimizer == "lion" else 2e-3 if optimizer == "prodigy" else BOUNDS[precision]
    print(f"\noptions {base} {method} {quantize} {optimizer} {layout} {precision} {relative_error(run, alone):.1e}")
    assert relative_error(run, alone) < bound
    assert relative_error(run, alone, exported=True) < bound
    assert validation(run) == pytest.approx(validation(alone), rel=max(1e-5, bound / 10))
    assert run.read(Report).failed_previews == []
    if layout.startswith(("zero2", "zero3+")):
        resumed = train(**job, hardware=hardware, into=rewound(run, "resumed"))
        assert identical(
            dict(latest_checkpoint(resumed).weights_to_export()), dict(latest_checkpoint(run).weights_to_export())
        )
        assert identical(weights(resumed), weights(run))


@pytest.mark.parametrize(
    ("name", "precision"),
    cases(product(FLOW_FAMILIES, ["cpu"]), lambda name, _: name in ("sd3", "flux2-klein", "qwen-image"))
    + [pytest.param(*case, marks=pytest.mark.gpu) for case in product(FLOW_FAMILIES, ("bf16", "fp16"))],
)
@pytest.mark.export(True)
def test_a_full_fine_tune_with_class_pictures_runs_in_stock_diffusers(train, name, precision):
    if precision == "cpu":
        precision = ("bf16", "fp16")[FLOW_FAMILIES.index(name) % 2]
    run = train(
        name,
        method={"kind": "full"},
        prior={"prompt": "a toy", "images": 1},
        train={"steps": 1},
        samples={"prompts": ["a"], "steps": 1},
        hardware={"precision": precision},
    )
    assert (run.read(Report).precision, run.read(Report).failed_previews) == (precision, [])
    stock = DiffusionPipeline.from_pretrained(run.output / "model")
    drawn = stock(prompt="a", num_inference_steps=2, width=64, height=64, output_type="pt").images
    assert drawn.shape == torch.Size((1, 3, 64, 64))
    assert drawn.isfinite().all()
    assert f"`{entry_of(name).bases[0].licence}`" in (run.output / "README.md").read_text()
