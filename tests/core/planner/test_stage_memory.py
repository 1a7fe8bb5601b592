"""The memory of the stages other than training."""

from dataclasses import replace

from tests.cards import gpu, workload
from tinct_core.planner import stage_memory
from tinct_core.planner.forecast import forecast
from tinct_core.planner.search import Planner
from tinct_core.planner.stage_memory import StageMemory
from tinct_core.planner.workload import Preparation
from tinct_core.system import host_memory
from tinct_core.system.settings import GIB

PREVIEWS = {"prompts": ["a", "b", "c", "d"], "class_prompts": [], "guidance": 5, "steps": 20, "prompt_scorer": "a/b"}


def ways(job, device):
    planner = Planner(job, device)
    return StageMemory(planner, planner.best.plan).stages()


def test_each_stage_takes_a_smaller_way_only_where_it_must():
    job = replace(workload("qwen-image", side=1536, samples=PREVIEWS), preparation=Preparation(8_000_000_000))
    assert {way.words for way in ways(job, gpu(141)).values()} == {""}
    small = ways(job, gpu(12))
    assert [stage for stage, way in small.items() if way.words] == ["encoding", "previews", "sheet"]
    assert all(way.footprint.device <= 12 * GIB for stage, way in small.items() if stage != "training")
    assert "at a time" in small["previews"].words
    assert "in tiles" in small["sheet"].words


def test_the_scorers_take_host_memory_and_verification_holds_no_base():
    unscored = PREVIEWS | {"scorer": "none", "prompt_scorer": "none"}
    scored, plain = (ways(workload("flux1", samples=samples), gpu(80)) for samples in (PREVIEWS, unscored))
    assert 0.8 * GIB < scored["previews"].footprint.host - plain["previews"].footprint.host < GIB
    assert scored.keys() - plain.keys() == {"sheet"}
    assert scored["export"].footprint.device < 2 * GIB < 22 * GIB < scored["loading"].footprint.device


def test_the_forecast_gives_every_stage_and_names_its_way():
    outlook = forecast(workload("sdxl", samples=PREVIEWS), [gpu(8, 16)])
    assert list(outlook.memory_by_stage) == ["encoding", "loading", "training", "previews", "export", "sheet"]
    assert outlook.memory_by_stage["training"] == outlook.memory
    assert "(decoded in tiles of 512 px)" in " ".join(outlook.reasons)


def test_the_vae_and_the_previews_get_what_they_took_on_a_gpu():
    """An H200's peaks at 1024 px, in MiB: the VAE's on one picture, and FLUX.1's on four."""
    job = workload("flux1", samples=PREVIEWS | {"guidance": 3.5})
    for predicted, measured in (
        (stage_memory.BYTES_TO_ENCODE_A_PIXEL, 3091),
        (stage_memory.BYTES_TO_DECODE_A_PIXEL, 4882),
        (stage_memory.denoising_bytes(job, "bf16", 4) / 2**20, 1859),
    ):
        assert measured <= predicted < 1.2 * measured


def test_a_containers_limit_counts_without_its_cached_files(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert host_memory.free_host_memory() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.free_host_memory() > 1000
