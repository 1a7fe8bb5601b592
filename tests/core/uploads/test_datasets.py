"""Uploaded data sets: the gallery, edits from several processes, and what a crash or a bad zip leaves."""

import io
import os
import shutil
import struct
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.core.uploads.support import add_files, captions, encoded, png, stored
from tests.support import picture, wait_for
from tinct_core.config.validation import parsed
from tinct_core.data import archive
from tinct_core.data.captions import read_captions
from tinct_core.data.listing import list_folder
from tinct_core.data.pictures import decode
from tinct_core.system.errors import NotFound, Refusal
from tinct_core.uploads.datasets import index as dataset_index
from tinct_core.uploads.datasets import inspector
from tinct_core.uploads.datasets.gallery import GalleryQuery
from tinct_core.uploads.datasets.store import Datasets


def gallery(datasets, id, **query):
    return datasets.gallery(id, parsed(GalleryQuery, query))


def test_the_gallery_shows_crops_and_warnings(datasets, create):
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    files = {
        "a.png": png(),
        "a.txt": "a Dog",
        "broken.png": b"no picture",
        "copy.png": png(),
        "copy.txt": "ein schöner Hund läuft über die Straße".encode("cp1252"),
        "small.png": png(1, (32, 32)),
        "strip.jpg": encoded(picture(1024, 128, 2), "JPEG", exif=sideways),
    }
    id = create(files | {f"{name}.txt": "a cat" for name in ("broken", "strip")})
    items = {item.file: item for item in gallery(datasets, id, resolution=64).items}
    assert {file: [warning.kind for warning in item.warnings] for file, item in items.items()} == {
        "a.png": [],
        "broken.png": ["unreadable"],
        "copy.png": ["duplicate", "encoding"],
        "small.png": ["no caption"],
        "strip.jpg": ["cropped"],
    }
    strip = items["strip.jpg"]
    assert (strip.original, strip.bucket) == ((128, 1024), (32, 128))
    assert dict(strip.crop) == {"left": 0, "top": 0.25, "width": 1, "height": 0.5}
    assert items["small.png"].bucket == (32, 32)
    assert (items["a.png"].author, items["small.png"].author, items["broken.png"].crop) == ("person", "none", None)

    def matching(**view):
        page = gallery(datasets, id, **{"resolution": 64} | view)
        return page.total, [item.file for item in page.items]

    assert matching(only_warnings=True, offset=1, limit=2) == (4, ["copy.png", "small.png"])
    assert matching(only_warnings=True, resolution=1024)[0] == 5
    assert (matching(search="dOG"), matching(search="STRIP")) == ((1, ["a.png"]), (1, ["strip.jpg"]))
    datasets.editor(id).set_captions({"copy.png": items["copy.png"].caption})
    assert [warning.kind for warning in gallery(datasets, id, resolution=64).items[2].warnings] == ["duplicate"]
    with pytest.raises(Refusal, match="resolution"):
        gallery(datasets, id, resolution=100)


def test_a_page_waits_only_for_its_own_pictures_and_none_is_read_twice(datasets, create, settings, monkeypatch):
    id = create({f"{index:02}.png": png(index % 29) for index in range(30)})
    go_on, read = threading.Event(), inspector.inspect_picture
    monkeypatch.setattr(inspector, "inspect_picture", lambda path: (path.stem < "04" or go_on.wait(5)) and read(path))
    first = gallery(datasets, id, limit=4)
    assert ([item.original for item in first.items], first.pending) == ([(64, 64)] * 4, 26)
    go_on.set()
    wait_for(lambda: list(datasets.files(id).parent.glob("cache/*.json")), 5)

    monkeypatch.setattr(inspector, "inspect_picture", None)
    last = gallery(Datasets(settings), id, resolution=64, only_warnings=True)
    assert ([item.file for item in last.items], last.pending) == (["29.png"], 0)


