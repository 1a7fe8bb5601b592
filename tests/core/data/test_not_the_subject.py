"""Class pictures, masks, other splits and control pictures never train as the subject, however the data arrives."""

import io
import shutil
from pathlib import Path

import pytest
from datasets.data_files import SPLIT_KEYWORDS
from PIL import Image

from tests.core.uploads.support import create_dataset
from tests.support import picture
from tinct_cli.packing import pack
from tinct_core.config.job import Data
from tinct_core.data import splits
from tinct_core.submission.access import FileAccess
from tinct_core.submission.sources import list_source
from tinct_core.system.errors import Refusal
from tinct_core.uploads.datasets.store import Datasets


@pytest.fixture
def tree(tmp_path):
    """Writes these files. Those whose names end in `!` are grey masks."""

    def tree(names):
        for seed, name in enumerate(names.split(", ")):
            (path := tmp_path / "set" / name.rstrip("!")).parent.mkdir(parents=True, exist_ok=True)
            (Image.new("L", (64, 64), 200 + seed) if name.endswith("!") else picture(seed=seed)).save(path)
        return tmp_path / "set"

    return tree


@pytest.fixture
def arriving(settings):
    """Returns the path by which a job names a folder that arrived this way."""

    def arriving(way, folder):
        if way == "folder":
            return str(folder)
        if way == "submit":
            source, archive = Data(path=str(folder)), io.BytesIO()
            list(pack("data", source, list_source(FileAccess(settings, submitted=False), "data[0]", source), archive))
            return f"dataset:{create_dataset(Datasets(settings), {'data.zip': archive.getvalue()}).id}"
        zipped = shutil.make_archive(str(folder), "zip", folder)
        if way == "zip":
            return zipped
        return f"dataset:{create_dataset(Datasets(settings), {'a.zip': Path(zipped).read_bytes()}).id}"

    return arriving


def trained(prepare, path, **job):
    pictures = prepare(data=[{"path": str(path), "prompt": "a"}], **job).manifest.pictures
    return ", ".join(picture.file + " masked" * bool(picture.mask) for picture in pictures)


@pytest.mark.parametrize("way", ["folder", "zip", "upload", "submit"])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("img/10_sks cat/0.png, reg/0.png, reg/1_cat/0.png", "img/10_sks cat/0.png"),
        ("0.src.jpg, 0.mask.png!, 1.src.jpg, 7.mask.png!", "0.src.jpg masked, 1.src.jpg"),
        ("train/0.png, test/0.png, validation/0.png", "train/0.png"),
    ],
)
def test_only_the_subject_is_trained_on(prepare, tree, arriving, way, files, expected):
    assert trained(prepare, arriving(way, tree(files))) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("0.png, Regularization_Images/0.png", "0.png"),
        ("dog/0.png, class_images/0.png", "dog/0.png"),
        ("instance/0.png, class/0.png", "instance/0.png"),
        ("img/5_dog/0.png, reg_dog/0.png", "img/5_dog/0.png"),
        ("a.jpg, a_mask.png!, deleted_mask.png!", "a.jpg masked"),
        ("a.jpg, a_mask.png!, gas_mask.jpg", "a.jpg masked, gas_mask.jpg"),
        ("a.jpg, mask_a.png!, mask_of_gold.jpg", "a.jpg masked, mask_of_gold.jpg"),
        ("images/a.jpg, masks/a_mask.png!, masks/deleted_mask.png!", "images/a.jpg masked"),
        ("images/a.jpg, masks/a.jpg.png!", "images/a.jpg masked"),
        ("images/a.jpg, masks/a-masklabel.png!", "images/a.jpg masked"),
        ("images/a.jpg, mask_images/a.png!", "images/a.jpg masked"),
        ("TrainImages/a.jpg, TestImages/a.jpg", "TrainImages/a.jpg"),
        ("image_0.jpg, mask_0.png!", "image_0.jpg masked"),
        ("dog/a.jpg, dog_mask/a.png!", "dog/a.jpg masked"),
        ("gas_mask/a.jpg, gas_mask/a-masklabel.png!", "gas_mask/a.jpg masked"),
        ("gas_mask.jpg, gas_mask_mask.png!", "gas_mask.jpg masked"),
        ("a.jpg, _controls/a.depth.jpg", "a.jpg"),
        ("a.jpg, output/samples/b.jpg", "a.jpg"),
        ("data/train2017/a.jpg, data/val2017/a.jpg", "data/train2017/a.jpg"),
        ("cats_training/x/a.jpg, cats_eval/x/a.jpg", "cats_training/x/a.jpg"),
        ("train_images/a.jpg, Test/a.jpg", "train_images/a.jpg"),
        ("train_01.jpg, test_01.jpg", "train_01.jpg"),
    ],
)
def test_other_spellings(prepare, tree, files, expected):
    assert trained(prepare, tree(files)) == expected


