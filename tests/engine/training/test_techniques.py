"""Output preservation, LoRA+, dropout, rsLoRA and schedule-free AdamW in whole runs, and on other layouts."""

import copy
from dataclasses import replace

import pytest
import torch
from schedulefree import AdamWScheduleFreeReference
from torch.testing import assert_close

from tests.engine.data.support import batches_of
from tests.engine.parallel.support import BOUNDS, LAYOUTS, rewound
from tests.engine.recording import TapeRecorder
from tests.engine.speed.support import INPUT, adapted_and_base, compile_with
from tests.engine.weights import adapter, column, identical, model_of, relative_error, training_module_of, weights
from tests.support import small_job, usually
from tinct_core.config.job import Train
from tinct_core.config.job_file import parse_job
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.model.adapters.dropout import AdapterDropout
from tinct_core.engine.model.adapters.kinds import adapter_layers
from tinct_core.engine.optim.ema import EMA_KEY
from tinct_core.engine.optim.optimizers import build_optimizer, set_learning_rates
from tinct_core.engine.optim.schedule_free import register_schedule_free
from tinct_core.engine.speed import cuda_graphs
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.speed.compiling import CompiledBlocks
from tinct_core.engine.speed.gradient_checkpointing import apply_gradient_checkpointing
from tinct_core.system.errors import Refusal

pytestmark = pytest.mark.export(False)

OUTPUT = {"kind": "output", "prompt": "toy"}
SCHEDULE_FREE = {"optimizer": "adamw-schedule-free"}


@pytest.fixture
def everything(photos):
    """A job with every technique, and an odd batch, so that the ranks' shares differ."""
    method = {"rank": 4, "rank_stabilized": True, "dropout": 0.2, "module_dropout": 0.2, "text_encoder": True}
    train = {"steps": 3, "batch_size": 3, "checkpoint_every": 2, "warmup_steps": 2, "lora_plus_ratio": 4}
    train |= {"min_timestep": 100, "max_timestep": 900, "stratified_timesteps": True, "multires_noise_levels": 6}
    return {
        "data": [{"path": str(photos), "trigger": "zwx", "caption_dropout": 0.3, "shuffle_tags": True}],
        "prior": {**OUTPUT, "weight": 5},
        "method": method,
        "train": {**train, **SCHEDULE_FREE, "optimizer_args": {"eps": 1e-4}},
    }


def exported(run):
    return dict(latest_checkpoint(run).weights_to_export())


def test_all_techniques_resume_exactly(train, reference, everything):
    unbroken = reference(everything)
    resumed = train(**everything, into=unbroken.path.with_name(rewound(unbroken, "resumed")))
    assert "Resuming after step 2" in resumed.log_file.read_text()
    assert identical(weights(resumed), weights(unbroken))
    assert identical(exported(resumed), exported(unbroken))
    assert not identical(exported(unbroken), weights(unbroken))


@pytest.mark.parametrize("layout", usually(LAYOUTS, "fsdp"))
def test_all_techniques_learn_the_same_on_two_ranks(train, reference, everything, request, layout):
    hardware = {**LAYOUTS[layout], "devices": 2, "micro_batch": 1, "gradient_checkpointing": True}
    run, expected = train(**everything, hardware=hardware), reference(everything)
    assert max(relative_error(run, expected, exported) for exported in (False, True)) < BOUNDS["fp32"]
    assert column(run, "loss") == pytest.approx(column(expected, "loss"), rel=BOUNDS["fp32"])
    if request.config.getoption("--exhaustive"):
        previews = {"prompts": ["zwx"], "steps": 1, "every": 1}  # They swap the average in and out.
        resumed = train(**everything, hardware=hardware, samples=previews, into=rewound(run, "resumed"))
        assert identical(exported(resumed), exported(run))


