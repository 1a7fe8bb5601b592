"""The fused adapter layers give peft's outputs and gradients, and keep nothing of a weight's size."""

import copy
from types import SimpleNamespace

import pytest
import torch
from peft.tuners.lokr.layer import factorization
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support import usually
from tinct_core.config.job import Method
from tinct_core.engine.model.adapters.kinds import MAGNITUDE, Shape, add_adapters, matrices
from tinct_core.engine.model.quantization import quantize_and_offload
from tinct_core.engine.runtime.device import ComputeDevice
from tinct_core.engine.speed.adapters import dora, loha
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.speed.cuda_graphs import Recorder
from tinct_core.engine.tasks.self_test import adapters as trial
from tinct_core.models.adapters import kronecker_groups
from tinct_core.models.profile import Count, Layer
from tinct_core.planner.adapters import adapter_weights, added_flops

ADAPTERS = {
    "lora": ("lora", 4, {}),
    "dora": ("dora", 4, {}),
    "loha": ("loha", 3, {}),
    "loha multiplied out": ("loha", 12, {}),
    "lokr": ("lokr", 2, {}),
    "lokr with a whole factor": ("lokr", 64, {"factor": 4}),
}
THIN = [name for name in ADAPTERS if name != "loha multiplied out"]
LAYERS = {
    "linear": (lambda: nn.Linear(96, 120), (2, 5, 96)),
    "no bias": (lambda: nn.Linear(120, 96, bias=False), (1, 120)),
    "3x3": (lambda: nn.Conv2d(48, 60, 3, stride=2, padding=1), (2, 48, 6, 5)),
    "1x1": (lambda: nn.Conv2d(48, 60, 1, bias=False), (2, 48, 3, 4)),
}


