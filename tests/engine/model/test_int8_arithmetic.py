"""`model.quantize = "w8a8"`, its check for outliers, and the fast products of the other 8-bit formats."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.weights import identical, relative_error, weights
from tests.support import cases
from tinct_core.engine.model import int8_arithmetic, scaled_rows
from tinct_core.engine.model.int8_arithmetic import int8_product
from tinct_core.engine.model.outliers import measure_errors
from tinct_core.engine.model.quantization import CODECS, quantize_and_offload, use_int8_arithmetic
from tinct_core.engine.training import outlier_check
from tinct_core.planner.search import Planner
from tinct_core.runs.run import Report, Run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SGD = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "steps": 2, "batch_size": 2}


def blocks(quantize, device="cpu", sizes=(256, 192, 256), count=1, dtype=torch.float32):
    """Returns a quantised model of so many blocks, each of two layers."""
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(*sizes[:2]), nn.GELU(), nn.Linear(*sizes[1:])) for _ in range(count))
    model, device = nn.ModuleDict({"blocks": nn.Sequential(*layers)}).requires_grad_(False), torch.device(device)
    quantize_and_offload(model, device, dtype, quantize, on_host=0)
    if quantize == "w8a8":
        use_int8_arithmetic(model, ())
    return model.to(device)


def both_ways(function, input):
    input = input.detach().requires_grad_()
    output = function(input)
    return output.detach(), torch.autograd.grad(output, input, output.detach().cos() * output.detach())[0]


def error(actual, expected):
    return float((actual - expected).float().norm() / expected.float().norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_every_stored_value_unpacks_to_its_product_with_the_scale_in_fp32(monkeypatch, quantize, dtype, device):
    monkeypatch.setattr(scaled_rows, "WEIGHTS_IN_CACHE", 1000)
    values = torch.arange(-128, 128).to(torch.int8).view(CODECS[quantize].pack(torch.ones(1, 1))[0].dtype)
    scales = torch.logspace(-14, 2, 50)[:, None].to(device)
    assert (scaled_rows.dequantize.on(scales.device) is scaled_rows.dequantize.plain) == (device == "cpu")
    for stored in (values, values[values.float().isfinite()]):
        stored = stored.repeat(50, 1).to(device)
        expected = (stored.float() * scales).to(dtype)
        for dequantize in (scaled_rows.dequantize, scaled_rows.dequantize.plain):
            torch.testing.assert_close(dequantize(stored, scales, dtype), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_a_product_in_tiles_is_the_whole_one(monkeypatch, quantize):
    monkeypatch.setattr(scaled_rows, "WEIGHTS_IN_A_TILE", 0)
    monkeypatch.setattr(scaled_rows, "FEWEST_COLUMNS_IN_A_TILE", 50)
    layer, input = blocks(quantize).blocks[0][0], torch.randn(2, 3, 256)
    expected = both_ways(lambda input: nn.functional.linear(input, layer.weight, layer.bias), input)
    torch.testing.assert_close(both_ways(layer, input), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [(256, 192, 256), (100, 77, 30)])
def test_int8_arithmetic_is_near_the_plain_one_and_no_example_depends_on_another(sizes, device):
    model, plain = (blocks(name, device, sizes).blocks for name in ("w8a8", "int8"))
    input = torch.randn(3, 9, sizes[0], device=device)
    input[1] *= 1000
    results = both_ways(model, input)
    for actual, expected in zip(results, both_ways(plain, input), strict=True):
        assert 1e-3 < error(actual[0], expected[0]) < 0.03
    layer = model[0][0]
    for together, alone in zip(both_ways(layer, input), both_ways(layer, input[2, :1]), strict=True):
        assert torch.equal(together[2, :1], alone)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("backward", "dtype"), [(False, torch.bfloat16), (True, torch.bfloat16), (True, torch.float16)]
)
def test_every_device_gives_the_same_int8_product_and_lets_an_overflow_through(monkeypatch, backward, dtype, device):
    torch.manual_seed(0)
    values, scales = CODECS["w8a8"].pack(torch.randn(2208, 304))
    rows, bias = (
        torch.randn(150, values.shape[not backward]).to(dtype),
        None if backward else torch.randn(2208).to(dtype),
    )
    rows[0], rows[1, 5], rows[2, 7] = 0, torch.inf, torch.nan
    operands = [tensor if tensor is None else tensor.to(device) for tensor in (rows, values, scales, bias)]
    fastest = int8_product.on(operands[0].device)
    assert (fastest is not int8_product.plain) == (device == "cuda" and torch.cuda.get_device_capability() >= (8, 0))
    results = [product(*operands, backward).cpu() for product in {fastest, int8_product.plain}]

    monkeypatch.setattr(int8_arithmetic, "cpu_flags", set)  # Such a CPU sums in fp32.
    monkeypatch.setitem(int8_arithmetic.VALUES_AT_ONCE, "cpu", 100_000)
    expected = int8_product(rows, values, scales, bias, backward)
    for result in results:
        assert not result[1:3].isfinite().any()
        assert torch.equal(result[0], expected[0])
        assert torch.equal(result[3:], expected[3:])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("tokens", "shape"), [(1, (64, 48)), (5, (64, 48)), (3, (48, 1)), (3, (1, 48))])
def test_an_int8_product_takes_one_token_or_channel_and_transposed_rows(tokens, shape, backward):
    torch.manual_seed(0)
    values, scales = CODECS["w8a8"].pack(torch.randn(shape))
    weight = values * scales if backward else (values * scales).T
    rows = torch.randn(len(weight), tokens).T
    assert error(int8_product(rows, values, scales, None, backward), rows @ weight) < 0.03


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantize", ["w8a8", "fp8"])
def test_like_blocks_compile_into_one_graph_that_saves_no_weight(quantize, device):
    torch.compiler.reset()
    model, input = blocks(quantize, device, count=2).blocks, torch.randn(2, 3, 256, device=device)
    model[1][0].multiplies_in_int8 = False  # It is an outlier layer.
    backend = "inductor" if device == "cuda" else "aot_eager_decomp_partition"
    compiled, saved = torch.compile(lambda block, input: block(input), fullgraph=True, backend=backend), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(model[0], input.requires_grad_())
    assert 0 < max(tensor.numel() for tensor in saved) <= input.numel()

    def checkpointed(input):
        return checkpoint(compiled, model[1], compiled(model[0], input), use_reentrant=False)

    with torch.compiler.set_stance("fail_on_recompile"):
        results = both_ways(checkpointed, input)
    for actual, expected in zip(results, both_ways(model, input), strict=True):
        assert error(actual, expected) < 2e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 100, 100_000])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_an_outlier_channel_is_found_in_its_layer_however_large_it_is(direction, size, device):
    model, factors = blocks("none", device), torch.ones(256, device=device)
    input, gradient = torch.randn(2, 2, 300, 256, device=device)
    factors[3] = size
    input, gradient = (input * factors, gradient) if direction == "forward" else (input, gradient * factors)
    errors = measure_errors(model, lambda: (model.blocks(input) * gradient).sum())
    planted = errors["blocks.0.0" if direction == "forward" else "blocks.0.2"]
    assert planted.allow_int8 == (size == 1)
    assert (getattr(planted, direction) > 0.1) == (size > 1)
    if size == 1:
        assert all(0.003 < value < 0.03 for layer in errors.values() for value in layer)


@pytest.fixture
def base_with_outliers(bases, tmp_path):
    """The tiny FLUX.1, with one channel into one layer at 3,000. That layer makes no use of it."""
    folder = shutil.copytree(bases("flux1"), tmp_path / "base")
    [file] = (folder / "transformer").glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors["transformer_blocks.0.ff.net.0.proj.bias"][5] = 3000
    tensors["transformer_blocks.0.ff.net.2.weight"][:, 5] = 0
    save_file(tensors, file)
    return str(folder)


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_keeps_a_layer_with_outliers_out_of_int8_and_resumes_so(train, base_with_outliers, monkeypatch, device):
    def job(quantize="w8a8", steps=2, **hardware):
        model, hardware = {"base": base_with_outliers, "quantize": quantize}, {"precision": "fp32", **hardware}
        return {
            "model": model,
            "method": {"targets": "all-linear"},
            "train": SGD | {"steps": steps},
            "hardware": hardware,
        }

    run = train("flux1", **job())
    assert Run(run.path).manifest.outlier_layers == ["transformer.transformer_blocks.0.ff.net.2"]
    assert run.read(Report).verification.problems == []
    monkeypatch.setattr("tinct_core.engine.tasks.train._export", lambda *_: None)
    plain = train("flux1", **job("int8"))
    assert 1e-4 < relative_error(run, plain) < 0.03
    other = train("flux1", **job(precision="bf16", micro_batch=1, gradient_checkpointing=True, offload_base=True))
    assert other.manifest.outlier_layers == run.manifest.outlier_layers
    assert relative_error(other, run) < 0.1

    train("flux1", into="resumed", **job(steps=1))
    monkeypatch.setattr(outlier_check, "_measure", lambda *_: {})  # A new check would now find nothing.
    resumed = train("flux1", into="resumed", **job())
    assert identical(weights(resumed), weights(run)) if device == "cpu" else relative_error(resumed, run) < 0.01
    assert relative_error(train("flux1", **job()), plain) > 2 * relative_error(run, plain)


@pytest.mark.export(False)
@pytest.mark.parametrize(
    ("family", "kind", "layout", "precision"),
    cases(
        [
            ("z-image", "lora", "fsdp", "fp32"),
            ("sdxl", "lora", "zero3", "bf16"),
            ("sd15", "dora", "ddp", "fp16"),
            ("qwen-image", "lokr", "zero2", "bf16"),
            ("sd3", "loha", "zero1", "fp32"),
            ("flux2-klein", "lora", "ddp", "fp32"),
            ("krea2", "lora", "fsdp", "bf16"),
        ],
        lambda family, *_: family == "flux2-klein",
    ),
)
def test_two_ranks_choose_the_layers_that_one_does_and_learn_the_same(train, family, kind, layout, precision):
    job = {"family": family, "model": {"quantize": "w8a8"}, "method": {"kind": kind, "rank": 2}, "train": SGD}
    alone, run = train(**job), train(**job, hardware={"strategy": layout, "devices": 2, "precision": precision})
    assert Run(run.path).manifest.outlier_layers == alone.manifest.outlier_layers is not None
    # A last digit's difference can round an activation the other way, so not even fp32 is exact.
    assert relative_error(run, alone) < 0.02


@pytest.mark.export(False)
@pytest.mark.parametrize(
    "forced",
    [
        pytest.param({"compile": True}, marks=pytest.mark.exhaustive),
        pytest.param({"compile": True, "cuda_graphs": True}, marks=pytest.mark.gpu),
    ],
)
def test_a_compiled_and_checkpointed_run_learns_the_same(train, forced, monkeypatch):
    job = {"model": {"quantize": "w8a8"}, "train": SGD | {"buckets": False}}
    job["hardware"] = {"compile": False, "gradient_checkpointing": True}
    plain, choose = train("flux1", **job), Planner.choose

    def forcing(planner, *limit, without=(), **limits):
        option = choose(planner, *limit, **limits)
        return option._replace(plan=option.plan.model_copy(update=forced | dict.fromkeys(without, False)))

    monkeypatch.setattr(Planner, "choose", forcing)
    fast = train("flux1", **job)
    assert fast.read(Report).model_dump(include=set(forced)) == forced
    assert relative_error(fast, plain) < 0.1
