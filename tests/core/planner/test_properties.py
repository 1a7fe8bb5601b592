"""The planner against what it does not compute itself: a brute-force search, orderings, and measured memory."""

import random
from dataclasses import replace
from itertools import pairwise, product

import pytest

from tests.cards import gpu, published_config, workload
from tinct_core.families.catalog import FAMILIES
from tinct_core.models.profile_store import profile_of
from tinct_core.planner.devices import DeviceSpec
from tinct_core.planner.execution_plan import ExecutionPlan
from tinct_core.planner.forecast import footprints
from tinct_core.planner.search import Planner
from tinct_core.system.settings import GIB

VRAM, HOST_RAM = [6, 8, 12, 16, 24, 32, 48, 80], [16, 32, 64, 512]


def random_job(rng, optimizer="adamw", batch_size=None, **hardware):
    return workload(
        rng.choice(list(FAMILIES)),
        side=rng.choice([512, 1024]),
        buckets=rng.randint(1, 9),
        method={"kind": rng.choice(["lora", "lora", "dora", "lokr", "full"])},
        train={"batch_size": batch_size or rng.randint(8, 40), "optimizer": optimizer},
        hardware={"devices": rng.choice([1, 1, 4])} | hardware,
    )


def every_plan(job):
    """Lists the uncompiled plans for an AdamW job on one GPU, as the manual describes them, block by block."""
    blocks, is_full = len(job.denoiser.blocks) - 1, job.job.method.kind == "full"
    savings = [(count, 0) for count in range(blocks + 1)]
    shares = {count / parts for parts in (blocks, 16) for count in range(1, parts + 1)}
    savings += [] if is_full else [(blocks, share) for share in shares]
    layouts = [("single", False), ("zero2", True)] if is_full else [("single", False)]
    for (strategy, offload), size, (count, share) in product(layouts, range(job.job.train.batch_size), savings):
        layout = {"precision": "bf16", "strategy": strategy, "offload": offload}
        yield ExecutionPlan(**layout, micro_batch=size + 1, recomputed_blocks=count, base_on_host=share)


@pytest.mark.parametrize("seed", range(16))
def test_the_choice_is_nearly_as_fast_as_a_brute_force_search_finds(seed):
    rng = random.Random(seed)
    job = random_job(rng, batch_size=rng.randint(1, 4), devices=1, compile=False)
    models = Planner(job, gpu(80))  # The costs depend on the device's speed, and not on its memory.
    costs = [(models.step_time.step_seconds(plan), models.memory.footprint(plan)) for plan in every_plan(job)]
    for vram, host in product(VRAM, HOST_RAM[::3]):
        planner = Planner(job, gpu(vram, host))
        fitting = [time for time, need in costs if need.device <= 0.9 * vram * GIB and need.host <= 0.9 * host * GIB]
        assert planner.has_room == bool(fitting)
        if fitting:  # The planner checkpoints in eighths of the blocks, which may cost an eighth of a forward pass.
            assert planner.best.step_seconds == pytest.approx(min(fitting), rel=0.07)


