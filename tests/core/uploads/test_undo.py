"""Edits of a data set are previewed, made whole or not at all, and undone."""

import cProfile
import errno
import os
import pstats
import shutil
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from tests.core.uploads.support import add_files, captions, mask, png, stored
from tinct_core.system.errors import Conflict, Refusal
from tinct_core.system.files import free_bytes, size_of
from tinct_core.uploads.datasets import editor, history, transaction
from tinct_core.uploads.datasets.captioning import Captioning
from tinct_core.uploads.datasets.store import Datasets

FILES = {
    "a.png": png(),
    "a.jpg": png(1),
    "a.txt": "a dog\non two lines",
    "b.png": png(2),
    "masks/b.png": mask(),
    "masks/stray.png": mask(),
    "c.png": png(3),
    "metadata.csv": "file_name,text\nb.png,a wet dog\n",
}
EDITS = {
    "replace": lambda datasets, id: datasets.editor(id).replace_text("dog", "sks dog"),
    "remove": lambda datasets, id: datasets.editor(id).remove_pictures(["a.jpg", "b.png"]),
    "add": lambda datasets, id: add_files(datasets, id, {"new/d.png": png(4), "c.jpg": png(5), "c.txt": "a cat"}),
}


def state(datasets, id):
    """Returns all that users and jobs see of a data set."""
    entries = [(entry.file, entry.caption, entry.author, entry.has_mask) for entry in datasets.entries(id)]
    return entries, stored(datasets, id), datasets.summary(id), datasets.editor(id).history()


def caption_all(datasets, id, batch):
    for entry in datasets.entries(id):
        assert datasets.editor(id).set_generated_caption(entry, f"{batch} sees {entry.file}", "recipe", batch)


def test_each_kind_of_edit_is_undone_in_turn_and_by_any_process(datasets, create, settings):
    id, other = create(FILES), Datasets(settings)
    edits = [
        lambda datasets, id: datasets.editor(id).add_trigger("ohwx", ["a.png"]),
        EDITS["replace"],
        lambda datasets, id: caption_all(datasets, id, "first"),
        lambda datasets, id: caption_all(datasets, id, "second"),
        lambda datasets, id: datasets.editor(id).set_captions({"a.png": "typed", "c.png": ""}),
        EDITS["remove"],
        EDITS["add"],
    ]
    states = []
    for edit in edits:
        states.append(state(other, id))
        edit(datasets, id)
    assert [(step.description, step.changed) for step in reversed(datasets.editor(id).history())] == [
        ('Add the trigger "ohwx"', 1),
        ('Replace "dog" with "sks dog"', 3),
        ("Caption automatically", 4),
        ("Caption automatically", 4),
        ("Edit captions", 2),
        ("Remove pictures", 2),
        ("Add files", 2),
    ]
    for before in reversed(states):
        newest = datasets.editor(id).history()[0]
        assert other.editor(id).undo(newest.id) == newest
        with pytest.raises(Conflict):
            other.editor(id).undo(newest.id)
        assert state(datasets, id) == state(other, id) == state(Datasets(settings), id) == before
    assert size_of(datasets.root / id / "history") == 0


def test_a_preview_says_what_the_edit_then_does_and_writes_nothing(datasets, create):
    id = create(FILES)
    before = state(datasets, id)
    preview = datasets.editor(id).preview_replace("dog", " cat ", ["b.png", "c.png"])
    assert (preview.changed, [*map(dict, preview.examples)]) == (
        1,
        [{"file": "b.png", "before": "a wet dog", "after": "a wet cat"}],
    )
    assert (
        datasets.editor(id).preview_trigger("wet").changed,
        datasets.editor(id).preview_replace(" ", "  ").changed,
    ) == (2, 0)
    assert datasets.editor(id).replace_text("no such text", "") == 0
    with pytest.raises(Refusal, match=r"x\.png: is not a picture"):
        datasets.editor(id).preview_trigger("sks", ["x.png"])
    assert state(datasets, id) == before

    assert datasets.editor(id).replace_text("dog", " cat ", ["b.png", "c.png"]) == 1
    assert [*captions(datasets, id).values()] == ["a dog on two lines", "a dog on two lines", "a wet cat", None]
    datasets.editor(id).set_generated_caption(datasets.entries(id)[0], "a model's", "another recipe")
    requests = [Captioning(), Captioning(overwrite=True), Captioning(overwrite=True, files=["b.png"])]
    counts = [tuple(dict(datasets.editor(id).preview_captioning(request)).values()) for request in requests]
    assert counts == [(2, 0, 1), (4, 2, 1), (1, 1, 0)]


