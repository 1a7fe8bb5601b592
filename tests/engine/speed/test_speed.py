"""Compares each fast path with the plain one."""

import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.cards import gpu
from tests.engine.families.loading import FLOW_FAMILIES
from tests.engine.ranks import before, note
from tests.engine.recording import TapeRecorder
from tests.engine.speed.support import INPUT, adapted_and_base, compile_with
from tests.engine.weights import column, identical, relative_error, training_module_of, weights
from tests.support import cases, usually, write_photos
from tinct_core.engine.data import cache
from tinct_core.engine.model.quantization import QuantizedLinear, quantize_and_offload
from tinct_core.engine.model.training_module import TrainingModule
from tinct_core.engine.runtime.heap import MappedFiles
from tinct_core.engine.speed import attention, compiling, cuda_graphs
from tinct_core.engine.speed.adapters.lora import FusedLora
from tinct_core.engine.speed.gradient_checkpointing import apply_gradient_checkpointing
from tinct_core.engine.speed.layers import HalfPrecisionLayerNorm
from tinct_core.engine.tasks import train as train_task
from tinct_core.engine.training import rank
from tinct_core.engine.training.step import Trainer
from tinct_core.families.sdxl.engine import StableDiffusionXL
from tinct_core.planner import step_time
from tinct_core.planner.search import Planner
from tinct_core.runs.run import Report
from tinct_core.system import caches
from tinct_core.system.files import sha256

pytestmark = pytest.mark.export(False)

# Unclipped SGD, so that the weights' change is the gradients.
SGD = {"train": {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "weight_decay": 0}}
FAMILIES = ["sd15", "sdxl", *FLOW_FAMILIES]


def distance(first, second):
    return float((first.float() - second).norm() / second.norm())


@pytest.mark.parametrize(("queries", "keys", "spread"), [(600, 600, 1), (77, 520, 3), (530, 512, 8)])
def test_chunked_attention_is_as_exact_as_torchs_own(queries, keys, spread, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 2**17)  # Several groups of rows, and a short last one.
    torch.manual_seed(0)
    inputs = [torch.randn(2, length, 3, 40).transpose(1, 2) for length in (queries, keys, keys)]
    inputs = [
        (tensor * scale).bfloat16().requires_grad_() for tensor, scale in zip(inputs, (spread, 1, 1), strict=True)
    ]
    incoming = torch.randn(2, 3, queries, 40).bfloat16()

    def results(*qkv):
        output = functional.scaled_dot_product_attention(*qkv, attn_mask=None, dropout_p=0.0)
        return output, *torch.autograd.grad(output, inputs, incoming)

    exact, stock = results(*(tensor.float() for tensor in inputs)), results(*inputs)
    with attention.attention_by(attention.attend):
        ours = results(*inputs)
    assert "tinct" in ours[0].grad_fn.name()
    for chunked, torchs, right in zip(ours, stock, exact, strict=True):
        assert distance(chunked.detach(), right.detach().float()) < max(
            0.01, 2 * distance(torchs.detach(), right.detach())
        )


@pytest.mark.parametrize("options", [{"attn_mask": torch.rand(512, 512) < 0.5}, {"is_causal": True}, {"scale": 1.0}])
def test_any_other_attention_is_left_to_torch(options):
    inputs = torch.randn(3, 1, 1, 512, 8).bfloat16()
    assert torch.equal(attention.attend(*inputs, **options), attention.STOCK(*inputs, **options))