@pytest.mark.parametrize("seed", range(8))
def test_more_vram_or_host_ram_never_gives_a_slower_plan(seed):
    rng = random.Random(seed)
    job, vram, host = random_job(rng), rng.choice(VRAM), rng.choice(HOST_RAM)
    for devices in ([gpu(more, host) for more in VRAM[::2]], [gpu(vram, more) for more in HOST_RAM]):
        for less, more in pairwise([Planner(job, device) for device in devices]):
            if less.has_room:
                assert more.has_room
                assert more.step_time.total_seconds(more.best.plan) <= less.step_time.total_seconds(less.best.plan)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_saving_of_memory_saves_some_and_costs_time(family):
    planner = Planner(workload(family), gpu(24))
    plan = ExecutionPlan(precision="bf16", strategy="single", offload=False, micro_batch=4)
    blocks = len(planner.workload.checkpointable_blocks)
    for saving in (
        {"recomputed_blocks": blocks // 2},
        {"recomputed_blocks": blocks},
        {"micro_batch": 1},
        {"base_on_host": 1},
    ):
        smaller = plan.model_copy(update=saving)
        assert planner.memory.footprint(smaller).device < planner.memory.footprint(plan).device
        assert planner.step_time.step_seconds(smaller) > planner.step_time.step_seconds(plan)
        plan = smaller


@pytest.mark.parametrize("seed", range(20))
def test_the_plan_and_each_smaller_one_after_an_oom_obey_the_job(seed):
    rng = random.Random(seed)
    stated = {
        "micro_batch": rng.randint(1, 2),
        "gradient_checkpointing": rng.random() < 0.5,
        "compile": rng.random() < 0.5,
        "precision": rng.choice(["fp32", "fp16"]),
        "strategy": rng.choice(["ddp", "zero1", "zero3", "fsdp"]),
    }
    stated = {key: value for key, value in stated.items() if rng.random() < 0.4}
    optimizer = "adamw" if "strategy" in stated else rng.choice(["adamw", "prodigy"])
    job = random_job(rng, optimizer, **stated)
    planner = Planner(job, gpu(rng.choice(VRAM), rng.choice(HOST_RAM)))
    ladder = [planner.choose()]
    while limit := planner.limit_after(ladder[-1]):
        ladder.append(planner.choose(limit))
        assert ladder[-1].footprint.device < ladder[-2].footprint.device

    for plan, _, _ in ladder:
        chosen = plan.model_dump() | {"gradient_checkpointing": bool(plan.recomputed_blocks)}
        assert {key: chosen[key] for key in stated} == stated
        assert optimizer == "adamw" or plan.strategy in ("single", "ddp")
    last, needed, _ = ladder[-1]
    assert last.micro_batch == stated.get("micro_batch", 1)
    assert min(footprint.device for footprint in footprints(job)) < 1.2 * needed.device


@pytest.mark.parametrize(
    ("family", "side", "tables", "measured_gib"),
    [
        ("sd15", 512, {}, 3.74),
        ("sd15", 640, {"hardware": {"gradient_checkpointing": True}}, 3.27),
        ("sd15", 256, {"method": {"text_encoder": True}, "train": {"batch_size": 4}, "buckets": 3}, 4.26),
        (
            "sd15",
            256,
            {"method": {"rank": 128}, "train": {"optimizer": "prodigy"}, "hardware": {"precision": "fp32"}},
            5.59,
        ),
        ("sd15", 384, {"method": {"kind": "dora"}}, 3.53),
        ("sd15", 256, {"method": {"kind": "full"}, "train": {"optimizer": "lion"}}, 11.49),
        ("sd15", 576, {"method": {"rank": 64, "conv_rank": 32}, "train": {"ema_decay": 0.99}}, 4.83),
        ("sdxl", 512, {"method": {"targets": "attention"}}, 7.69),
        ("sdxl", 640, {"method": {"text_encoder": True}, "hardware": {"gradient_checkpointing": True}}, 8.77),
    ],
)
def test_the_predicted_memory_is_within_a_tenth_of_what_was_measured(family, side, tables, measured_gib):
    """The figures are the resident memory of real-size jobs on a CPU, from `benchmarks/prediction.py`."""
    job = workload(family, side, **tables | {"train": {"batch_size": 1} | tables.get("train", {})})
    trained = job.family.trainable_encoders if job.job.method.text_encoder else ()
    job = replace(job, encoders=tuple(profile_of(job.family, name, published_config(family, name)) for name in trained))
    cpu = DeviceSpec(name="CPU", is_gpu=False, has_bf16=True, memory=64 * GIB, host_memory=64 * GIB, rate=7e11)
    assert Planner(job, cpu).best.footprint.device / GIB == pytest.approx(measured_gib, rel=0.1)