@pytest.mark.parametrize(
    "files",
    [
        "a.jpg, test/a.jpg",
        "dog training/a.jpg, driving test/a.jpg",
        "10_train/a.jpg, 5_test/a.jpg",
        "test-tube.jpg, test.jpg, train.jpg",
        "class photos/a.jpg, holiday/a.jpg",
        "class_a/a.jpg, class_b/a.jpg",
        "reg/a.jpg",
        "gas_mask.jpg, hat.jpg",
        "remote control/0.jpg, tv/0.jpg",
        "closeups/0.jpg, refs/0.jpg",
        "control/x.jpg, tv/0.jpg",
        "cropped/0.jpg, source/0.jpg",
        "a.jpg, b.jpg, remote.jpg, remote_control.jpg",
        "dog_ref.jpg, ref_01.jpg, ref_02.jpg",
    ],
)
def test_a_users_own_names_are_only_names(prepare, tree, files):
    assert trained(prepare, tree(files)) == files


def test_a_photo_that_is_named_as_a_mask_is_refused_and_not_used_as_one(refused, tree):
    message = refused(data=[{"path": str(tree("face.jpg, face_mask.jpg")), "prompt": "a"}])["data[0].path"]
    assert message.startswith("face_mask.jpg is named or placed as a mask, but is in colour")


def test_loose_class_pictures_serve_as_such(prepare, tree):
    folder = tree("img/10_sks cat/0.png, reg/0.png")
    prepared = prepare(data=[{"path": str(folder)}], prior={"path": str(folder), "prompt": "cat", "images": 1})
    assert [picture.file for picture in prepared.manifest.class_pictures] == ["reg/0.png"]


def test_a_prior_path_within_the_source_is_not_the_subject(prepare, tree):
    folder = tree("0.png, other dogs/0.png")
    assert trained(prepare, folder, prior={"path": str(folder / "other dogs"), "prompt": "dog"}) == "0.png"


def test_removing_a_picture_from_an_upload_deletes_no_other_split(tree, arriving, settings):
    id = arriving("upload", tree("a.jpg, 7.mask.png!, train/0.png, test/0.png")).removeprefix("dataset:")
    Datasets(settings).editor(id).remove_pictures(["train/0.png"])
    assert (Datasets(settings).files(id) / "test/0.png").exists()


def test_removing_the_last_masked_picture_deletes_no_photo_of_a_mask(tree, arriving, settings):
    id = arriving("upload", tree("a.jpg, a_mask.png!, b.jpg, gas_mask.jpg")).removeprefix("dataset:")
    Datasets(settings).editor(id).remove_pictures(["a.jpg"])
    assert sorted(path.name for path in Datasets(settings).files(id).glob("*.*g")) == ["b.jpg", "gas_mask.jpg"]


@pytest.mark.parametrize(
    ("names", "left"),
    [
        ("man.jpg, man_mask.jpg", ["man_mask.jpg"]),
        ("man.jpg, mask_man.jpg", ["mask_man.jpg"]),
        ("face/man.jpg, face_mask/man.jpg, face_mask/woman.jpg", ["face_mask/man.jpg", "face_mask/woman.jpg"]),
        ("man.jpg, man-masklabel.png", []),
    ],
)
def test_a_removal_deletes_no_photo_that_was_only_guessed_to_be_a_mask(tree, arriving, settings, names, left):
    id = arriving("upload", tree(f"{names}, b.jpg")).removeprefix("dataset:")
    (datasets := Datasets(settings)).editor(id).remove_pictures([names.split(", ")[0]])
    assert [image.file for image in datasets.read(id).images] == ["b.jpg", *left]


