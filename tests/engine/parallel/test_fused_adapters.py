"""Whole runs through the fused adapter layers, sharded or compiled, learn what peft's layers do in one process."""

import pytest

from tests.engine.parallel.support import BOUNDS, SGD
from tests.engine.speed.support import compile_with
from tests.engine.weights import relative_error
from tinct_core.engine.speed import layers
from tinct_core.runs.run import Report

pytestmark = [pytest.mark.export(False), pytest.mark.exhaustive]

HARDWARE = {
    "zero3": {"devices": 2, "strategy": "zero3"},
    "fsdp": {"devices": 2, "strategy": "fsdp", "gradient_checkpointing": True},
    "compiled": {"compile": True, "gradient_checkpointing": True},
}


@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize("kind", ["dora", "loha", "lokr"])
def test_a_unet_with_convolutions_and_its_text_encoder(train, kind, hardware, monkeypatch):
    job = {"method": {"kind": kind, "rank": 2, "conv_rank": 2, "text_encoder": True}, "train": {**SGD, "steps": 2}}
    compile_with(monkeypatch, "aot_eager")
    fused = train(**job, hardware=HARDWARE[hardware])
    assert fused.read(Report).compile == (hardware == "compiled")
    monkeypatch.setattr(layers, "fuse_adapters", lambda *_: None)
    assert relative_error(fused, train(**job)) < BOUNDS["fp32"]