def test_a_twin_is_compared_with_the_base_also_in_a_graph(reference, everything, settings, monkeypatch):
    run = reference(everything)
    batches = batches_of(run, settings)
    monkeypatch.setattr(batches.text, "get", lambda captions: {})  # The text encoder trains, so nothing is cached.
    example = replace(batches.examples.at(1)[0], caption="a zwx toy, red")
    batch, twin = batches.collate([example]), batches.collate([batches.examples.preserving(example)])
    assert (twin.captions, float(twin.weights / batch.weights)) == (["a toy, red"], pytest.approx(5))
    assert twin.latents.equal(batch.latents)
    assert twin.timesteps.equal(batch.timesteps)

    plain, fast = (training_module_of(run, checkpoint=latest_checkpoint(run)) for _ in range(2))
    base = model_of(run).load({"unet": torch.float32, "text_encoder": torch.float32})
    with torch.no_grad():
        target = base.predict(twin.latents, twin.timesteps, base.encode_text(twin.captions))
        text = plain.family.encode_text(twin.captions)
    assert_close(plain(twin), (plain.predict(twin) - target).square().mean() * twin.weights, atol=0, rtol=1e-3)

    # Graphs take cached text. The two batches have the same shapes, and the masks change after the capture.
    for module in (plain, fast):
        del module.text_encoder
    batch, twin = (replace(each, conditioning=text) for each in (batch, twin))
    fuse_adapters(fast)
    apply_gradient_checkpointing(fast, None)
    monkeypatch.setattr(cuda_graphs, "Recorder", TapeRecorder)
    graphs = cuda_graphs.GraphedPasses(fast)
    for step, each in enumerate((batch, twin, twin)):
        for module in (plain, fast):
            module.adapter_dropout.draw(step)
        (expected := plain(each)).sum().backward()
        assert_close(graphs.backward(each, 1.0, last=True), expected.detach(), atol=0, rtol=1e-3)
    assert_close(*([weight.grad for weight in module.trainable().values()] for module in (plain, fast)))


def test_output_preservation_keeps_the_class_nearer_the_base_and_is_not_validated(train, photos, settings):
    job = {"family": "sd3", "data": [{"path": str(photos), "trigger": "zwx"}], "validation": {}}
    job["train"] = {"steps": 5, "batch_size": 1, "learning_rate": 0.01}
    plain, preserved = train(**job), train(**job, prior={**OUTPUT, "weight": 30})
    batches = batches_of(preserved, settings)
    twins = [batches.collate([batches.examples.preserving(*batches.examples.at(step))]) for step in range(1, 6)]

    @torch.no_grad()
    def drift(run):
        return float(sum(map(training_module_of(run, checkpoint=latest_checkpoint(run)), twins)))

    assert drift(preserved) < drift(plain) / 2
    # An adapter starts at zero, so the first step has nothing to preserve.
    first, second = (next(run.metrics())["validation_loss"] for run in (plain, preserved))
    assert second == pytest.approx(first, rel=1e-5)


@pytest.mark.export(True)
@pytest.mark.parametrize("family", usually(["sd15", "sd3"], "sd15"))
def test_a_rank_stabilized_file_has_its_scale_for_readers_that_know_only_alpha_over_rank(train, family):
    method = {"rank": 4, "rank_stabilized": True, "targets": "attention", "dropout": 0.5}
    run = train(family, method=method, train={"steps": 1})
    tensors = adapter(run)  # The export has also loaded it with diffusers, and compared the predictions.
    alphas = {float(tensor) for key, tensor in tensors.items() if key.endswith(".alpha")} or {4}

    def size(tensors):
        return sum(float(tensors[key].float().abs().sum()) for key in tensors if "lora_up" in key or "lora_B" in key)

    assert alphas.pop() / 4 * size(tensors) / size(weights(run)) == pytest.approx(4 / 4**0.5, rel=1e-2)


