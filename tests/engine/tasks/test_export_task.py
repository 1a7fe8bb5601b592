"""The task that exports a checkpoint, run in this process."""

import errno
import os
import shutil
from copy import deepcopy
from itertools import pairwise

import pytest
import torch

from tests.engine import ranks
from tests.engine.weights import CPU, model_of
from tests.support import small_job, usually
from tinct_core.config.job_file import parse_job
from tinct_core.engine.export import exporter
from tinct_core.engine.export.streaming import StreamedLayer
from tinct_core.engine.model.quantization import quantize_and_offload
from tinct_core.engine.reporting.reporter import Reporter
from tinct_core.engine.tasks.queued_task import run_task
from tinct_core.engine.tasks.train import execute
from tinct_core.queue.export_tasks import submit_export
from tinct_core.runs.model_files import exports_of
from tinct_core.runs.run import Run
from tinct_core.system.errors import Failure
from tinct_core.system.files import sha256


def test_a_task_verifies_a_file_in_place_and_explains_a_full_disk_and_a_deleted_job(queue, bases, photos, monkeypatch):
    run = queue.submit(parse_job(small_job(bases("sd15"), photos, train={"steps": 2, "checkpoint_every": 1})))
    with monkeypatch.context() as patch:
        patch.setattr("tinct_core.engine.tasks.train._export", lambda *_: None)
        execute(Run(run.path), queue.settings)
    before, stages, shares = sha256(file := run.exports / "step-000001" / "model.safetensors"), [], []
    task, other = submit_export(queue, run, 1, None), submit_export(queue, run, 2, "bf16")

    def fill_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(exporter, "verify", fill_disk)
        with pytest.raises(Failure, match="The disk is full, so step 1 was not exported"):
            run_task(Run(task.path), queue.settings)
    assert ([export.check for export in exports_of(run)], list(task.path.glob("held*"))) == (["read back"], [])

    ranks.before(Reporter, "stage", lambda _, name: stages.append(name), monkeypatch.setattr)
    ranks.before(Reporter, "advance", lambda _, share: shares.append(share), monkeypatch.setattr)
    run_task(Run(task.path), queue.settings)
    assert ([export.check for export in exports_of(run)], sha256(file)) == (["verified"], before)
    assert stages == ["downloading", "exporting", "verifying"]
    _, *verifying = shares  # A slow CPU must show progress, or the supervisor would end the task.
    assert all(0 <= later - earlier < 0.1 for earlier, later in pairwise([0, *verifying, 1]))

    ranks.before(exporter, "describe_in", lambda *_, **__: shutil.rmtree(run.path), monkeypatch.setattr)
    with pytest.raises(Failure, match="The run was deleted while step 2 was exported"):
        run_task(Run(other.path), queue.settings)
    assert not run.path.exists()


@pytest.mark.export(False)
@pytest.mark.parametrize("quantize", usually(["int8", "fp8", "nf4"], "int8"))
def test_verifying_computes_with_the_quantized_base_but_holds_no_copy_of_it(train, quantize):
    run = train(model={"quantize": quantize}, train={"steps": 1})
    [format] = exporter.formats_for(run, model_of(run), CPU)
    family = format.model.load(format.component_dtypes())
    trained = deepcopy(unet := family.component("unet"))
    quantize_and_offload(trained, CPU.torch_device, torch.float32, quantize, on_host=False)
    mapped = {weight.data_ptr() for weight in unet.parameters()}
    format.ready(family)
    layers = {name: layer for name, layer in unet.named_modules() if isinstance(layer, StreamedLayer)}
    assert set() < {layer.stored.data_ptr() for layer in layers.values()} <= mapped
    assert all(layer.weight.equal(trained.get_submodule(name).weight) for name, layer in layers.items())


@pytest.mark.exhaustive
def test_a_task_exports_a_full_fine_tunes_checkpoint_that_was_pruned_since(queue, bases, photos):
    job = small_job(bases("sd15"), photos, method={"kind": "full"}, train={"steps": 2, "checkpoint_every": 1})
    execute(Run((run := queue.submit(parse_job(job))).path), queue.settings)
    assert [export.name for export in exports_of(run)] == ["output"]
    task = submit_export(queue, run, 1, "bf16")
    shutil.rmtree(run.checkpoints)
    run_task(Run(task.path), queue.settings)
    export = exports_of(run)[0]
    assert (export.name, export.dtype, export.check) == ("step-000001-bf16", "bf16", "verified")
