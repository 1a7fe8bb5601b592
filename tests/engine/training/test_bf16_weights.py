"""Whole runs with `train.weights = "bf16"`, and with the optimizer's step fused into the backward pass."""

import pytest
import torch

from tests.cards import gpu
from tests.engine.parallel.support import rewound
from tests.engine.ranks import before
from tests.engine.weights import column, identical, relative_error, weights
from tests.support import cases, merged, usually
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.optim import compiled_adamw, piecewise
from tinct_core.engine.optim.piecewise import PiecewiseUpdates
from tinct_core.engine.parallel.fused_backward import FusedBackward
from tinct_core.engine.speed import compiling
from tinct_core.engine.tasks import train as train_task
from tinct_core.engine.training.step import Trainer
from tinct_core.families.catalog import FAMILIES
from tinct_core.runs.run import Report
from tinct_core.system.errors import Failure

pytestmark = pytest.mark.export(False)

FULL = {
    "method": {"kind": "full"},
    "train": {"weights": "bf16", "steps": 2, "checkpoint_every": 1, "max_grad_norm": 0.01},
    "hardware": {"precision": "bf16", "micro_batch": 1, "gradient_checkpointing": True, "compile": False},
}
FUSED = {"hardware": {"fused_backward": True}}


def saved(run):
    checkpoint = latest_checkpoint(run)
    return weights(run) | {f"{name}:{key}": value for name, key, value in checkpoint.optimizer_state()}


@pytest.mark.export(True)
@pytest.mark.parametrize(
    ("family", "kind", "precision"),
    [
        *cases(
            [(family, "full", precision) for family in FAMILIES for precision in ("bf16", "fp16")]
            + [("sd15", kind, "bf16") for kind in ("lora", "dora", "loha", "lokr")],
            lambda *case: case == ("sd15", "full", "bf16"),
        ),
        pytest.param("chroma", "full", "fp16", marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_a_run_in_bf16_draws_previews_and_gives_a_verified_file(train, family, kind, precision):
    changes = {
        "method": {"kind": kind, "text_encoder": bool(FAMILIES[family].trainable_encoders)},
        "train": {"ema_decay": 0.9, "checkpoint_every": 2},
        "samples": {"prompts": ["a dog"], "steps": 1, "scorer": "none"},
        "hardware": {"precision": precision, **({"fused_backward": True} if kind == "full" else {})},
    }
    run = train(family, **merged(FULL, changes))
    assert (run.read(Report).verified, run.read(Report).failed_previews) == (True, [])
    in_bf16 = sum(tensor.numel() for tensor in saved(run).values() if tensor.dtype == torch.bfloat16)
    assert in_bf16 > 0.7 * sum(tensor.numel() for tensor in saved(run).values())
    assert all(tensor.dtype == torch.float32 for tensor in weights(run).values() if tensor.ndim == 1)


@pytest.mark.parametrize(
    "changes",
    usually(
        [
            {},
            {"train": {"max_grad_norm": 0, "optimizer": "adafactor"}},
            {"train": {"weights": "fp32"}},
            {"train": {"optimizer": "adamw8bit"}},
            {"train": {"optimizer": "adamw-schedule-free"}},
            {"train": {"max_grad_norm": 0, "batch_size": 3}, "hardware": {"precision": "fp16"}},
            {"hardware": {"precision": "fp32"}},
        ],
        {},
    ),
)
def test_a_fused_step_is_the_plain_one_and_resumes_exactly(train, reference, changes):
    job = merged(FULL, changes)
    plain = reference(job)
    fused = train(**merged(job, FUSED))
    resumed = train(**merged(job, FUSED), into=rewound(fused, "resumed"))
    assert [run.read(Report).fused_backward for run in (plain, fused, resumed)] == [False, True, True]
    assert identical(saved(fused), saved(plain))
    assert identical(saved(resumed), saved(plain))
    assert column(fused, "grad_norm") == column(plain, "grad_norm")
    assert min(column(plain, "grad_norm")) > 0.01


@pytest.mark.exhaustive
def test_a_fused_step_learns_what_the_plain_one_does_when_compiled(train, reference, monkeypatch):
    expected, updates = reference(FULL), []
    for module in (compiling, compiled_adamw):
        monkeypatch.setattr(module, "BACKEND", "aot_eager")
    before(compiled_adamw.CompiledAdamW, "update", lambda kernel, *_: updates.append(kernel), monkeypatch.setattr)
    run = train(**merged(FULL, {"hardware": {"fused_backward": True, "compile": True}}))
    assert (run.read(Report).compile, updates[-1]._has_failed) == (True, False)
    assert relative_error(run, expected) < 0.1


def test_a_fused_step_over_two_micro_batches_never_holds_many_gradients(train, monkeypatch):
    """A partial gradient waits inside autograd, so they are counted by how far apart the two graphs reach a weight."""
    waiting, most, backward = set(), [], FusedBackward._backward_together

    def watched(strategy, losses, consume):
        for loss in losses:
            nodes, pending = set(), [loss.grad_fn]
            while pending:
                if (node := pending.pop()) and node not in nodes:
                    nodes.add(node)
                    pending += [earlier for earlier, _ in node.next_functions]
                    if reached := {each.variable for each, _ in node.next_functions if hasattr(each, "variable")}:
                        node.register_hook(lambda *_, reached=reached: note(reached))
        most.append(0)
        norm = backward(strategy, losses, consume)
        most[-1] /= len(strategy._parameters)
        return norm

    def note(reached):
        waiting.symmetric_difference_update(reached)
        most[-1] = max(most[-1], len(waiting))

    monkeypatch.setattr(FusedBackward, "_backward_together", watched)
    train(**merged(merged(FULL, FUSED), {"train": {"steps": 1, "max_grad_norm": 0}}))
    assert len(most) == 1
    assert 0 < most[0] < 0.05


def test_oom_in_the_middle_of_a_fused_update_goes_back_to_the_checkpoint(train, reference, monkeypatch):
    expected, steps = reference(FULL), []

    def run_out(updates, names, step, factor):
        steps.append(step)
        if steps.count(2) == 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80))
    monkeypatch.setattr(piecewise, "PIECE_WEIGHTS", 100_000)
    before(PiecewiseUpdates, "_update", run_out, monkeypatch.setattr)
    run = train(**merged(FULL, {"hardware": {"fused_backward": True, "gradient_checkpointing": "auto"}}))
    assert steps.count(2) == steps.count(1) + 2
    assert "The GPU's memory ran out" in run.log_file.read_text()
    assert identical(saved(run), saved(expected))


def test_oom_between_a_fused_steps_passes_and_its_update_counts_no_picture_twice(train, reference, monkeypatch):
    expected, passes, calls = reference(FULL), Trainer._forward_backward, []

    def run_out_once(*arguments):
        calls.append(passes(*arguments))
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return calls[-1]

    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80))
    monkeypatch.setattr(Trainer, "_forward_backward", run_out_once)
    run = train(**merged(FULL, {"hardware": {"fused_backward": True, "gradient_checkpointing": "auto"}}))
    assert identical(saved(run), saved(expected))


