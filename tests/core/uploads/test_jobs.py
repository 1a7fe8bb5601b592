"""What editing and deleting a data set does to the jobs and tasks that use it."""

import os
import shutil

import pytest

from tests.core.uploads.support import captions, mask, png, zipped
from tests.support import small_job
from tinct_core.config.job_file import job_fields, parse_job
from tinct_core.data import archive
from tinct_core.data.scan import Scanner
from tinct_core.queue.disk_usage import remove_leftovers
from tinct_core.queue.tasks import Task
from tinct_core.submission import sources
from tinct_core.submission.access import FileAccess
from tinct_core.submission.resume import job_for_resume
from tinct_core.system.errors import Refusal
from tinct_core.uploads.datasets import history
from tinct_core.uploads.datasets.captioning import Captioning

FILES = {
    "3_sks dog/a.png": png(1),
    "3_sks dog/a.jpg": png(2),
    "3_sks dog/a.png.tags": "[trigger], {wet|dry} fur ||| outside",
    "3_sks dog/b.png": png(3, (96, 64)),
    "3_sks dog/b.tags": "on a lawn",
    "3_sks dog/masks/a.png": mask(),
    "2_zwx teapot/c.png": png(4),
    "0_old/d.png": png(5),
    "reg/1_dog/e.png": png(6),
}


def examples(run):
    return run.manifest.pictures, run.manifest.held_out, run.manifest.class_pictures


@pytest.fixture
def submit(queue, bases):
    return lambda **changes: queue.submit(parse_job(small_job(bases("sd15"), "", **changes)))


def test_a_clone_trains_the_same_examples_after_its_data_set_is_deleted(api, queue, datasets, create, submit):
    id, kept = create(FILES), create({"f.png": png(7), "f.txt": "old"})
    data = [
        {"path": f"dataset:{id}", "trigger": "sks", "caption_extension": ".tags", "resolution": [64, 128]},
        {"path": f"dataset:{id}/2_zwx teapot", "prompt": "a zwx teapot"},
        {"path": f"dataset:{kept}"},
    ]
    first = submit(data=data, prior={"path": f"dataset:{id}"}, validation={"split": 0.2})
    assert all(examples(first))
    assert api.delete(f"/api/v1/datasets/{id}").status_code == 204

    clones = [queue.jobs.get(api.post(f"/api/v1/jobs/{first.id}/clone").json()["id"]) for _ in range(2)]
    assert examples(clones[0]) == examples(clones[1]) == examples(first)
    assert (len(datasets.all()), clones[0].job.data[2].path) == (4, f"dataset:{kept}")

    # The old trigger and prompt are not part of the restored captions.
    changed = [data[0] | {"trigger": "sks dog"}, data[1] | {"prompt": "a pot"}]
    third = queue.clone(first.id, {"data": changed, "validation": None})
    texts = {picture.file: picture.caption for picture in third.manifest.pictures}
    assert (texts["3_sks dog/b.png"], texts["c.png"]) == ("sks dog, on a lawn", "a pot")


def test_a_clone_restores_nothing_that_it_does_not_read_and_names_a_lost_copy(queue, datasets, create, submit):
    id, other = (create({"a.png": png(seed), "a.txt": "a dog"}) for seed in range(2))
    first = submit(data=[{"path": f"dataset:{id}"}])
    datasets.delete(id)
    queue.clone(first.id, {"data": [{"path": f"dataset:{other}"}]})
    shutil.rmtree(first.pictures)
    with pytest.raises(Refusal, match=r"data\[0\].path: its data set was deleted, and the job's copy is not whole"):
        queue.clone(first.id, {})
    assert [path.name for path in datasets.root.iterdir()] == [other]


