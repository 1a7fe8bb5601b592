"""What is known of a run's exports and previews without the engine."""

from tinct_core.exports import kept_checkpoints
from tinct_core.runs import Run


def test_a_users_own_copy_of_an_export_is_passed_over(tmp_path):
    run = Run(tmp_path)
    for name in ("step-000002", "step-000002.old"):
        (run.exports / name).mkdir(parents=True)
    assert [each.step for each in kept_checkpoints(run)] == [2]