def test_another_process_sees_each_edit_and_reads_again_only_what_changed(datasets, create, settings, monkeypatch):
    id, other = create({"a.png": png(), "a.jpg": png(), "a.txt": "both", "b.png": png(1)}), Datasets(settings)
    assert datasets.read(id) == other.read(id)
    with (datasets.files(id).parent / "edits.jsonl").open("a") as journal:
        journal.write('\n{"format":1,"fil')
    with monkeypatch.context() as patch:
        patch.setattr(dataset_index, "list_files", None)
        assert other.editor(id).set_captions({"a.png": " one\nline ", "a.jpg": "both"}) == 1
        assert captions(datasets, id) == {"a.jpg": "both", "a.png": "one line", "b.png": None}
        other.editor(id).set_captions({"a.jpg": "its own"})
        assert other.editor(id).set_generated_caption(other.entries(id)[2], "a model's", "recipe")
        assert [item.author for item in gallery(datasets, id).items] == ["person", "person", "model"]
    assert datasets.read(id) == Datasets(settings).read(id)

    thumbnail = datasets.thumbnail(id, "b.png").read_bytes()
    other.editor(id).remove_pictures(["b.png"])
    add_files(other, id, {"b.png": png(2, (64, 128)), "b.txt": "a model's"})
    item = gallery(datasets, id).items[2]
    assert (item.original, item.author) == ((64, 128), "person")
    assert datasets.thumbnail(id, "b.png").read_bytes() != thumbnail
    other.delete(id)
    with pytest.raises(NotFound):
        gallery(datasets, id)


def test_concurrent_edits_lose_nothing(datasets, create, settings):
    id, words = create({"a.png": png(), "a.txt": "dog"}), [f"word{index}" for index in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda word: Datasets(settings).editor(id).add_trigger(word), words))
    assert sorted(captions(datasets, id)["a.png"].split(", ")) == sorted(["dog", *words])


def test_a_caption_never_reaches_a_picture_with_a_similar_name(datasets, create, settings):
    id = create({"a.jpg": png(), "A.jpg": png(), "a.jpg.png": png(), "a.txt": "old"})
    datasets.editor(id).set_captions({"a.jpg": "new"})
    assert captions(Datasets(settings), id) == {"A.jpg": "old", "a.jpg": "new", "a.jpg.png": None}


def test_replace_and_trigger_count_what_they_change_and_refuse_as_a_whole(datasets, create):
    id = create({"a.png": png(), "a.txt": "a d.g", "b.png": png(), "b.txt": "sks dog, dog", "c.png": png()})
    assert (datasets.editor(id).replace_text("d.g", r"\1"), datasets.editor(id).add_trigger("sks")) == (1, 1)
    wanted = {"a.png": r"sks, a \1", "b.png": "sks dog, dog", "c.png": None}
    assert (captions(datasets, id), datasets.read(id).skipped) == (wanted, [])
    with pytest.raises(Refusal, match="10,000"):
        datasets.editor(id).replace_text(" ", "x" * 9_995)
    with pytest.raises(Refusal, match="NUL"):
        datasets.editor(id).set_captions({"a.png": "fine", "b.png": "\0"})
    assert captions(datasets, id) == wanted


def test_removal_takes_a_pictures_own_files_and_leaves_a_sound_set(datasets, create):
    files = dict.fromkeys(["a.png", "a.jpg", "b.png", "c.png", "d.png"], png())
    files |= dict.fromkeys(["masks/a.png", "masks/stray.png"], encoded(Image.new("L", (64, 64), 255)))
    table = "file_name,text\nb.png,bee\nc.png,sea\n"
    id = create(files | {"a.txt": "both", "a.jpg.caption": "x", "b.png.txt": "b", "b.txt": "b", "metadata.csv": table})
    assert [item.mask for item in gallery(datasets, id).items] == [True, True, False, False, False]
    assert datasets.editor(id).remove_pictures(["a.jpg", "b.png", "b.png"]).changed == 2
    assert captions(datasets, id) == {"a.png": "both", "c.png": "sea", "d.png": None}
    assert not {"a.jpg.caption", "b.png.txt", "b.txt"} & set(stored(datasets, id))
    assert "masks/a.png" in stored(datasets, id)

    for files, cause in [(["a.png", "c.png", "d.png"], "needs a picture"), (["a.png", "x.png"], "not a picture")]:
        with pytest.raises(Refusal, match=cause):
            datasets.editor(id).remove_pictures(files)
    datasets.editor(id).remove_pictures(["a.png", "c.png"])
    assert set(stored(datasets, id)) == {"d.png", "masks"}
    assert read_captions("files", list_folder("files", datasets.files(id))).problems == []
    assert [(dataset.pictures, dataset.cover) for dataset in datasets.all()] == [(1, "d.png")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.png/x.png": png(1)}, "both a file and a folder"),
        ({"a.txt": "x" * 10_001}, "longer than"),
        ({"new/metadata.csv": "file_name,text\nz.png,z"}, "names none"),
        ({"new/b.txt": "x" * 10_001}, "longer than"),
        ({"../x.png": png()}, "not a file name"),
        ({"\ud800.png": png()}, "not a file name"),
    ],
)
def test_files_are_added_all_or_not_at_all(datasets, create, files, cause):
    id = create({"a.png": png(), ".DS_Store": "x"})
    before = stored(datasets, id)
    with pytest.raises(Refusal, match=cause):
        add_files(datasets, id, {"new/b.png": png()} | files)
    assert (stored(datasets, id), [path.name for path in datasets.root.iterdir()]) == (before, [id])
    assert add_files(datasets, id, {"new/b.png": png(), "a.txt": "at last", ".DS_Store": "y"}).changed == 2
    assert (captions(datasets, id), datasets.all()[0].pictures) == ({"a.png": "at last", "new/b.png": None}, 2)


