"""Stochastic rounding, and the optimizers on bf16 weights, without a model."""

import hashlib

import pytest
import torch

from tinct_core.config.job import Train
from tinct_core.config.optimizers import OPTIMIZERS, bytes_per_weight
from tinct_core.engine.optim import compiled_adamw, piecewise
from tinct_core.engine.optim.compiled_adamw import CompiledAdamW
from tinct_core.engine.optim.ema import register_ema
from tinct_core.engine.optim.optimizers import build_optimizer
from tinct_core.engine.optim.piecewise import PiecewiseUpdates
from tinct_core.engine.optim.rounding import WINDOW, random_window, repeated, round_stochastically_
from tinct_core.engine.optim.schedule_free import register_schedule_free

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PER_TENSOR = [name for name, entry in OPTIMIZERS.items() if entry.per_tensor]
SHAPES = {"unet.linear": (64, 96), "unet.bias": (64,), "unet.conv": (32, 16, 3, 3), "text_encoder.linear": (80, 64)}


def rounded(values, seed=0, step=1, name="unet.weight"):
    return round_stochastically_(values.clone(), repeated(random_window(seed, step, name, values.device), len(values)))


@pytest.mark.parametrize("value", [1 + 2**-15, -1 - 0.3 * 2**-7, 2 - 2**-12, 1.0, -(1 + 2**-7), 0.0, 2.0**-130])
def test_rounding_gives_a_neighbour_and_is_right_on_average(value):
    value = torch.tensor(value)
    results = rounded(value.repeat(2 * WINDOW))
    assert torch.equal(results, results.bfloat16().float())
    assert (results - value).abs().max() < 2**-7
    assert results.double().mean() == value


@pytest.mark.parametrize("device", DEVICES)
def test_what_is_not_finite_stays_so(device):
    """A GPU's NaN has all bits but the sign set, and a CPU's only the first of its fraction."""
    patterns = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000, -0x400000, 0x7F800000, -0x800000], dtype=torch.int32)
    assert not rounded(patterns.view(torch.float32).repeat(100).to(device)).isfinite().any()


def test_one_weight_meets_other_bits_for_each_seed_step_and_name():
    for keys in (
        [(seed, 1, "a") for seed in range(400)],
        [(0, step, "a") for step in range(400)],
        [(0, 1, f"a{index}") for index in range(400)],
    ):
        bits = torch.stack([random_window(*key, CPU)[7] for key in keys]) / 2**16
        assert (bits.sort().values - torch.linspace(0, 1, 400)).abs().max() < 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_the_bits_are_those_that_stored_runs_were_rounded_with_on_any_device(device):
    values = (torch.arange(WINDOW + 5) * 2.0**-19 - 1).to(device)
    assert hashlib.sha256(rounded(values, 3, 17).cpu().numpy()).hexdigest()[:16] == "b6e55aba92e2aa16"


def optimize(name, dtype, *, steps, lr, whole=False, compiled=False, device="cpu", ema=0.0):
    """Descends a slope on noisy gradients. Returns how far each weight moved, and the optimizer."""
    rng = torch.Generator().manual_seed(0)
    starts = {key: (1 + torch.rand(shape, generator=rng)).bfloat16().float() / 32 for key, shape in SHAPES.items()}
    matrices = {key for key, shape in SHAPES.items() if len(shape) > 1 and dtype == torch.bfloat16}
    parameters = {
        key: start.to(device, dtype if key in matrices else None, copy=True).requires_grad_()
        for key, start in starts.items()
    }
    optimizer = build_optimizer(Train(optimizer=name, learning_rate=lr, weight_decay=0), parameters)
    if OPTIMIZERS[name].averages:
        register_schedule_free(optimizer, lambda: step)
    elif ema:
        register_ema(optimizer, lambda: ema)
    updates = PiecewiseUpdates(optimizer, parameters, matrices, seed=0)
    updates.compiled = CompiledAdamW(optimizer) if compiled else None
    for step in range(1, steps + 1):
        for key, parameter in parameters.items():
            noise = torch.randn(SHAPES[key], generator=rng) / 4
            parameter.grad = (1 + noise).bfloat16().to(device, parameter.dtype) * (0.5 if whole else 1)
        if whole:
            optimizer.step()
            continue
        with updates.updating(step, 0.5) as update:
            for key in parameters:
                update(key)
        assert all(parameter.grad is None for parameter in parameters.values())
    return {key: parameters[key].detach().cpu().float() - starts[key] for key in SHAPES}, optimizer


@pytest.mark.parametrize("name", PER_TENSOR)
def test_an_update_in_pieces_is_the_optimizers_own(name, monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_WEIGHTS", 7000)
    expected, actual = (optimize(name, torch.float32, steps=3, lr=1e-3, whole=whole)[0] for whole in (True, False))
    assert all(torch.equal(actual[key], expected[key]) and expected[key].any() for key in SHAPES)


@pytest.mark.parametrize("name", PER_TENSOR)
def test_steps_that_plain_bf16_loses_add_up_as_in_fp32(name):
    """The weights' resolution is 2.4e-4, and a step is a twenty-fourth of that, or less."""
    options = {"steps": 40, "lr": 1e-5}
    expected = optimize(name, torch.float32, **options, whole=True)[0]
    plain = optimize(name, torch.bfloat16, **options, whole=True)[0]
    actual, optimizer = optimize(name, torch.bfloat16, **options)
    for key in SHAPES:
        assert 0.94 < actual[key].mean() / expected[key].mean() < 1.06
        assert expected[key].mean() < -5e-5
    assert not plain["unet.linear"].any()
    weight = optimizer.param_groups[0]["params"][0]
    tensors = [weight, *(value for value in optimizer.state[weight].values() if torch.is_tensor(value))]
    predicted = bytes_per_weight(Train(optimizer=name, weights="bf16"))
    assert sum(tensor.nbytes for tensor in tensors) / weight.numel() == pytest.approx(predicted, abs=0.9)


def test_slow_averages_move_as_in_fp32():
    """Each step changes AdamW's second moment, and the EMA, by less than bf16 can tell."""
    means = []
    for dtype in (torch.float32, torch.bfloat16):
        optimizer = optimize("adamw", dtype, steps=400, lr=2e-5, ema=0.995)[1]
        state = optimizer.state[weight := optimizer.param_groups[0]["params"][0]]
        means.append(torch.stack([state["exp_avg_sq"].float().mean(), (state["ema"].float() - weight.detach()).mean()]))
    torch.testing.assert_close(means[1], means[0], rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.exhaustive),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_the_compiled_adamw_rounds_as_the_plain_one_does(device, backend, monkeypatch):
    monkeypatch.setattr(compiled_adamw, "BACKEND", backend)
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    (expected, plain), (actual, fast) = (
        optimize("adamw", torch.bfloat16, steps=5, lr=1e-3, compiled=compiled, device=device)
        for compiled in (False, True)
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert all((actual[key] != expected[key]).float().mean() < 0.005 for key in SHAPES)
    for first, second in zip(*(each.param_groups[0]["params"] for each in (plain, fast)), strict=True):
        torch.testing.assert_close(fast.state[second], plain.state[first], rtol=0.01, atol=0)


def test_without_a_compiler_adamw_runs_plainly(monkeypatch):
    monkeypatch.setattr(compiled_adamw, "BACKEND", lambda *_: 1 / 0)
    torch.compiler.reset()
    expected, actual = (optimize("adamw", torch.bfloat16, steps=3, lr=1e-3, compiled=on)[0] for on in (False, True))
    assert all(torch.equal(actual[key], expected[key]) for key in SHAPES)
