"""Attention's gradients are right on the GPUs where torch would choose cuDNN's kernel."""

import pytest
import torch

from tests.engine.weights import relative_error
from tests.support import write_photos
from tinct_core.config.job import Hardware
from tinct_core.engine.runtime.device import choose_device
from tinct_core.engine.speed import cudnn_attention
from tinct_core.engine.speed.kernels import fast_kernels


def two_kinds_of_block(query, key, value):
    """The second joins its output with other channels, so its gradient is a slice of a wider one."""
    attend = torch.nn.functional.scaled_dot_product_attention
    first = attend(query, key, value)
    second = attend(query, key, first).transpose(1, 2).flatten(2)
    return torch.cat([second, second.new_ones(*second.shape[:2], 512)], 2)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_kernel_gets_gradients_of_one_layout(monkeypatch, backend):
    strides = []

    def note(gradient: torch.Tensor) -> torch.Tensor:
        strides.append(gradient.stride())
        return gradient.clone()

    noting = torch.library.custom_op(f"test::note_{backend}", note, mutates_args=())
    noting.register_fake(torch.empty_like)
    noting.register_autograd(lambda context, gradient: noting(gradient))
    monkeypatch.setattr(cudnn_attention, "STOCK", lambda query, key, value: noting(query * key * value))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", cudnn_attention.attend)
    query, key, value = inputs = [torch.randn(2, 3, 128, 8, requires_grad=True) for _ in range(3)]
    blocks = torch.compile(two_kinds_of_block, backend=backend, fullgraph=True) if backend else two_kinds_of_block
    loss = blocks(*inputs).square().sum()
    strides.clear()
    gradients = torch.autograd.grad(loss, inputs)
    assert strides == [(3072, 8, 24, 1)] * 2
    torch.testing.assert_close(gradients, torch.autograd.grad((query**2 * key**2 * value).square().sum(), inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "offset", "compiled"), [(256, 0, False), (384, 0, True), (192, 4, False)])
def test_gradients_are_those_of_fp32(tokens, offset, compiled):
    """With the offset, all of a query's scores are below -100."""
    torch.manual_seed(0)
    noise = (
        torch.randn(3, 1, tokens, 4, 64, device="cuda") + torch.tensor([offset, -offset, 0]).view(3, 1, 1, 1, 1).cuda()
    )
    upstream = torch.randn(1, tokens, 4 * 64 + 512, device="cuda")

    def gradients(blocks, dtype):
        inputs = [tensor.bfloat16().to(dtype).transpose(1, 2).requires_grad_() for tensor in noise]
        return torch.stack(torch.autograd.grad(blocks(*inputs), inputs, upstream.to(dtype))).float()

    expected = gradients(two_kinds_of_block, torch.float32)
    with fast_kernels(choose_device(Hardware(precision="bf16"))):
        found = gradients(torch.compile(two_kinds_of_block) if compiled else two_kinds_of_block, torch.bfloat16)
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["flux1", "flux2-klein", "chroma", "sd3", "qwen-image", "z-image", "krea2", "sdxl"])
@pytest.mark.export(False)
def test_bf16_learns_what_fp32_does(train, tmp_path, family):
    """At 256 px, FLUX.1's tokens fill cuDNN's tiles."""
    options = {"optimizer": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "resolution": 256, "steps": 2}
    job = {"data": [{"path": str(write_photos(tmp_path / "large", [(256, 256)] * 2))}], "train": options}
    half, full = (train(family, **job, hardware={"precision": name, "compile": False}) for name in ("bf16", "fp32"))
    assert relative_error(half, full) < (0.12 if family == "chroma" else 0.08)  # Its error is 0.09 on a CPU too.
