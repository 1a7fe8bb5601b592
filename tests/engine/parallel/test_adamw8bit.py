"""8-bit AdamW on shards updates as it does in one process, and its checkpoints move between the strategies."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from tests.engine.parallel.support import LAYOUTS, rewound
from tests.engine.weights import identical, relative_error, weights
from tests.support import usually
from tinct_core.config.job import Train
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.optim.optimizers import build_optimizer
from tinct_core.engine.parallel import adamw8bit
from tinct_core.engine.parallel.adamw8bit import Shard, ShardedMoments

pytestmark = pytest.mark.export(False)

CUTS = {
    (70, 61): [0, 1000, 1010, 4270],  # Three ranks share a block, and the last block is short.
    (64, 64): [0, 2048, 4096, 4096],  # The cuts lie between blocks, and a rank has nothing.
    (41, 101): [0, 0, 4100, 4141],  # The short block is shared.
    (300,): [0, 100, 290, 300],  # Its state is fp32.
}
RANKS = 3
IN_BITSANDBYTES = threading.Lock()


def one_at_a_time(update):
    """Real ranks are processes, and never share the state of bitsandbytes' kernels as these threads would."""

    def locked(*arguments):
        with IN_BITSANDBYTES:
            update(*arguments)

    return locked


@pytest.fixture
def threads_as_ranks(monkeypatch):
    """Returns a function that runs another once for each rank, with sums over the threads as `all_reduce`."""
    local, barrier, tensors = threading.local(), threading.Barrier(RANKS, timeout=30), {}

    def all_reduce(tensor):
        tensors[local.rank] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(tensors.values()))
        barrier.wait()

    def as_rank(function, rank):
        local.rank = rank
        return function(rank)

    ranks = SimpleNamespace(get_rank=lambda: local.rank, get_world_size=lambda: RANKS, all_reduce=all_reduce)
    monkeypatch.setattr(adamw8bit, "dist", ranks)
    with ThreadPoolExecutor(RANKS) as pool:
        yield lambda function: list(pool.map(as_rank, [function] * RANKS, range(RANKS)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_cuts_give_the_weights_and_the_state_of_one_process_also_when_resumed(threads_as_ranks, device):
    torch.manual_seed(0)
    options, device = Train(optimizer="adamw8bit", learning_rate=0.01, weight_decay=0.1), torch.device(device)
    whole = {f"unet.{index}": torch.randn(shape, device=device) for index, shape in enumerate(CUTS)}
    optimizer = build_optimizer(options, whole)

    def state():
        entries = ((name, optimizer.state.get(weight, {})) for name, weight in whole.items())
        return {(name, key): value for name, values in entries for key, value in values.items() if key != "step"}

    def step_on(rank):
        spans = [slice(*list(pairwise(cuts))[rank]) for cuts in CUTS.values()]

        def own(tensors):
            return torch.cat([tensor.flatten()[span] for tensor, span in zip(tensors, spans, strict=True)])

        flat, shards, offset = own(whole.values()), [], 0
        for (name, weight), span in zip(whole.items(), spans, strict=True):
            shards.append(Shard(name, weight.shape, span.start, span.stop - span.start, flat, offset))
            offset += shards[-1].length
        sharded = build_optimizer(options, {"unet.flat": flat})
        sharded.update_step = one_at_a_time(sharded.update_step)
        moments = ShardedMoments(sharded, shards, device)
        moments.load((*key, value) for key, value in state().items())
        sharded.state[flat].update({"step": step} if step else {})
        flat.grad = own(weight.grad for weight in whole.values())
        sharded.step()
        return flat, own, {(name, key): value for name, key, value in moments.gathered()}

    for step in range(3):  # noqa: B007 (`step_on` reads it)
        for weight in whole.values():
            weight.grad = torch.randn_like(weight) ** 3
        results = threads_as_ranks(step_on)
        optimizer.step()
        for flat, own, gathered in results:
            # A CPU rounds the last few values of a tensor otherwise than those in its vectors.
            torch.testing.assert_close(flat, own(whole.values()), rtol=0, atol=1e-6)
            torch.testing.assert_close(gathered, state(), rtol=1e-6, atol=1e-7)
    assert {value.dtype for (_, key), value in state().items() if key == "state1"} == {torch.uint8, torch.float32}


def state_of(run):
    return {(name, key): value for name, key, value in latest_checkpoint(run).optimizer_state()}


SHARDED = [layout for layout in LAYOUTS if layout != "ddp"]
JOB = {
    "method": {"kind": "full", "text_encoder": True},
    "train": {"optimizer": "adamw8bit", "steps": 3, "batch_size": 2, "checkpoint_every": 2, "ema_decay": 0.5},
}


@pytest.mark.parametrize("layout", usually(SHARDED, "zero2"))
def test_a_run_of_one_process_goes_on_sharded_and_saves_the_same_kind_of_state(train, layout):
    alone = train(**JOB)
    moved = train(**JOB, into=rewound(alone, "moved"), hardware={**LAYOUTS[layout], "devices": 2})
    assert relative_error(moved, alone) < 1e-4
    ours, theirs = state_of(moved), state_of(alone)
    assert {key: (value.shape, value.dtype) for key, value in ours.items()} == {
        key: (value.shape, value.dtype) for key, value in theirs.items()
    }
    codes = [key for key, value in theirs.items() if value.dtype == torch.uint8]
    assert torch.cat([(ours[key] != theirs[key]).flatten() for key in codes]).float().mean() < 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", SHARDED)
def test_a_sharded_run_learns_what_one_process_does_and_resumes_exactly_or_in_one_process(train, layout):
    hardware = {**LAYOUTS[layout], "devices": 2}
    run = train(**JOB, hardware=hardware)
    print(f"\n8-bit {layout} {(error := relative_error(run, train(**JOB))):.1e}")
    assert error < 2e-3  # A gradient's last bit can change a moment's code.
    resumed = train(**JOB, into=rewound(run, "resumed"), hardware=hardware)
    assert identical(weights(resumed), weights(run))
    assert identical(state_of(resumed), state_of(run))
    assert relative_error(train(**JOB, into=rewound(run, "alone")), run) < 1e-4
