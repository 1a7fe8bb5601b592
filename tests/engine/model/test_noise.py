"""The range of timesteps, their stratification, multi-resolution noise, and the captions of output preservation."""

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d

from tests.support import small_job
from tinct_core.config.job import Train
from tinct_core.config.job_file import parse_job
from tinct_core.data.buckets import Size
from tinct_core.data.captions import class_caption
from tinct_core.data.records import Picture
from tinct_core.engine.data.examples import Examples
from tinct_core.engine.model.noise import Diffusion, Flow
from tinct_core.engine.optim.schedules import lr_factor

CLEAN = torch.zeros(1, 2, 2)
ALPHAS = tuple(np.linspace(0.99, 0.01, 1000))
PROCESSES = {
    "diffusion": lambda **options: Diffusion(ALPHAS, False, Train(**options)),
    "logit-normal": lambda **options: Flow(lambda tokens: 3, Train(**options)),
    "mode": lambda **options: Flow(lambda tokens: 1, Train(timesteps="mode", **options)),
}


def examples_of(batch_size, seed=0, caption="sks dog", **changes):
    train = {"batch_size": batch_size, "stratified_timesteps": True}
    job = parse_job(small_job("/base", "/data", seed=seed, train=train, **changes))
    picture = Picture(file="a.png", sha256="a", caption=caption, original=Size(64, 64), bucket=Size(64, 64), source=0)
    return Examples(job, [picture], [picture.model_copy(update={"source": None})] * job.has_class_pictures)


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_a_range_cuts_the_distribution_and_keeps_its_shape(process):
    whole, cut, rng = process(), process(min_timestep=200, max_timestep=700), np.random.default_rng(0)
    every = np.array([whole.timestep_at(quantile, CLEAN.shape) for quantile in np.linspace(0, 1, 4000)])
    expected = np.quantile(every[(every >= 200) & (every < 700)], quantiles := [0.1, 0.5, 0.9])
    assert [cut.draw(CLEAN, rng, quantile).timestep for quantile in quantiles] == pytest.approx(expected, abs=2)
    drawn = [cut.draw(CLEAN, rng).timestep for _ in range(300)]
    assert 200 <= min(drawn) < max(drawn) < 700
    assert np.median(drawn) == pytest.approx(expected[1], abs=40)
    assert 0 <= process(max_timestep=1).draw(CLEAN, rng).timestep <= 1


@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_stratified_timesteps_cover_any_few_steps_evenly_for_subject_and_class(batch_size):
    examples = examples_of(batch_size, prior={"prompt": "dog"})
    for first in (1, 8, 10**6):
        window = [example for step in range(first, first + 24 // batch_size) for example in examples.at(step)]
        for is_class in (False, True):
            drawn = [examples.stratified_quantile(each) for each in window if (each.slot >= batch_size) == is_class]
            assert np.diff([0, *sorted(drawn), 1]).max() < 2 / 24  # Independent draws leave a gap of about 3.8 / 24.


def test_a_stratified_timestep_is_uniform_over_seeds():
    quantiles = [(each := examples_of(1, seed)).stratified_quantile(*each.at(5)) for seed in range(200)]
    assert np.abs(np.sort(quantiles) - np.linspace(0, 1, 200)).max() < 0.12


def test_multi_resolution_noise_has_unit_variance_and_more_of_it_in_large_patches():
    def noise(shape, **options):
        return PROCESSES["diffusion"](**options).draw(torch.zeros(shape), np.random.default_rng(0)).target

    def coarse_variance(**options):
        return float(avg_pool2d(noise((16, 64, 48), **options), 8).var())

    assert float(noise((4, 3, 16, 24), multires_noise_levels=6).std()) == pytest.approx(1)
    weak, strong = (coarse_variance(multires_noise_levels=6, multires_noise_discount=each) for each in (0.3, 0.8))
    assert coarse_variance() == pytest.approx(1 / 64, rel=0.2)
    assert 1.1 / 64 < weak < strong / 2


def test_a_schedule_falls_to_its_floor_after_a_warm_up_from_zero():
    options = Train(schedule="cosine", schedule_floor=0.2, warmup_steps=10)
    assert [lr_factor(options, step, 110) for step in (1, 11, 61, 111)] == pytest.approx([0.1, 1, 0.6, 0.2])


@pytest.mark.parametrize(
    ("caption", "triggers", "expected"),
    [
        ("a photo of sks dog, SKS dog", ["sks dog"], "a photo of dog, dog"),
        ("a sks dog in tasks", ["sks"], "a dog in tasks"),
        ("sks, collar, grass", ["sks,collar, "], "dog, grass"),
        ("sks, dog, grass", ["sks, dog"], "dog, grass"),
        ("sks dog, sks on grass", ["sks Dog"], "dog, dog on grass"),
        ("sks puppy beside zwx", ["sks", "sks puppy", "zwx"], "dog beside dog"),
        ("sks, 一只sks在草地上", ["sks"], "dog, 一只dog在草地上"),
        ("a sks puppy, a sks on grass", ["a sks puppy"], "dog, a dog on grass"),
        ("dog sks, sks on grass", ["dog sks"], "dog, dog on grass"),
        ("grass, collar, sks", ["sks, collar"], "grass, dog, dog"),
        ("sks, sksé", ["sks"], "dog, sksé"),
        ("a cat", ["sks", ","], "dog"),
        ("", ["sks"], "dog"),
    ],
)
def test_the_class_takes_the_place_of_every_trigger(caption, triggers, expected):
    assert class_caption(caption, triggers, "dog") == expected


def test_a_twin_lacks_the_triggers_of_other_sources_too():
    data = [{"path": "/data", "trigger": "sks"}, {"path": "/other", "trigger": "zwx"}]
    examples = examples_of(1, caption="sks beside zwx", data=data, prior={"kind": "output", "prompt": "dog"})
    assert examples.preserving(*examples.at(1)).caption == "dog beside dog"


@pytest.mark.parametrize("steps", [5, 100])
def test_the_caption_of_every_twin_is_cached(steps):
    data = {"path": "/data", "trigger": "sks", "shuffle_tags": True, "tag_dropout": 0.2, "caption_dropout": 0.2}
    examples = examples_of(1, caption="a, sks, b, c", data=[data], prior={"kind": "output", "prompt": "dog"})
    twins = {examples.preserving(*examples.at(step)).caption for step in range(1, steps + 1)}
    assert len(twins) > 2
    assert all("dog" in caption and "sks" not in caption for caption in twins)
    assert twins <= set(examples.captions(steps))