def test_what_a_killed_server_left_is_taken_away(datasets, create):
    with datasets.receiving():
        [live] = datasets.root.glob(".*.upload")
        dead = shutil.copytree(live, datasets.root / ".dead.upload")
        for folder in (live, dead):
            os.utime(folder, (0, 0))
        create({"a.png": png()})
        assert (live.exists(), dead.exists()) == (True, False)


@pytest.mark.parametrize("kind", ["sideways", "heic", "16-bit", "transparent"])
def test_a_thumbnail_shows_what_training_decodes(datasets, create, kind):
    image, exif = picture(640, 400), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = {
        "sideways": lambda: encoded(image, "JPEG", exif=exif),
        "heic": lambda: encoded(image, "HEIF", enc_params={"preset": "ultrafast"}),
        "16-bit": lambda: encoded(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)),
        "transparent": lambda: encoded(Image.merge("RGBA", [*image.split(), image.convert("L")])),
    }[kind]()
    id = create({"a.png": content})
    path = datasets.thumbnail(id, "a.png")
    with Image.open(path) as small:
        assert small.size == ((200, 320) if kind == "sideways" else (320, 200))
        wanted = decode(datasets.files(id) / "a.png").resize(small.size)
        assert np.abs(np.asarray(small, int) - np.asarray(wanted)).mean() < 3
    assert (datasets.thumbnail(id, "a.png").stat().st_ino, list(stored(datasets, id))) == (
        path.stat().st_ino,
        ["a.png"],
    )


def test_a_released_data_set_opens_unchanged(datasets):
    shutil.copytree(Path(__file__).parents[2] / "stored/format-1/datasets", datasets.root, dirs_exist_ok=True)
    [dataset] = datasets.all()
    summary = datasets.root / dataset.id / "dataset.json"
    before = summary.read_bytes(), stored(datasets, dataset.id)
    assert datasets.thumbnail(dataset.id, dataset.cover).exists()
    assert [item.author for item in gallery(datasets, dataset.id).items] == ["person", "none"]
    assert (summary.read_bytes(), stored(datasets, dataset.id)) == before


def test_an_addition_that_an_earlier_release_left_unfinished_is_undone(datasets, create):
    id = create({"a.png": png(), "b.png": png(1)})
    (datasets.files(id).parent / "adding.json").write_text('{"format": 1, "paths": ["b.png"]}')
    assert list(captions(datasets, id)) == ["a.png"]


@pytest.mark.parametrize("file", ["edits.jsonl", "adding.json"])
def test_a_later_releases_record_is_refused_by_name_and_not_acted_on(datasets, create, file):
    id = create({"a.png": png()})
    (datasets.files(id).parent / file).write_text('{"format": 2, "paths": ["a.png"]}')
    with pytest.raises(Refusal, match=f"{file}: is stored in format 2"):
        datasets.read(id)
    assert list(stored(datasets, id)) == ["a.png"]


def test_a_zip_with_an_enormous_directory_is_refused_unread(tmp_path, monkeypatch):
    size = archive.MAX_DIRECTORY_BYTES + 1
    with (tmp_path / "a.zip").open("wb") as file:
        file.seek(size)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, 0, 0))
    monkeypatch.setattr(zipfile, "ZipFile", None)
    with pytest.raises(Refusal, match="list of files"):
        archive.unpack("files", tmp_path / "a.zip", tmp_path / "into")


def test_a_zip_with_any_byte_damaged_is_unpacked_or_refused(tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("a.png", b"content")
    refused = 0
    for place in range(len(buffer.getvalue())):
        damaged = bytearray(buffer.getvalue())
        damaged[place] ^= 0xFF
        (tmp_path / "a.zip").write_bytes(damaged)
        try:
            archive.unpack("files", tmp_path / "a.zip", tmp_path / str(place))
        except Refusal:
            refused += 1
    assert refused > 40
