"""Finding a profile: shipped, cached, or traced in a process of its own."""

import json
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

from tests.cards import published_config
from tinct_core.families.catalog import FAMILIES
from tinct_core.models import profile_store
from tinct_core.models.profile_store import SHARED_CACHE, TraceError, profile_of, profiles_of

SDXL = FAMILIES["sdxl"]
SMALL_CLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def tracers(monkeypatch):
    """Makes this process one without the engine and with a cache of its own. Lists the tracers that it starts."""
    monkeypatch.delitem(sys.modules, "tinct_core.engine", raising=False)
    monkeypatch.delenv(SHARED_CACHE)
    monkeypatch.setattr(profile_store, "SECONDS_REMEMBERED", float("inf"))
    profile_store._run_tracer.cache_clear()
    started, spawn = [], profile_store.spawn
    monkeypatch.setattr(
        profile_store, "spawn", lambda *args, **kwargs: started.append(spawn(*args, **kwargs)) or started[-1]
    )
    return started


def test_a_fine_tune_of_a_known_base_needs_no_trace(tracers):
    published = published_config("sdxl", "unet")
    spelt_out = {"layers_per_block": 2, "class_embed_type": None, "only_cross_attention": False, "act_fn": "silu"}
    irrelevant = {"_name_or_path": "me/mine", "sample_size": 64, "upcast_attention": None, "from_a_later_release": 1}
    fine_tune = {key: value for key, value in published.items() if key != "in_channels"} | spelt_out | irrelevant
    assert profile_of(SDXL, "unet", fine_tune) is profile_of(SDXL, "unet", published)
    assert profile_of(SDXL, "unet", fine_tune).weights == 2_567_463_684
    clip = published_config("sdxl", "text_encoder") | {"dtype": "float16", "dropout": 0.0, "eos_token_id": 49407}
    assert profile_of(SDXL, "text_encoder", clip).weights == 123_060_480
    t5 = published_config("flux1", "text_encoder_2") | {"num_decoder_layers": 24, "is_gated_act": True}
    assert profile_of(FAMILIES["flux1"], "text_encoder_2", t5).weights == 4_762_310_656
    assert not tracers


def test_other_configs_are_traced_in_one_process_for_all_who_ask_at_the_same_time(tracers, settings):
    configs = {"text_encoder": SMALL_CLIP, "text_encoder_2": SMALL_CLIP | {"intermediate_size": 48}}
    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(lambda _: profiles_of(SDXL, configs), range(3))
    assert (others, len(tracers)) == ([first] * 2, 1)
    assert first["text_encoder"].layer_shapes()["encoder.layers.1.mlp.fc1"] == (32, 16)
    assert (48, 16) in first["text_encoder_2"].layer_shapes().values()
    assert len(list(settings.home.glob("cache/profiles/sdxl-*.json"))) == 2


def test_a_process_that_goes_on_to_train_traces_by_itself_and_gets_its_memory_limit_back(tracers):
    limit = resource.getrlimit(resource.RLIMIT_DATA)
    with profile_store.tracing_in_this_process():
        assert (32, 16) in profile_of(SDXL, "text_encoder", SMALL_CLIP).layer_shapes().values()
    assert (tracers, resource.getrlimit(resource.RLIMIT_DATA)) == ([], limit)


def test_a_trace_in_this_process_is_ended_too_if_it_takes_too_long(tracers, monkeypatch):
    component = import_module(profile_store.TRACER)
    handler = signal.getsignal(signal.SIGALRM)
    monkeypatch.setattr(profile_store, "SECONDS_TO_TRACE", 0.1)
    monkeypatch.setattr(component, "_profile", lambda *_: time.sleep(10))
    with profile_store.tracing_in_this_process(), pytest.raises(TraceError, match="took over"):
        profile_of(SDXL, "text_encoder", SMALL_CLIP)
    assert (tracers, signal.getsignal(signal.SIGALRM)) == ([], handler)


def test_a_trace_that_takes_too_long_is_ended_and_not_tried_again_at_once(tracers, monkeypatch):
    monkeypatch.setattr(profile_store, "SECONDS_TO_TRACE", 0.1)
    for _ in range(2):
        with pytest.raises(TraceError, match="took over"):
            profile_of(SDXL, "text_encoder", SMALL_CLIP)
    (tracer,) = tracers
    assert tracer.poll() is not None


@pytest.mark.exhaustive
def test_a_config_that_would_exhaust_the_memory_is_refused(tracers):
    """This table of positions is made in host RAM, also for a model that has no weights."""
    with pytest.raises(TraceError, match=r"(?i)memory"):
        profile_of(
            FAMILIES["z-image"],
            "transformer",
            {"dim": 10**6, "n_heads": 1, "n_kv_heads": 1, "axes_dims": [10**6 - 4, 2, 2]},
        )


@pytest.mark.parametrize(
    "config",
    [
        [],
        {"layers_per_block": 10**9},
        {"block_out_channels": [320, 10**7]},
        {"in_channels": "four"},
        {"in_channels": json.loads("[" * 600 + "]" * 600)},
        {"act_fn": "x" * 10**5},
    ],
)
def test_an_absurd_config_is_refused_without_a_trace(tracers, config):
    with pytest.raises(TraceError):
        profile_of(SDXL, "unet", config)
    assert not tracers