def plain_and_fused(adapter, layer="linear", quantize="none", device="cpu", dtype=torch.float32):
    """Returns peft's layer with weights as after training, a fused copy, and an input."""
    torch.manual_seed(0)
    (kind, rank, options), (build, shape), device = ADAPTERS[adapter], LAYERS[layer], torch.device(device)
    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Sequential(build()))}).requires_grad_(False).to(dtype)
    job = SimpleNamespace(seed=0, method=Method(kind=kind, **options))
    add_adapters(model, "unet", {"blocks.0.0": Shape(rank, rank / 2)}, job)
    for name, matrix in matrices(model.blocks[0][0]).items():
        matrix.data.add_(torch.randn_like(matrix) / 10 + (name == MAGNITUDE))
    if quantize != "none":
        quantize_and_offload(model, device, dtype, quantize, on_host=1)
    plain = model.to(device).eval().blocks[0][0]
    fused = copy.deepcopy(plain)
    fuse_adapters(fused, device)
    assert dict(fused.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    return plain, fused, torch.randn(shape).to(device, dtype).requires_grad_()


def results(layer, input, run=None):
    """Returns the output, and the gradients of the input and of the adapter's weights."""
    with torch.autocast(input.device.type, input.dtype, enabled=input.dtype != torch.float32, cache_enabled=False):
        output = (layer if run is None else run)(input).float()
    return [output.detach(), *torch.autograd.grad(output.square().sum() / 16, [input, *matrices(layer).values()])]


def assert_near(actual, expected, bound):
    errors = [
        (ours - theirs).float().norm() / theirs.float().norm() for ours, theirs in zip(actual, expected, strict=True)
    ]
    assert all(error < bound for error in errors), errors


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_outputs_and_gradients_are_pefts_also_when_checkpointed_and_in_half_precision(adapter, layer):
    plain, fused, input = plain_and_fused(adapter, layer)
    expected = results(plain, input)
    assert not torch.allclose(expected[0], plain.base_layer(input), atol=0.01)
    assert_near(results(fused, input), expected, 1e-5)
    assert_near(results(fused, input, lambda input: checkpoint(fused, input, use_reentrant=False)), expected, 1e-5)
    with torch.no_grad():
        assert_near([fused(input)], expected[:1], 1e-5)
    for dtype, bound in ((torch.bfloat16, 0.03), (torch.float16, 0.004)):
        assert_near(results(*plain_and_fused(adapter, layer, dtype=dtype)[1:]), expected, bound)


@pytest.mark.parametrize("quantize", usually(["int8", "fp8", "nf4"], "int8"))
@pytest.mark.parametrize("layer", ["linear", "no bias"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_quantized_base_is_called_once_and_gives_pefts_gradients(adapter, layer, quantize):
    plain, fused, input = plain_and_fused(adapter, layer, quantize)
    expected, calls = results(plain, input), []
    fused.base_layer.register_forward_hook(lambda *_: calls.append(1))
    assert_near(results(fused, input), expected, 1e-5)
    assert len(calls) == 1


class LargestNewTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.values = max(self.values, *(tensor.numel() for tensor in tree_leaves(result) if tensor is not None))
        return result


@pytest.mark.parametrize("layer", ["linear", "3x3"])
@pytest.mark.parametrize("adapter", THIN)
def test_no_matrix_of_the_weights_size_is_built(adapter, layer):
    plain, fused, input = plain_and_fused(adapter, layer)
    for candidate in (plain, fused):
        with LargestNewTensor() as largest:
            results(candidate, input)
        assert (largest.values >= plain.base_layer.weight.numel()) == (candidate is plain and adapter != "lora")


@pytest.mark.parametrize("adapter", [name for name in ADAPTERS if name[:4] in ("loha", "lokr")])
def test_little_but_the_input_and_the_adapter_is_saved(adapter):
    _, fused, input = plain_and_fused(adapter)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.update({tensor.data_ptr(): tensor}), id):
        fused(input)
    needed = [input, fused.base_layer.weight, *matrices(fused).values()]
    ranks = input[..., 0].numel() * 3**2
    assert sum(tensor.numel() for tensor in saved.values()) <= sum(tensor.numel() for tensor in needed) + ranks


def test_a_doras_row_of_zeros_gives_its_bias():
    _, fused, input = plain_and_fused("dora")
    for matrix in (fused.base_layer.weight, matrices(fused)["lora_B"], matrices(fused)[MAGNITUDE]):
        matrix.data[0] = 0
    fused.cache_norms(None)
    output, *gradients = results(fused, input)
    assert (output[..., 0] == fused.base_layer.bias[0]).all()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_loha_does_not_overflow_fp16_where_its_output_does_not():
    plain, fused, input = plain_and_fused("loha", dtype=torch.float16)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert_near([fused(input * 6000)], [plain(input * 6000)], 0.01)


@pytest.mark.parametrize(
    ("device", "backend", "adapter"),
    [
        *(("cpu", "aot_eager", adapter) for adapter in ("dora", "loha", "lokr")),
        *(pytest.param("cuda", "inductor", adapter, marks=pytest.mark.gpu) for adapter in ("dora", "loha", "lokr")),
    ],
)
def test_it_compiles_as_one_graph_and_on_a_gpu_is_captured(device, backend, adapter):
    torch.compiler.reset()
    for layer in ("linear", "3x3"):  # Only transformer blocks are compiled, which have no convolution.
        plain, fused, input = plain_and_fused(adapter, layer, device=device, dtype=torch.bfloat16)
        run = torch.compile(fused, backend=backend, fullgraph=True) if layer == "linear" else fused
        actual = results(fused, input, run)
        assert_near(actual, results(plain, input), 0.04)
        if device == "cuda":

            def work(fused=fused, input=input, run=run, actual=actual):
                actual[:] = results(fused, input, run)

            (recorder := Recorder()).rehearse(work)
            replay = recorder.record(work)
            for matrix in (*matrices(plain).values(), *matrices(fused).values()):
                matrix.data.mul_(1.5)
            replay()
            assert_near(actual, results(plain, input), 0.04)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("adapter", [name for name in ADAPTERS if name[:4] in ("loha", "lokr")])
def test_the_planner_knows_a_layers_weights_and_arithmetic(adapter, layer):
    _, fused, input = plain_and_fused(adapter, layer)
    kind, rank, options = ADAPTERS[adapter]
    method, shape = Method(kind=kind, rank=rank, **options), tuple(fused.base_layer.weight.shape)
    planned = Layer("", shape, "attention", True, Count())
    assert adapter_weights(method, planned) == sum(matrix.numel() for matrix in matrices(fused).values())
    if layer == "linear":
        with FlopCounterMode(display=False) as counter:
            fused(input.repeat(100, 1, 1)).sum().backward()
        added = counter.get_total_flops() / 1000 - 4 * planned.weights
        assert added == pytest.approx(added_flops(method, planned, fused=True), rel=0.25)


@pytest.mark.parametrize("factor", [None, 1, 4, 7, 16, 1000])
def test_the_planner_splits_a_lokr_as_peft_does(factor):
    for size in (4, 127, 320, 640, 3072, 15360):
        assert kronecker_groups(size, factor) == factorization(size, factor or -1)[0]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_self_tests_trial_passes_with_room_to_spare(device, precision, monkeypatch):
    monkeypatch.setattr(trial, "choose_device", lambda _: ComputeDevice(torch.device(device), device, precision))
    monkeypatch.setattr(trial, "ROUNDING", trial.ROUNDING / 3)
    assert (result := trial.try_fused_adapters()).status == "passed", result


@pytest.mark.parametrize(
    ("title", "owner", "name", "spoil"),
    [("LoHa", loha, "_d_pairs", lambda pair: pair[::-1]), ("DoRA", dora.DoraMixin, "_inverse_norms", torch.sqrt)],
)
def test_the_self_tests_trial_notices_a_fault(title, owner, name, spoil, monkeypatch):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: spoil(right(*args)))
    result = trial.try_fused_adapters()
    assert (result.status, title in result.detail) == ("failed", True)


@pytest.mark.parametrize("factor", [0.02, 0.25, 1.001, 10])
def test_in_bf16_a_dora_is_as_exact_as_its_base_however_far_its_magnitudes_have_moved(factor):
    """The error is measured against the larger of a row's output before and after it is scaled."""
    _, fused, input = plain_and_fused("dora", "no bias")
    layer = matrices(fused)
    layer["lora_B"].data.zero_()
    layer[MAGNITUDE].data = factor * fused.base_layer.weight.norm(dim=1)
    unscaled = fused.base_layer(input)
    error = results(fused, input.bfloat16())[0] - factor * unscaled
    assert error.norm() < 0.01 * max(1, factor) * unscaled.norm()
