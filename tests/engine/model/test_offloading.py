"""Offloaded weights come to the device by whole blocks, ahead of their use, and unchanged."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tinct_core.engine.model import offloading
from tinct_core.engine.model.quantization import quantize_and_offload


def blocks(count, width=4):
    return nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)) for _ in range(count))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_block_is_copied_once_in_each_direction_and_before_it_runs(monkeypatch, checkpointed):
    model, started, late = nn.ModuleDict({"up_blocks": blocks(3), "down_blocks": blocks(3)}), [], []
    in_order = [*model.down_blocks, *model.up_blocks]  # As in a UNet, they do not run in the order of their names.
    first_weights = [block[0].weight.data_ptr() for block in in_order]

    def start(tensors):
        started.append(first_weights.index(tensors[0].data_ptr()))
        (future := Future()).set_result([tensor.to("meta") for tensor in tensors])
        return future

    monkeypatch.setattr(offloading, "_copier_for", lambda device: SimpleNamespace(start=start))
    enter = offloading.Prefetcher._enter

    def entering(prefetcher, block):
        late.extend([block] * (block not in prefetcher._copies))
        enter(prefetcher, block)
        assert len(prefetcher._copies) <= 2

    monkeypatch.setattr(offloading.Prefetcher, "_enter", entering)
    quantize_and_offload(model.requires_grad_(False), torch.device("meta"), torch.float32, on_host=1)
    model.to("meta")
    for _ in range(3):
        started.clear(), late.clear()
        rows = torch.ones(2, 4, device="meta", requires_grad=True)
        for block in in_order:
            rows = checkpoint(block, rows, use_reentrant=False) if checkpointed else block(rows)
        rows.sum().backward()
    assert started == [2, 3, 4, 5, 3, 2, 1, 0]  # The two at each turn are still there.
    assert late == []


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_busy_gpu_computes_the_same_with_weights_that_are_larger_than_the_pinned_buffers(quantize):
    def gradient(on_host):
        torch.manual_seed(0)
        with torch.device("cuda"):
            model, input = nn.ModuleDict({"blocks": blocks(5, 6000)}), torch.randn(8192, 6000)
        model.requires_grad_(False).cpu()
        quantize_and_offload(model, torch.device("cuda", 0), torch.bfloat16, quantize, on_host=on_host)
        layers = nn.Sequential(*model.blocks).cuda()
        with torch.inference_mode():
            layers(input)
        return [torch.autograd.grad(layers(input.requires_grad_()).square().sum(), input)[0] for _ in range(2)]

    expected = gradient(on_host=0)[0]
    assert expected.any()
    assert all(torch.equal(found, expected) for share in (0.5, 1) for found in gradient(share))
