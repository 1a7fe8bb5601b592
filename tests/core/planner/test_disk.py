"""The disk space that the rest of a run needs."""

from tests.cards import workload
from tinct_core.planner.disk import disk_need, estimate_disk_need


def test_an_extension_needs_room_beside_the_checkpoint_at_which_the_run_had_finished(prepare):
    job = prepare(train={"checkpoint_every": 100, "keep_checkpoints": 1}).job
    needs = (disk_need(job, 1000, [500], trained_weights=1, export_weights=1, spared=spared) for spared in (0, 1))
    pruned, spared = (need.checkpoints for need in needs)
    assert spared == pruned + 1


def test_a_flow_models_single_file_needs_the_room_of_its_denoiser():
    with_file, without = (
        workload("flux1", method={"kind": "full"}, output={"single_file": wanted}) for wanted in (True, False)
    )
    assert estimate_disk_need(with_file, []) - estimate_disk_need(without, []) == 2 * with_file.denoiser.weights
