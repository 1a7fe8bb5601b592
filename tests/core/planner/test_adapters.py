"""The planner prices the fused adapters, and peft's layers on a device where the fused ones failed."""

import pytest

from tests.cards import gpu, workload
from tinct_core.planner.execution_plan import ExecutionPlan
from tinct_core.planner.search import Planner
from tinct_core.system.settings import GIB

PLAN = ExecutionPlan(precision="bf16", strategy="single", offload=False, micro_batch=1)
FAILED = gpu(80).model_copy(update={"failed_paths": frozenset({"fused_adapters"})})


def planner(kind, device=None, **method):
    return Planner(workload("flux1", method={"kind": kind, **method}), device or gpu(80))


def test_a_lokr_keeps_no_more_than_a_lora_unless_it_runs_in_pefts_layers():
    lora, fused, plain = (
        each.memory.footprint(PLAN).device for each in (planner("lora"), planner("lokr"), planner("lokr", FAILED))
    )
    assert fused <= lora
    assert plain - fused == pytest.approx(16 * GIB, rel=0.1)


def test_the_arithmetic_is_near_a_loras_unless_the_matrix_is_multiplied_out():
    def flops(*args, **method):
        return planner(*args, **method).step_time.flops / planner("lora").step_time.flops

    assert 1 == flops("dora") < flops("lokr") < flops("lokr", factor=8, rank=1024) < 1.2
    assert 1.05 < flops("loha") < 1.2
    assert 1.9 < flops("loha", rank=128) == flops("lokr", FAILED)


@pytest.mark.parametrize("kind", ["dora", "loha", "lokr"])
def test_an_adapter_is_compiled_only_where_it_is_fused(kind):
    fused, plain = planner(kind).best.plan, planner(kind, FAILED).best.plan
    assert (fused.fused_adapters, fused.compile) == (True, True)
    assert (plain.fused_adapters, plain.compile) == (False, False)


def test_8_bit_adamw_is_sharded_but_offloaded_only_if_asked():
    def layouts(**hardware):
        job = workload("sdxl", method={"kind": "full"}, train={"optimizer": "adamw8bit"}, hardware=hardware)
        return {(plan.strategy, plan.offload) for plan, *_ in Planner(job, gpu(24)).candidates}

    assert ("zero2", False) in layouts(devices=2)
    assert not any(offload for _, offload in layouts(devices=2) | layouts())
    assert layouts(offload=True) == {("zero2", True)}
