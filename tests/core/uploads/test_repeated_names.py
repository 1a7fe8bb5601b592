"""Uploads that repeat a name, or that add and correct captions, lose nothing and say what happened."""

import io
import zipfile

import pytest

from tests.core.uploads.support import add_files, captions, create_dataset, mask, png, stored, zipped
from tinct_core.system.errors import Refusal

DOG, CAT, FOX = png(1), png(2), png(3)


def by_content(datasets, id):
    return {entry.file: (entry.path.read_bytes(), entry.caption, entry.has_mask) for entry in datasets.entries(id)}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("as_zip", [False, True])
def test_one_upload_may_repeat_names(datasets, as_zip):
    files = [("a.png", DOG), ("a.txt", "dog"), ("a.txt", "cat"), ("a.png", CAT), ("a.png", DOG), ("a.txt", "pup")]
    if as_zip:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for named in files:
                archive.writestr(*named)
        files = {"photos.zip": buffer.getvalue()}
    dataset = create_dataset(datasets, files)
    assert by_content(datasets, dataset.id) == {"a.png": (DOG, "dog", False), "a (2).png": (CAT, "cat", False)}
    assert stored(datasets, dataset.id)["a (3).txt"] == b"pup"
    assert dataset.notes == [
        "Renamed 2 files to keep both: a.png is now a (2).png, a.txt is now a (2).txt.",
        "Renamed 1 file to keep both: a.txt is now a (3).txt.",
        "Skipped 1 picture already there: a.png.",
    ]


@pytest.mark.parametrize(
    "caption", [{"a.txt": "cat"}, {"a.png.caption": "cat"}, {"metadata.csv": "file_name,text\na.png,cat"}]
)
def test_another_picture_of_a_name_is_added_with_its_caption_and_mask(datasets, create, caption):
    id = create({"a.png": DOG, "a.txt": "dog", "b.png": FOX})
    files = {"a.png": CAT, "masks/a.png": mask(), "b.png": FOX} | caption
    added = add_files(datasets, id, files)
    wanted = {"a.png": (DOG, "dog", False), "a (2).png": (CAT, "cat", True), "b.png": (FOX, "", False)}
    assert (by_content(datasets, id), added.changed) == (wanted, 1)
    assert "a.png is now a (2).png" in added.notes[0]
    assert added.notes[1:] == ["Skipped 1 picture already there: b.png."]
    assert (add_files(datasets, id, files).changed, by_content(datasets, id)) == (0, wanted)
    assert len(datasets.editor(id).history()) == 1


def test_a_new_pictures_caption_does_not_reach_an_old_picture_of_that_stem(datasets, create):
    id = create({"a.jpg": DOG, "a.txt": "dog", "b.jpg": DOG})
    assert add_files(datasets, id, {"a.png": CAT, "a.txt": "cat", "b.png": FOX, "b.txt": "fox"}).notes == []
    assert captions(datasets, id) == {"a.jpg": "dog", "a.png": "cat", "b.jpg": None, "b.png": "fox"}


@pytest.mark.parametrize(
    "files",
    [
        {"set/5_dog/a.txt": "A", "set/5_dog/b.txt": "B", "set/5_dog/c.txt": "C"},
        {"A.TXT": "A", "b.png.txt": "B", "c.caption": "C"},
        {"captions.zip": zipped({"captions/a.txt": "A", "captions/b.txt": "B", "captions/c.txt": "C"})},
        {"metadata.csv": "file_name,text\n5_dog/a.png,A\n5_dog/b.png,B\n5_dog/c.png,C\n"},
        {"metadata.jsonl": "".join(f'{{"file_name": "{name.lower()}.png", "text": "{name}"}}\n' for name in "ABC")},
    ],
)
def test_captions_are_corrected_wherever_the_old_ones_came_from(datasets, create, files):
    pictures = {f"set/5_dog/{name}.png": DOG for name in "abcd"}
    table = "file_name,text\n5_dog/b.png,row\n5_dog/d.png,stays\n"
    id = create(pictures | {"set/5_dog/a.txt": "file", "set/metadata.csv": table})
    datasets.editor(id).set_captions({"set/5_dog/c.png": "typed"})
    before, added = stored(datasets, id), add_files(datasets, id, files)
    assert (added.changed, [*captions(datasets, id).values()]) == (3, ["A", "B", "C", "stays"])
    assert "Replaced the caption of 3 pictures: set/5_dog/a.png, set/5_dog/b.png, set/5_dog/c.png." in added.notes
    datasets.editor(id).undo()
    assert stored(datasets, id) == before


def test_a_caption_for_several_pictures_or_none_is_not_guessed_at(datasets, create):
    id = create({"set/dog/1.png": DOG, "set/cat/1.png": CAT})
    added = add_files(datasets, id, {"1.txt": "which?", "2.txt": "none", "cat/1.txt": "cat"})
    assert captions(datasets, id) == {"set/cat/1.png": "cat", "set/dog/1.png": None}
    assert added.notes == ["Found no picture, or more than one, for 2 caption files: 1.txt, 2.txt."]
    added = add_files(datasets, id, {"metadata.csv": "file_name,text\ndog/1.png,dog\ndog/2.png,none\n"})
    assert (added.changed, added.notes) == (1, ["Found no picture for 1 row: set/dog/2.png."])
    added = add_files(datasets, id, {"metadata.jsonl": '{"file_name": "dog/1.png"}'})
    assert (added.changed, "metadata.jsonl has no text, caption or prompt column" in added.notes[-1]) == (0, True)


def test_a_mask_is_corrected_and_another_file_is_kept(datasets, create):
    id = create({"a.png": DOG, "masks/a.png": mask(), "notes.pdf": "old"})
    added = add_files(datasets, id, {"masks/a.png": mask(128), "notes.pdf": "new"})
    assert (added.changed, added.notes[1:]) == (1, ["Replaced masks/a.png."])
    files = {"a.png": DOG, "masks": False, "masks/a.png": mask(128), "notes.pdf": b"old", "notes (2).pdf": b"new"}
    assert stored(datasets, id) == files


@pytest.mark.parametrize(
    ("name", "member", "file"),
    [
        ("10_sks dog.zip", "a.png", "10_sks dog/a.png"),
        ("10_sks dog (1).ZIP", "a.png", "10_sks dog/a.png"),
        ("10_sks dog.zip", "10_sks dog/a.png", "10_sks dog/a.png"),
        ("10_sks dog.zip", "img/3_cat/a.png", "img/3_cat/a.png"),
        ("2024_holiday.zip", "a.png", "a.png"),
    ],
)
def test_a_zip_that_is_named_as_a_kohya_folder_is_that_folder(datasets, create, name, member, file):
    id = create({name: zipped({member: DOG, member.replace("png", "txt"): "dog", "._a.png": "x"})})
    assert captions(datasets, id) == {file: "dog"}


def test_a_name_outside_the_set_is_refused_in_such_a_zip_too(create):
    for member in ("../b.png", "/b.png"):
        with pytest.raises(Refusal, match="not a file name"):
            create({"10_sks dog.zip": zipped({"a.png": DOG, member: CAT})})