def test_an_overflow_in_only_the_pass_that_updates_is_not_repeated_on_spoiled_weights(train, monkeypatch):
    backward, updates = FusedBackward._backward_together, []

    def overflow_once(strategy, losses, consume):
        updates.append(consume != strategy._discard)
        return backward(strategy, [loss * torch.inf for loss in losses] if sum(updates) == 1 else losses, consume)

    monkeypatch.setattr(FusedBackward, "_backward_together", overflow_once)
    changes = {"train": {"batch_size": 1}, "hardware": {"precision": "fp16", "fused_backward": True}}
    with pytest.raises(Failure, match="overflowed in fp16 while step 1") as raised:
        train("flux1", **merged(FULL, changes))
    assert (raised.value.kind, sum(updates), train.run.checkpoint_folders()) == (None, 1, {})


@pytest.mark.export(True)
def test_the_rounding_of_the_base_to_bf16_does_not_count_as_learning(train):
    changes = {"train": {"steps": 1, "batch_size": 1, "learning_rate": 1e-20}, "output": {"dtype": "fp32"}}
    with pytest.raises(Failure, match="predicts just what the base does"):
        train("flux1", **merged(FULL, changes))


@pytest.mark.parametrize("hardware", usually([{"devices": 2}, {"precision": "fp32"}], {"precision": "fp32"}))
def test_a_run_in_bf16_goes_on_under_another_layout(train, reference, hardware):
    expected = reference(FULL)
    copy = rewound(expected, f"other-{next(iter(hardware))}")
    run = train(**merged(FULL, {"train": {"weights": "auto"}, "hardware": hardware}), into=expected.path.parent / copy)
    assert (run.job.train.weights, run.read(Report).world_size) == ("bf16", hardware.get("devices", 1))
    assert relative_error(run, expected) < 0.1
    assert {name: tensor.dtype for name, tensor in saved(run).items()} == {
        name: tensor.dtype for name, tensor in saved(expected).items()
    }


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_fused_run_in_bf16_learns_what_fp32_does(train, device):
    job = merged(FULL, {"train": {"optimizer": "sgd", "learning_rate": 100.0, "weight_decay": 0, "steps": 1}})
    in_fp32 = train(**merged(job, {"train": {"weights": "fp32"}}))
    plain, fused = train(**job), train(**merged(job, FUSED))
    assert relative_error(fused, plain) < 0.1
    assert relative_error(fused, in_fp32) < 0.3