def test_dropout_zeroes_ranks_and_layers_in_training_alone_also_when_compiled(monkeypatch, tmp_path):
    model, _ = adapted_and_base("lora")
    whole, layers = copy.deepcopy(model), [layer for _, layer in adapter_layers(model)]
    job = parse_job(small_job("/base", "/data", method={"dropout": 0.25, "module_dropout": 0.5}))
    (dropout := AdapterDropout()).attach(model, job, torch.device("cpu"))

    def masks(step):
        dropout.draw(step)
        return torch.stack([layer.lora_A["default"].mask.clone() for layer in layers])

    drawn = torch.stack([masks(step) for step in range(500)])
    assert drawn.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(drawn.mean()) == pytest.approx(0.5, abs=0.04)
    assert float((drawn == 0).all(2).float().mean()) == pytest.approx(0.5 + 0.5 * 0.25**2, abs=0.04)

    compile_with(monkeypatch, "eager")
    CompiledBlocks(model, tmp_path)
    for step in (1, 2):
        masked = copy.deepcopy(whole)
        for (_, layer), mask in zip(adapter_layers(masked), masks(step), strict=True):
            layer.lora_A["default"].weight.data.view(2, -1).mul_(mask[:, None])
        assert_close(model(INPUT), masked(INPUT))
    with torch.no_grad():
        assert_close(model(INPUT), whole(INPUT))


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "adamw-schedule-free", "adafactor", "lion", "sgd"])
def test_lora_plus_moves_only_the_up_matrices_further(optimizer):
    names = [f"{part}.layer.lora_{matrix}.default.weight" for part in ("unet", "text_encoder") for matrix in "AB"]
    parameters = {name: torch.zeros(2, 2, requires_grad=True) for name in names}
    built = build_optimizer(Train(optimizer=optimizer, learning_rate=1.0, lora_plus_ratio=16), parameters)
    if optimizer == "adamw-schedule-free":
        register_schedule_free(built, lambda: 1)
    for parameter in parameters.values():
        parameter.grad = -torch.ones(2, 2)
    set_learning_rates(built, {"unet": 0.01, "text_encoder": 0.002})
    built.step()
    moved = [float(parameter.detach().mean()) for parameter in parameters.values()]
    assert moved == pytest.approx([0.01, 0.16, 0.002, 0.032], rel=1e-3)


def test_the_stored_average_is_that_of_the_makers_reference_optimizer_also_when_stepped_in_slices():
    theirs = torch.linspace(-1, 1, 8).requires_grad_()
    ours = [half.detach().clone().requires_grad_() for half in theirs.chunk(2)]
    optimizer = build_optimizer(Train(**SCHEDULE_FREE, learning_rate=0.1), {"unet.weight": ours[0]})
    register_schedule_free(optimizer, lambda: step)
    reference = AdamWScheduleFreeReference([theirs], lr=0.1, weight_decay=0.01, warmup_steps=4)
    reference.train()
    for step in range(1, 21):
        for weight in (*ours, theirs):
            weight.grad = (weight.detach() - 3) ** 3
        set_learning_rates(optimizer, {"unet": 0.1 * min(1, step / 4)})
        for half in ours:  # This is how ZeRO-3 steps.
            optimizer.param_groups[0]["params"] = [half]
            optimizer.step()
        reference.step()
    assert_close(torch.cat([optimizer.state[half][EMA_KEY] for half in ours]), reference.state[theirs]["x"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prior": OUTPUT}, r"data\[0\].trigger: is required"),
        ({"prior": {"kind": "output"}}, "prior.prompt: is required"),
        ({"prior": {**OUTPUT, "images": 5}}, "prior.images: applies only where prior.kind is pictures"),
        ({"prior": OUTPUT, "method": {"kind": "full"}}, "prior.kind: output compares with the frozen base"),
        ({"prior": OUTPUT, "data": [{"path": "/data", "trigger": "Toy"}]}, "prior.prompt: holds the trigger"),
        ({"train": {"optimizer": "prodigy", "lora_plus_ratio": 4}}, "lora_plus_ratio: must be 1"),
        ({"train": {"lora_plus_ratio": 4}, "method": {"kind": "lokr"}}, "lora_plus_ratio: applies only"),
        ({"method": {"kind": "dora", "dropout": 0.1}}, "method.dropout: applies only"),
        ({"train": {**SCHEDULE_FREE, "schedule": "cosine"}}, "schedule: must be constant"),
        ({"train": {**SCHEDULE_FREE, "ema_decay": 0.9}}, "ema_decay: must be 0"),
        ({"train": {**SCHEDULE_FREE, "optimizer_args": {"betas": [0, 0.9]}}}, "must not start with 0"),
        ({"train": {"schedule_floor": 0.1}}, "schedule_floor: applies only"),
        ({"train": {"min_timestep": 500, "max_timestep": 500}}, "min_timestep: must be below"),
    ],
)
def test_a_technique_is_refused_where_it_cannot_apply(train, changes, cause):
    with pytest.raises(Refusal, match=cause):
        train(**changes)
