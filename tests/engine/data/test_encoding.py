"""Pictures that are encoded in batches, as on a GPU, and the base's files that are read meanwhile."""

import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.ranks import before
from tests.engine.weights import model_of
from tinct_core.engine.data import cache
from tinct_core.engine.model import loading, read_ahead
from tinct_core.engine.model.family import Family
from tinct_core.runs.run import BaseFingerprint

pytestmark = pytest.mark.export(False)


@pytest.mark.parametrize(("device", "rounding"), [("cpu", 1e-5), pytest.param("cuda", 1e-2, marks=pytest.mark.gpu)])
def test_a_latent_does_not_depend_on_its_batch_which_is_halved_if_it_does_not_fit(
    train, settings, monkeypatch, device, rounding
):
    def latents(pixels):
        shutil.rmtree(folder := settings.folder("cache") / "latents", ignore_errors=True)
        monkeypatch.setitem(cache.PIXELS_AT_ONCE, device, pixels)
        train("flux1", train={"steps": 1, "batch_size": 5})  # A UNet on a GPU would first encode some for its probe.
        return {path.name: load_file(path) for path in folder.glob("*.safetensors")}

    def fit(family, pixels):
        sizes.append(len(pixels))
        if len(pixels) > 2:
            raise torch.OutOfMemoryError

    alone, sizes = latents(0), []
    before(Family, "encode_images", fit, monkeypatch.setattr)
    torch.testing.assert_close(latents(3 * 64 * 64), alone, rtol=rounding, atol=rounding)
    assert (len(alone), sorted(sizes)) == (5, [1, 1, 1, 2, 3])  # The three squares fail together.


@torch.no_grad()
def test_a_large_picture_with_a_plain_background_is_encoded_in_full_precision():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 1), torch.nn.GroupNorm(16, 32))
    rows = torch.full((512, 512, 3), 255, dtype=torch.uint8)
    rows[200:232, 200:232].random_(256)
    pixels = rows.permute(2, 0, 1)[None]  # As Pillow lays them out.
    family = SimpleNamespace(encode_images=lambda batch: [layers(batch)] * 2)
    [(_, encoded)] = cache._encode_pictures(family, [cache._Decoded(None, pixels, None)], torch.device("cpu"))
    exact = layers.double()(pixels.double() / 127.5 - 1)[0]
    assert (encoded.mean - exact).norm() / exact.norm() < 1e-5


def test_the_base_is_hashed_once_in_the_background_while_pictures_are_encoded(train, bases, monkeypatch):
    unet, hashed, hash_file = next((bases("sd15") / "unet").glob("*.safetensors")), [], loading.cached_sha256
    is_encoding, is_read, read_through = threading.Event(), threading.Event(), read_ahead._read_through

    def slow_hash(folder, path):
        hashed.append(path)
        assert path != unet or is_encoding.wait(30)
        return hash_file(folder, path)

    def encode(*_):
        is_encoding.set()
        assert is_read.wait(30)

    monkeypatch.setattr(loading, "cached_sha256", slow_hash)
    monkeypatch.setattr(read_ahead, "_read_through", lambda *arguments: (read_through(*arguments), is_read.set()))
    before(Family, "encode_images", encode, monkeypatch.setattr)
    run = train(train={"steps": 1})
    assert hashed.count(unet) == 1
    assert run.read(BaseFingerprint).fingerprint == model_of(run).fingerprint()