@pytest.mark.parametrize(
    ("family", "kind", "precision", "bound"),
    cases(
        [
            (family, *way)
            for family in FAMILIES
            for way in (("lora", "fp32", 1e-4), ("lora", "bf16", 0.05), ("full", "bf16", 0.05))
        ],
        lambda family, kind, precision, _: (family, kind) == ("sdxl", "lora") or (family, kind) == ("sd15", "full"),
    ),
)
def test_the_fast_layers_learn_what_the_stock_ones_do(train, family, kind, precision, bound, monkeypatch):
    method = {"kind": kind, **({"alpha": 4} if kind == "lora" else {})}
    job = {**SGD, "method": method, "hardware": {"precision": precision}}
    seen = set()
    before(
        TrainingModule,
        "forward",
        lambda training_module, _: seen.update(map(type, training_module.modules())),
        monkeypatch.setattr,
    )
    fast = train(family, **job)
    assert (FusedLora if kind == "lora" else HalfPrecisionLayerNorm) in seen
    seen.clear()
    monkeypatch.setattr(rank, "apply_fast_layers", lambda *_: None)
    assert relative_error(fast, train(family, **job)) < bound
    assert seen
    assert seen.isdisjoint({FusedLora, HalfPrecisionLayerNorm})


def test_only_the_first_blocks_are_checkpointed(train):
    training_module, calls = training_module_of(train(train={"steps": 1})), []
    apply_gradient_checkpointing(training_module, 2)
    for name, layer in training_module.unet.named_modules():
        if name.endswith("attn1"):
            layer.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    training_module.unet(
        torch.ones(1, 4, 8, 8), 1, torch.ones(1, 3, training_module.unet.config.cross_attention_dim)
    ).sample.sum().backward()
    assert [calls.count(name) for name in dict.fromkeys(calls)] == [2, 1, 1, 1]


def test_the_share_on_the_host_is_spread_over_the_blocks():
    model = torch.nn.ModuleDict(
        {"blocks": torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(8))}
    )
    quantize_and_offload(model, torch.device("meta"), torch.float32, on_host=0.25)
    stored = [module.packed[0].device.type for module in model.modules() if isinstance(module, QuantizedLinear)]
    assert stored == ["cpu", "meta", "meta", "meta"] * 2


def note_ranks_that_compiled(rank, notes, patch=setattr):
    """Has the process note its rank before each step, once it has compiled a graph."""
    stats = torch._dynamo.utils.counters["stats"]
    at_start = stats["unique_graphs"]
    before(Trainer, "train_step", lambda *_: stats["unique_graphs"] > at_start and note(notes, rank), patch)


@pytest.mark.parametrize(
    ("family", "backend", "hardware"),
    cases(
        [
            ("flux1", "aot_eager", {"gradient_checkpointing": True}),
            *((family, "inductor", {}) for family in FAMILIES if family != "sd15"),
            ("sd15", "inductor", {"gradient_checkpointing": True, "offload_base": True}),
            *(("flux1", "inductor", {"devices": 2, "strategy": name}) for name in ("ddp", "zero2", "zero3", "fsdp")),
        ],
        lambda family, backend, hardware: backend == "aot_eager",
    ),
)
@pytest.mark.timeout(900)
def test_compiled_blocks_learn_what_plain_ones_do(train, in_ranks, family, backend, hardware, tmp_path, monkeypatch):
    plain, notes = train(family, **SGD), tmp_path / "notes"
    notes.touch()
    compile_with(monkeypatch, backend)
    note_ranks_that_compiled(0, notes, monkeypatch.setattr)
    in_ranks(note_ranks_that_compiled, notes)
    compiled = train(family, **SGD, hardware={"compile": True, **hardware})
    assert compiled.read(Report).compile
    assert set(map(int, notes.read_text().split())) == set(range(hardware.get("devices", 1)))
    assert relative_error(compiled, plain) < 1e-4


