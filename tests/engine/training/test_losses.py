"""A loss is a function of the module and the batch, and assumes nothing about the latents' axes."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.engine.data.support import batches_of
from tests.engine.recording import TapeRecorder
from tests.engine.weights import model_of, relative_error, training_module_of
from tinct_core.config.job import Train
from tinct_core.engine.checkpoint.state import latest_checkpoint
from tinct_core.engine.model import training_module as training_module_file
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.noise import Flow
from tinct_core.engine.speed import cuda_graphs
from tinct_core.engine.speed.adapters.fusing import fuse_adapters
from tinct_core.engine.speed.gradient_checkpointing import apply_gradient_checkpointing

pytestmark = pytest.mark.export(False)

SGD = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "steps": 2}


def anchored_loss(module, batch):
    """MSE, plus a pull towards the base's prediction, which takes a second pass with the adapter off."""
    prediction = module.predict(batch)
    with module.adapters_disabled():
        base = module.predict(batch)
    return ((prediction - batch.targets).square() + 10 * (prediction - base).square()).flatten(1).mean(1)


def test_a_loss_with_a_second_pass_gives_the_plain_value_and_gradients_on_the_fast_paths(train, settings, monkeypatch):
    run = train(train=SGD)
    batches = batches_of(run, settings)
    batch = batches.collate(batches.examples.at(1)[:1] * 2)
    plain, fast = (training_module_of(run, checkpoint=latest_checkpoint(run)) for _ in range(2))

    inputs = batch.latents, batch.timesteps, batch.conditioning
    prediction, base = plain.family.predict(*inputs), model_of(run).load({"unet": torch.float32}).predict(*inputs)
    error, drift = ((prediction - target).square().mean((1, 2, 3)) for target in (batch.targets, base))
    assert (10 * drift > 1e-3 * error).all()  # Or the second pass could be wrong unnoticed.
    expected = (error + 10 * drift) * batch.weights
    gradients = torch.autograd.grad(expected.sum(), list(plain.trainable().values()))

    fast.loss = anchored_loss
    fuse_adapters(fast)
    apply_gradient_checkpointing(fast, None)
    monkeypatch.setattr(cuda_graphs, "Recorder", TapeRecorder)
    assert_close(cuda_graphs.GraphedPasses(fast).backward(batch, 1.0, last=True), expected.detach())
    assert_close([weight.grad for weight in fast.trainable().values()], list(gradients), atol=1e-6, rtol=1e-4)


def use_anchored_loss(rank, patch=setattr):
    patch(training_module_file, "denoising_loss", anchored_loss)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_loss_with_a_second_pass_learns_the_same_under_a_strategy(train, in_ranks, monkeypatch, strategy):
    with_mse = train(train=SGD)
    use_anchored_loss(0, monkeypatch.setattr)
    in_ranks(use_anchored_loss)
    single = train(train=SGD)
    assert relative_error(train(train=SGD, hardware={"devices": 2, "strategy": strategy}), single) < 1e-4
    assert relative_error(with_mse, single) > 1e-2


def test_clips_are_noised_and_scored_like_pictures(train):
    frames, rng = torch.zeros(4, 3, 8, 8), np.random.default_rng(0)
    options = Train.model_construct(noise_offset=100)  # More than a job may set, so that the offset stands out.
    noised = [Flow(lambda tokens: 1, options).draw(frames, rng) for _ in range(2)]
    targets, masks = torch.stack([example.target for example in noised]), torch.ones(2, 1, 3, 8, 8)
    assert targets.std((2, 3, 4)).max() < 2  # A channel's offset is the same in all of its frames.
    masks[:, :, 0] = 0
    batch = Batch(
        latents=torch.stack([example.latents for example in noised]),
        timesteps=torch.ones(2),
        conditioning={"control": torch.randn_like(targets)},
        captions=["", ""],
        targets=targets,
        masks=masks,
        weights=torch.tensor([0.25, 0.75]),
        huber_thresholds=torch.tensor([0.1, 0.5]),
    )
    module = training_module_of(train(train={"steps": 1}))
    module.memory_format = torch.channels_last  # It exists only for four axes.
    module.family.predict = lambda latents, timesteps, conditioning: latents + conditioning["control"]
    errors = (batch.latents + batch.conditioning["control"] - targets)[:, :, 1:]
    huber = [(2 * c * ((error**2 + c**2).sqrt() - c)).mean() for error, c in zip(errors, (0.1, 0.5), strict=True)]
    assert_close(module(batch), torch.stack(huber) * batch.weights * 2 / 3)