def test_a_removal_keeps_the_table_that_captions_such_a_photo(tree, arriving, settings):
    folder = tree("man.jpg, man_mask.jpg, b.jpg")
    (folder / "metadata.csv").write_text("file_name,text\nman.jpg,a man\nman_mask.jpg,a masked man\n")
    id = arriving("upload", folder).removeprefix("dataset:")
    (datasets := Datasets(settings)).editor(id).remove_pictures(["man.jpg"])
    assert [image.caption for image in datasets.read(id).images] == [None, "a masked man"]


def test_the_splits_are_those_of_datasets():
    assert set(SPLIT_KEYWORDS["train"]) == splits.TRAIN
    assert {*SPLIT_KEYWORDS["validation"], *SPLIT_KEYWORDS["test"]} == splits.OTHER_SPLITS


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ("control/x.png, target/y.png", "the folder control"),
        ("control_dir/a_0.png, control_dir/a_1.png, image_dir/a.jpg", "the folder control_dir"),
        ("ControlImages/a.jpg, TargetImages/a.jpg", "the folder ControlImages"),
        ("a.jpg, control1/a.jpg", "the folder control1"),
        ("shoes_control/a.jpg, shoes/a.jpg", "the folder shoes_control"),
        ("conditioning/a.jpg, img/10_sks/a.jpg", "the folder conditioning"),
        ("reference-images/a.jpg, edited-images/a.jpg", "the folder reference-images"),
        ("person_ref/a.jpg, target/a.jpg", "the folder person_ref"),
        ("train/before/a.jpg, train/after/a.jpg", "the folder before"),
        ("a.jpg, b.jpg, c.jpg, a-condlabel.png", "a-condlabel.png"),
        ("a.jpg, a_control.png", "a_control.png"),
        ("a_start.jpg, a_end.jpg", "a_start.jpg"),
        ("0001/input.png, 0001/output.png", "0001/input.png"),
    ],
)
def test_an_editing_job_is_refused(refused, tree, files, named):
    message = refused(data=[{"path": str(tree(files)), "prompt": "a"}])["data[0].path"]
    assert message.startswith(named)
    assert "editing model" in message
    assert "To train text-to-image" in message


@pytest.mark.parametrize("way", ["zip", "upload", "submit"])
def test_an_editing_job_is_refused_however_it_arrives(prepare, tree, arriving, way):
    with pytest.raises(Refusal, match="the folder control holds control pictures"):
        trained(prepare, arriving(way, tree("control/0.png, target/0.png")))


def test_controls_are_refused_as_a_source_too_and_the_targets_alone_train(prepare, refused, tree):
    folder = tree("control/0.png, target/0.png")
    sources = [{"path": str(folder / name), "prompt": "a"} for name in ("target", "control")]
    assert "editing model" in refused(data=sources)["data[1].path"]
    assert trained(prepare, folder / "target") == "0.png"


def test_sd_scripts_conditioning_folder_may_hold_masks(prepare, tree):
    folder = tree("img/a.jpg, conditioning/a.png!")
    prepared = prepare(data=[{"path": str(folder), "prompt": "a", "mask_path": str(folder / "conditioning")}])
    assert [bool(picture.mask) for picture in prepared.manifest.pictures] == [True]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.jsonl", '{"image_path": "x/a.jpg", "control_path_0": "y/b.jpg", "caption": "make it red"}\n'),
        ("metadata.csv", "file_name;conditioning_image_file_name;text\r\nx/a.jpg;y/b.jpg;red\r\n"),
    ],
)
def test_a_table_of_controls_is_refused(refused, tree, name, text):
    (folder := tree("x/a.jpg, y/b.jpg")).joinpath(name).write_text(text)
    assert f"{name} names control pictures" in refused(data=[{"path": str(folder), "prompt": "a"}])["data[0].path"]
