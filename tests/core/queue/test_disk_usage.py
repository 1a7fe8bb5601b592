"""The disk usage is right, although a run that has not changed is not measured again."""

import os
import shutil

from tinct_core.queue import disk_usage


def test_an_old_run_is_measured_again_only_once_it_changes(settings, monkeypatch):
    def used():
        return (usage := disk_usage.usage(settings)).runs, usage.checkpoints

    def write(name, size, time):
        (file := run / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(size))
        os.utime(run / name.partition("/")[0], (time, time))

    run = settings.folder("runs") / "a"
    write("checkpoints/step-1/weights", 100, time=1)
    write("exports/step-1/model", 10, time=1)
    os.utime(run, (1, 1))
    assert used() == (110, 100)
    write("exports/step-2/model", 20, time=2)
    assert used() == (130, 100)

    measured, size_of = [], disk_usage.size_of
    monkeypatch.setattr(disk_usage, "size_of", lambda path: measured.append(str(path)) or size_of(path))
    assert (used(), str(run) in measured) == ((130, 100), False)

    shutil.rmtree(run / "checkpoints/step-1")
    assert used() == (30, 0)
    (run / "exports/step-2/model").write_bytes(bytes(50))  # No folder's time shows this, but the run is in use.
    assert used() == (60, 0)
