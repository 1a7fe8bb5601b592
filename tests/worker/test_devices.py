import pytest

from tinct_core import gpus
from tinct_core.errors import Refusal
from tinct_worker.devices import find_devices, reserve


def test_a_job_is_confined_to_visible_gpus_that_no_other_job_has(settings, monkeypatch):
    monkeypatch.setattr(gpus, "_installed", lambda: [gpus.Gpu(f"GPU-{name}", "H100", (9, 0), 13000) for name in "abcd"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-a,3")
    devices, give_up = find_devices(None), lambda: False
    with reserve(settings, devices, 1, give_up) as first, reserve(settings, devices, 2, give_up) as second:
        assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in (first, second)] == ["GPU-c", "GPU-a,GPU-d"]
        with reserve(settings, devices, 1, give_up) as third:
            assert third is None
    with pytest.raises(Refusal, match="shows 3 GPU"):
        find_devices(4)


def test_a_small_job_does_not_overtake_a_large_one_that_waits(settings):
    devices, overtakers = ["GPU-a", "GPU-b", "GPU-c"], []

    def meanwhile():
        with reserve(settings, devices, 1, lambda: False) as small:
            overtakers.append(small)

    with reserve(settings, devices, 1, None), reserve(settings, devices, 3, meanwhile):
        assert overtakers == [None]