class Killed(BaseException):
    pass


class Kill:
    """Fails the calls that change the disk from the Nth on, so that nothing can be cleaned up."""

    def __init__(self, patch, at):
        self.calls, self.at, self.struck = count(), at, False
        for name in ("rename", "replace", "link", "unlink", "mkdir", "rmdir", "fsync"):
            patch.setattr(os, name, partial(self.call, getattr(os, name)))

    def call(self, function, *arguments, **options):
        if next(self.calls) >= self.at:
            self.struck = True
            raise Killed
        return function(*arguments, **options)


@pytest.mark.parametrize(
    ("edit", "undoing"),
    [
        ("replace", False),
        ("remove", False),
        ("remove", True),
        pytest.param("replace", True, marks=pytest.mark.exhaustive),
        pytest.param("add", False, marks=pytest.mark.exhaustive),
        pytest.param("add", True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_kill_at_any_point_leaves_all_or_none(datasets, create, settings, monkeypatch, edit, undoing):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(transaction, "SYNC_THREADS", 1)
    id = create(FILES)
    old = state(datasets, id)[:3]
    EDITS[edit](datasets, id)
    new, seen = state(datasets, id)[:3], set()
    for at in count():
        if bool(datasets.editor(id).history()) != undoing:
            EDITS[edit](datasets, id) if undoing else datasets.editor(id).undo()
        victim = Datasets(settings)
        with monkeypatch.context() as patch, suppress(Killed):
            kill = Kill(patch, at)
            victim.editor(id).undo() if undoing else EDITS[edit](victim, id)
        if not kill.struck:
            break
        datasets.watch(id)  # As a job does before it reads the files.
        files = stored(datasets, id)
        seen.add(is_made := bool(datasets.editor(id).history()))
        assert (files, state(datasets, id)[:3]) == ((new[1], new) if is_made else (old[1], old)), at
    assert seen == {False, True}


def test_on_a_filling_disk_a_refused_edit_changes_nothing_and_undo_works(small_disk, datasets, create):
    disk = small_disk("datasets", 1)
    id = create({f"{index}.{suffix}": "a dog" for index in range(8) for suffix in ("png", "txt")})
    before, filler = state(datasets, id), disk / "filler"
    filler.write_bytes(bytes(free_bytes(disk)))
    errors = []
    while not datasets.editor(id).history():
        assert state(datasets, id) == before
        try:
            datasets.editor(id).replace_text("dog", "sks dog")
        except OSError as error:
            errors.append(error.errno)
            os.truncate(filler, filler.stat().st_size - 4096)
    assert (len(errors) > 8, set(errors), set(captions(datasets, id).values())) == (True, {errno.ENOSPC}, {"a sks dog"})
    (disk / "more").write_bytes(bytes(free_bytes(disk)))
    datasets.editor(id).undo()
    assert state(datasets, id) == before


@pytest.mark.parametrize("looks_full", [True, False])
def test_on_a_full_disk_a_removal_gives_room_at_once(small_disk, datasets, create, settings, monkeypatch, looks_full):
    disk = small_disk("datasets", 1)
    monkeypatch.setattr(editor, "MIN_FREE_BYTES", int(looks_full))
    id, other = create({f"{name}.png": bytes(40_960) for name in "abc"} | {"b.txt": "a dog"}), Datasets(settings)

    def fill_disk():
        with (datasets.root / id / "edits.jsonl").open("ab") as journal:
            journal.write(b"\n" * (-journal.tell() % 4096))  # Not even one more line fits.
        with (disk / "filler").open("ab") as filler:
            filler.write(bytes(free_bytes(disk)))

    assert not datasets.editor(id).remove_pictures(["a.png"]).for_good
    datasets.editor(id).set_captions({"b.png": "typed"})
    fill_disk()
    assert captions(other, id) == {"b.png": "typed", "c.png": None}
    datasets.editor(id).undo()
    assert captions(other, id) == {"b.png": "a dog", "c.png": None}

    fill_disk()
    with pytest.raises(Refusal, match="needs a picture"):
        datasets.editor(id).remove_pictures(["b.png", "c.png"])
    assert len(datasets.editor(id).history()) == 1
    assert datasets.editor(id).remove_pictures(["b.png"]).for_good
    assert (list(captions(other, id)), list(stored(datasets, id)), datasets.editor(id).history()) == (
        ["c.png"],
        ["c.png"],
        [],
    )
    assert free_bytes(disk) >= 2 * 40_960


def test_a_kill_during_a_removal_on_a_full_disk_leaves_all_or_none(small_disk, datasets, create, settings, monkeypatch):
    disk, seen = small_disk("datasets", 1), set()
    monkeypatch.setattr(editor, "MIN_FREE_BYTES", 1)
    old = state(datasets, id := create(FILES))[:2]
    EDITS["remove"](datasets, id)
    new = state(datasets, id)[:2]
    for at in count():
        datasets.delete(id)
        datasets.editor(id := create(FILES)).set_captions({"c.png": ""})  # This starts the journal.
        (disk / "filler").write_bytes(bytes(free_bytes(disk)))
        with monkeypatch.context() as patch, suppress(Killed):
            kill = Kill(patch, at)
            assert EDITS["remove"](Datasets(settings), id).for_good
        left = state(datasets, id)[:2]
        assert left in (old, new), at
        seen.add(left == new)
        (disk / "filler").unlink()
        if not kill.struck:
            break
    assert seen == {False, True}


def test_a_generated_caption_takes_no_longer_in_a_larger_set(datasets, create):
    def calls_for_the_last_caption(pictures):
        id = create({f"{index}.png": png() for index in range(pictures)})
        *others, last = datasets.entries(id)
        for entry in others:
            datasets.editor(id).set_generated_caption(entry, "a dog", "recipe", "key")
        with cProfile.Profile() as profile:
            datasets.editor(id).set_generated_caption(last, "a dog", "recipe", "key")
        return pstats.Stats(profile).total_calls

    assert calls_for_the_last_caption(40) < 1.1 * calls_for_the_last_caption(3)


def test_without_hard_links_edits_are_still_undone(datasets, create, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    before = state(datasets, id := create(FILES))
    for edit in EDITS.values():
        edit(datasets, id)
    for _ in EDITS:
        datasets.editor(id).undo()
    assert state(datasets, id) == before


def test_the_history_is_bounded_and_gives_its_room_back(datasets, create, monkeypatch):
    id = create({f"{index}.png": bytes(10_000) for index in range(9)})
    folder = datasets.root / id / "history"

    def kept_after_removing(*numbers):
        for number in numbers:
            datasets.editor(id).remove_pictures([f"{number}.png"])
        assert size_of(folder) // 10_000 == len(datasets.editor(id).history())
        return [step.description for step in datasets.editor(id).history()]

    monkeypatch.setattr(history, "MAX_STEPS", 3)
    assert kept_after_removing(0, 1, 2, 3) == ["Remove 3.png", "Remove 2.png", "Remove 1.png"]
    monkeypatch.setattr(history, "MAX_BYTES", 25_000)
    assert kept_after_removing(4) == ["Remove 4.png", "Remove 3.png"]
    monkeypatch.setattr(history, "MAX_BYTES", 1)
    assert kept_after_removing(5) == ["Remove 5.png"]
    assert (datasets.editor(id).clear_history() // 10_000, kept_after_removing()) == (1, [])
    with pytest.raises(Conflict, match="no edit to undo"):
        datasets.editor(id).undo()

    kept_after_removing(6)
    monkeypatch.setattr(history, "MAX_AGE", timedelta(0))
    datasets.trim_histories()
    assert (kept_after_removing(), list(captions(datasets, id))) == ([], ["7.png", "8.png"])


def test_a_released_data_set_keeps_its_authors_through_an_undo(datasets):
    shutil.copytree(Path(__file__).parents[2] / "stored/format-2-service/datasets", datasets.root, dirs_exist_ok=True)
    [id] = (dataset.id for dataset in datasets.all())
    before = state(datasets, id)
    assert ([author for _, _, author, _ in before[0]], before[3]) == (["person"] * 3 + ["model"], [])
    assert datasets.editor(id).add_trigger("ohwx") == 4
    datasets.editor(id).undo()
    assert state(datasets, id) == before