def test_deleting_a_data_set_cancels_its_captioning_and_no_other(api, queue, create):
    ids, tasks = [create({"a.png": png()}) for _ in range(2)], []
    for id in (*ids, ids[0]):
        with queue.jobs.creating_task(Task(subject=id, captioning=Captioning()), "Caption") as task:
            tasks.append(task)
    queue.stop(tasks[2].id, "pause")
    assert api.delete(f"/api/v1/datasets/{ids[0]}").status_code == 204
    assert [task.state.status for task in tasks] == ["cancelled", "queued", "cancelled"]


def test_a_job_never_gets_half_of_an_edit(datasets, create, submit, monkeypatch):
    id = create({"a.png": png(), "a.txt": "a dog", "b.png": png(1), "b.txt": "a dog", "c.png": png(2), "c.txt": "dog"})
    edits = [
        lambda: datasets.editor(id).replace_text("dog", "cat"),
        lambda: datasets.editor(id).remove_pictures(["c.png"]),
    ]
    scan = Scanner.scan

    def edited_after_listing(*arguments):
        if edits:
            edits.pop()()
        return scan(*arguments)

    monkeypatch.setattr(Scanner, "scan", edited_after_listing)
    job = submit(data=[{"path": f"dataset:{id}"}])
    assert {picture.file: picture.caption for picture in job.manifest.pictures} == captions(datasets, id)

    class Killed(BaseException):
        pass

    def killed_after_one(source, target, replace=os.replace):
        replace(source, target)
        if str(target).endswith(".txt"):
            patch.setattr(history.Transaction, "roll_back", lambda self: None)
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", killed_after_one)
        with pytest.raises(Killed):
            datasets.editor(id).replace_text("cat", "fox")
    assert list(datasets.root.glob("*/history/unfinished"))
    assert [picture.caption for picture in submit(data=[{"path": f"dataset:{id}"}]).manifest.pictures] == ["a cat"] * 2


def test_a_zip_at_a_path_is_read_as_the_folder_that_it_is_named_for(submit, tmp_path):
    content, read = zipped({"a.png": png(), "b.png": png(1), "b.txt": "its own"}), []
    for name in ("10_sks dog.zip", "photos.zip", "3_cat.zip"):
        (tmp_path / name).write_bytes(content)
        prompt = {"prompt": "a photo"} if name == "photos.zip" else {}
        [picture, _] = submit(data=[{"path": str(tmp_path / name), "subfolders": False} | prompt]).manifest.pictures
        read.append((picture.file, picture.repeats, picture.caption))
    assert read == [("a.png", 10, "sks dog"), ("a.png", 1, "a photo"), ("a.png", 3, "cat")]


def test_a_run_that_took_no_repeats_from_a_zips_name_resumes_when_it_has_moved(submit, settings, tmp_path, monkeypatch):
    def zip_in(folder, seed=0):
        (path := tmp_path / folder / "10_sks dog.zip").parent.mkdir()
        path.write_bytes(zipped({"a.png": png(seed), "b.png": png(9)}))
        return [{"path": str(path), "prompt": "a photo"}]

    def resume(data):
        request = parse_job(job_fields(run.written_job()) | {"data": data})
        return job_for_resume(request, run, FileAccess(settings, submitted=False))

    with monkeypatch.context() as patch:  # As an earlier release read it.
        for module in (archive, sources):
            patch.setattr(module, "kohya_folder", lambda name: None)
        run = submit(data=zip_in("first"))
    assert {picture.repeats for picture in run.manifest.pictures} == {1}
    assert "moved" in resume(zip_in("moved")).data[0].path
    with pytest.raises(Refusal, match=r"data\[0\].path"):
        resume(zip_in("edited", seed=1))


def test_a_worker_deletes_the_history_that_has_grown_old(datasets, create, settings, monkeypatch):
    datasets.editor(id := create({"a.png": png()})).set_captions({"a.png": "a dog"})
    monkeypatch.setattr(history, "MAX_AGE", history.MAX_AGE * 0)
    remove_leftovers(settings)
    assert (datasets.editor(id).history(), captions(datasets, id)) == ([], {"a.png": "a dog"})