def test_inductor_builds_kernels_that_give_the_plain_gradients(tmp_path, monkeypatch):
    """This is the one case in which the real compiler runs by default, so its model is as small as can be."""
    model, _ = adapted_and_base("lora")
    input = INPUT.clone().requires_grad_()  # Like the second block's, so that one compilation serves both.
    trainable = [input, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    expected = torch.autograd.grad(model(input).square().sum(), trainable)
    compile_with(monkeypatch, compiling.BACKEND)
    # Probing the CPU's vector instructions and precompiling headers would only add to the time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    compiling.CompiledBlocks(model, tmp_path)
    output = model(input)
    torch.testing.assert_close(torch.autograd.grad(output.square().sum(), trainable), expected, rtol=1e-4, atol=1e-4)
    assert "CompiledFunction" in output.grad_fn.name()
    assert any("cpp_fused" in source.read_text() for source in tmp_path.rglob("*.py"))


def test_a_compiled_block_keeps_hooks_that_the_block_before_it_lacks(tmp_path, monkeypatch):
    class Block(torch.nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs).tanh()

    compile_with(monkeypatch, "eager")
    model, inputs = torch.nn.Sequential(*(Block(torch.nn.Linear(2, 2)) for _ in range(3))), torch.ones(2)
    model._repeated_blocks = ["Block"]
    model[2][0].register_forward_hook(lambda layer, _, output: output + 1)
    plain = model(inputs)
    compiling.CompiledBlocks(model, tmp_path)
    assert torch.equal(model(inputs), plain)


def test_a_run_goes_on_uncompiled_if_the_compiler_fails_and_says_so(train, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    compile_with(monkeypatch, broken)
    run = train(hardware={"compile": True})
    assert run.read(Report).compile is False
    assert "Compiling failed (no C++ compiler)" in run.log_file.read_text()
    assert identical(weights(run), weights(train()))


@pytest.fixture
def with_graphs(monkeypatch):
    """Jobs are planned as for a GPU whose host is the limit, and a tape stands in for CUDA's graphs."""
    monkeypatch.setattr(train_task, "current_device_spec", lambda devices: gpu(80))
    monkeypatch.setattr(cuda_graphs, "Recorder", TapeRecorder)
    monkeypatch.setattr(step_time, "SECONDS_TO_RECORD", 0)


@pytest.mark.parametrize("family", usually(["sd15", "sdxl", "sd3", "flux1", "flux2-klein"], "sdxl"))
def test_replayed_graphs_learn_what_plain_passes_do(train, family, with_graphs, monkeypatch):
    job = {"train": SGD["train"] | {"steps": 6, "batch_size": 3}}
    plain = train(family, **job, hardware={"precision": "fp32", "compile": False})
    passes = []
    before(TrainingModule, "forward", lambda _, batch: passes.append(batch.latents.shape), monkeypatch.setattr)
    replayed = train(family, **job, hardware={"precision": "fp32", "gradient_checkpointing": family != "flux1"})
    assert (plain.read(Report).cuda_graphs, replayed.read(Report).cuda_graphs) == (False, True)
    assert len(passes) == 3 * len(set(passes))  # Each shape is run plainly, rehearsed and recorded, and no more.
    assert column(replayed, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    assert relative_error(replayed, plain) < 1e-5


@pytest.mark.parametrize("fault", ["waits", "differs"])
def test_a_pass_that_cannot_be_recorded_is_run_plainly(train, with_graphs, fault, monkeypatch):
    if fault == "differs":
        monkeypatch.setattr(TapeRecorder, "record", lambda self, work: lambda: None)
    else:
        before(TrainingModule, "forward", lambda _, batch: batch.timesteps.sum().item(), monkeypatch.setattr)
    run = train(hardware={"precision": "fp32"})
    assert run.read(Report).cuda_graphs is False
    assert "No CUDA graph could be made" in run.log_file.read_text()
    assert identical(weights(run), weights(train(hardware={"precision": "fp32", "compile": False})))


def test_captions_that_are_encoded_together_in_what_memory_there_is_train_the_same(
    train, photos, settings, monkeypatch
):
    (photos / "0.txt").write_text("a caption of two chunks " * 5)
    alone, sizes = train("sdxl", **SGD), []

    def fit(family, captions):
        sizes.append(len(captions))
        if len(captions) > 2:
            raise torch.OutOfMemoryError

    shutil.rmtree(settings.folder("cache") / "text")
    monkeypatch.setitem(cache.CAPTIONS_AT_ONCE, "cpu", 8)
    before(StableDiffusionXL, "encode_text", fit, monkeypatch.setattr)
    assert relative_error(train("sdxl", **SGD), alone) < 1e-4
    assert sizes == [6, 4, 2, 2, 2]


def test_only_pages_that_are_mapped_from_a_file_are_released(tmp_path):
    own = torch.randn(2**22)
    save_file({"weight": own}, tmp_path / "file")
    mapped, process = load_file(tmp_path / "file")["weight"], psutil.Process()
    assert torch.equal(mapped, own)
    files, held = MappedFiles(), process.memory_info().shared
    for tensor in (own, mapped):
        files.release_pages(tensor)
    assert held - process.memory_info().shared > own.nbytes / 2
    assert torch.equal(mapped, own)


def test_a_bases_hash_is_remembered_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "SETTLED_SECONDS", 0)
    (file := tmp_path / "weights").write_text("old")
    old = caches.cached_sha256(tmp_path, file)
    with monkeypatch.context() as patch:
        patch.setattr(caches, "sha256", None)
        assert caches.cached_sha256(tmp_path, file) == old
    file.write_text("newer")
    assert caches.cached_sha256(tmp_path, file) == sha256(file) != old


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["sdxl", "flux1"])
@pytest.mark.parametrize(
    "forced",
    [
        {"cuda_graphs": True},
        {"cuda_graphs": True, "recomputed_blocks": 2},
        {"compile": True, "cuda_graphs": True},
        {"compile": True, "base_on_host": 0.5, "recomputed_blocks": 2},
    ],
    ids=str,
)
def test_on_a_gpu_each_fast_path_holds_and_learns_the_same(train, family, forced, monkeypatch):
    plain, choose = train(family, **SGD, hardware={"compile": False}), Planner.choose

    def forcing(planner, *limit, without=(), **limits):
        option = choose(planner, *limit, **limits)
        return option._replace(plan=option.plan.model_copy(update=forced | dict.fromkeys(without, False)))

    monkeypatch.setattr(Planner, "choose", forcing)
    fast = train(family, **SGD, hardware={"compile": False})
    assert fast.read(Report).model_dump(include=set(forced)) == forced, fast.log_file.read_text()
    assert relative_error(fast, plain) < 0.06


@pytest.mark.parametrize(
    ("family", "micro_batch"),
    cases([(family, size) for family in FAMILIES for size in (1, 2)], lambda *case: case == ("qwen-image", 1)),
)
def test_three_buckets_and_varied_captions_are_compiled_no_more_often_than_is_priced(
    train, family, micro_batch, tmp_path, monkeypatch
):
    """Passes of one picture, of several, and of several with padded captions each need a compilation."""
    folder = write_photos(tmp_path / "varied", [(128, 128)] * 3 + [(96, 192)] * 2 + [(192, 64)] * 2)
    for index, words in enumerate((0, 1, 4, 9, 16, 25, 90)):
        (folder / f"{index}.txt").write_text("sks toy" + " view" * words)
    versions, before_each_pass = [], []
    compile_with(monkeypatch, lambda graph, _: versions.append(graph) or graph.forward)
    before(TrainingModule, "forward", lambda *_: before_each_pass.append(len(versions)), monkeypatch.setattr)
    run = train(
        family,
        data=[{"path": str(folder)}],
        train={"steps": 8, "resolution": 128},
        hardware={"compile": True, "micro_batch": micro_batch},
    )
    assert len({picture.crop().bucket for picture in run.manifest.pictures}) == 3
    compilations = 1 if micro_batch == 1 else 2 + run.manifest.base.entry.reads_mask
    compilations *= 1 if family in FLOW_FAMILIES else 2  # A caption of several chunks has a mask, even alone.
    assert 0 < len(versions) <= compilations * before_each_pass[1]
