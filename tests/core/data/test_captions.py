"""Captions in tables, trigger words, and what `check` says of captions."""

import json

import pytest

from tests.core.uploads.support import create_dataset
from tests.support import write_photos
from tinct_core.data import caption_tables
from tinct_core.data.captions import read_captions
from tinct_core.data.listing import list_folder
from tinct_core.uploads.datasets.store import Datasets

WANTED = {"0.png": 'a toy, "sks"; red', "1.png": "the toy\u2019s portrait at the café"}
QUOTED = '"a toy, ""sks""; red"'


@pytest.fixture
def bare(tmp_path):
    return write_photos(tmp_path / "bare", sizes=[(64, 64)] * 2, captions=False)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


TABLES = {
    "jsonl": ("metadata.jsonl", jsonl({"file_name": name, "text": text} for name, text in WANTED.items()) + "\n"),
    "csv": ("metadata.csv", f"file_name,text\n0.png,{QUOTED}\n1.png,{WANTED['1.png']}\n"),
    "semicolons": (
        "Metadata.CSV",
        f"sep=;\nid;Caption;File Name;\n7;{QUOTED};0.png;\n;;;\n8;{WANTED['1.png']};./1.PNG;",
    ),
    "tabs": ("metadata.csv", f'My captions\n\n"file_name"\t"prompt"\n0.png\t{QUOTED}\n1.png\t{WANTED["1.png"]}\n'),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(captions, bare, kind, newline, encoding):
    name, text = TABLES[kind]
    (bare / name).write_text(text, encoding=encoding, newline=newline)
    assert captions(bare) == WANTED


def test_a_letter_far_into_a_long_table_is_read_as_unicode(captions, bare):
    rows = [{"file_name": "0.png", "text": "a", "notes": "plain " * 50_000}, {"file_name": "1.png", "text": "おもちゃ"}]
    (bare / "metadata.jsonl").write_text(jsonl(rows))
    assert captions(bare)["1.png"] == "おもちゃ"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metadata.csv", "file_name,text\n0.png,a toy, red\n", "more cells than columns in line 2"),
        ("metadata.csv", 'file_name,text\n0.png,"a toy\n1.png,red\n', "not valid CSV near line 3"),
        ("metadata.csv", 'file_name,"text\n', "not valid CSV near line 1"),
        ("metadata.csv", "file_name,text" + ",x" * 600_000, "line of more than"),
        ("metadata.csv", "file_name,text,text\n0.png,a,b\n", "two columns named 'text'"),
        ("metadata.csv", "file_name,text\n0.png,a\n0.png,b\n", "gives 0.png a second caption in line 3"),
        ("metadata.csv", "file_name,text\nimages/0.png,a\n", "names none of the pictures"),
        ("metadata.jsonl", '{"file_name": "0.png", "text": "a"}\n{"file_name": ', "not JSON in line 2"),
        ("metadata.jsonl", '{"file_name": "0.png", "text": "a"}\n{"text": "a"}', "no file_name in line 2"),
        ("metadata.jsonl", '{"file_name": "\\ud800.png", "text": "a"}', "names none of the pictures"),
        ("metadata.jsonl", jsonl([{"file_name": "0.png", "text": "a" * 10_001}]), "line 1 that is longer than 10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_an_ambiguous_table_is_refused_with_its_line(refused, bare, name, text, cause):
    (bare / name).write_text(text)
    message = refused(data=[{"path": str(bare), "prompt": "unused"}])["data[0].path"]
    assert message.startswith(name)
    assert cause in message


def test_a_table_past_the_row_limit_is_refused(refused, bare, monkeypatch):
    monkeypatch.setattr(caption_tables, "MAX_FILES", 3)
    (bare / "metadata.csv").write_text("file_name,text\n" + "0.png,a\n" * 4)
    assert "more than 3 rows" in refused(data=[{"path": str(bare)}])["data[0].path"]


def test_a_caption_file_outranks_a_row_and_a_row_the_prompt(prepare, captions, tmp_path):
    folder = write_photos(tmp_path / "set" / "train", sizes=[(64, 64)] * 3, captions=False)
    (folder / "metadata.csv").write_text("file_name,text\n0.png,row\n1.png,row\ngone.png,row\n")
    (folder / "0.txt").write_text("file")
    assert list(captions(folder.parent, prompt="prompt").values()) == ["file", "row", "prompt"]
    [skipped] = prepare(data=[{"path": str(folder.parent), "prompt": "prompt"}]).manifest.skipped
    assert (skipped.file, "line 4" in skipped.reason) == ("train/gone.png", True)
    findings = prepare(data=[{"path": str(folder), "prompt": "prompt"}]).findings
    assert [(finding.file, finding.kind) for finding in findings] == [
        ("0.png", "two captions"),
        ("2.png", "no caption"),
    ]
    assert set(captions(folder, prompt="prompt", own_captions=False).values()) == {"prompt"}


def test_another_caption_column_must_be_named(prepare, captions, refused, bare, photos):
    (bare / "metadata.csv").write_text("file_name,url,Alt\n0.png,x,first\n1.png,y,second\n")
    assert "caption_column" in refused(data=[{"path": str(bare)}])["data[0].prompt"]
    assert "'alt'" in prepare(data=[{"path": str(bare), "prompt": "a"}]).manifest.skipped[0].reason
    assert list(captions(bare, caption_column="Alt").values()) == ["first", "second"]
    assert "one of ['url', 'alt']" in refused(data=[{"path": str(bare), "caption_column": "txt"}])["data[0].path"]
    assert "no metadata" in refused(data=[{"path": str(photos), "caption_column": "alt"}])["data[0].caption_column"]


def test_an_upload_shows_its_tables_captions_and_can_be_edited(bare, settings):
    name, text = TABLES["csv"]
    (bare / name).write_text(text)
    datasets = Datasets(settings)
    id = create_dataset(datasets, {file: (bare / file).read_bytes() for file in (name, "0.png", "1.png")}).id
    datasets.editor(id).set_captions({"1.png": "edited"})
    assert [image.caption for image in datasets.read(id).images] == [WANTED["0.png"], "edited"]


def test_the_trigger_goes_first_where_it_is_not_a_word_of_the_caption(captions, photos):
    for index, text in enumerate(["a toy", "a photo of OHWX toy", "ohwxy toy"]):
        (photos / f"{index}.txt").write_text(text)
    (photos / "3.txt").unlink()
    texts = list(captions(trigger="ohwx").values())
    assert texts[:4] == ["ohwx, a toy", "a photo of OHWX toy", "ohwx, ohwxy toy", "ohwx"]


def test_captions_that_were_not_unicode_are_named(prepare, photos):
    (photos / "0.txt").write_bytes("the toy\u2019s portrait".encode("cp1252"))
    (photos / "1.txt").write_bytes("the toy\u2019s portrait".encode("utf-16"))
    (photos / "2.txt").write_bytes("the toy\u2019s portrait".encode())
    assert [finding.file for finding in prepare().findings if finding.kind == "encoding"] == ["0.txt"]


@pytest.mark.parametrize("stored_as", ["tokenizer.json", "vocab.json"])
def test_a_caption_that_the_encoder_cuts_is_named_with_the_stock_tokenizers_count(
    prepare, photos, bases, tmp_path, stored_as
):
    import shutil

    from transformers import CLIPTokenizer

    base = shutil.copytree(bases("sd15"), tmp_path / "base")
    stock = CLIPTokenizer.from_pretrained(base / "tokenizer")
    if stored_as == "vocab.json":
        stock.backend_tokenizer.model.save(str(base / "tokenizer"))
        (base / "tokenizer" / "tokenizer.json").unlink()
    caption = "It's a Café toy, 2024! " * 12
    (photos / "2.txt").write_text(caption)
    count = len(stock(caption, add_special_tokens=False).input_ids)

    def cut(**model):
        findings = prepare(model={"base": str(base), **model}).findings
        return [f"{finding.file} {finding.message}" for finding in findings if finding.kind == "long caption"]

    assert cut() == [f"2.png has a caption of {count} tokens, and CLIP reads the first 225"]
    assert cut(caption_tokens=300) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("0.txt.txt", "Windows hid the suffix"),
        ("metadata.csv", "file_name,label\n0.png,a\n"),
        ("metadata.csv", "image,iso\n0.png,100\n"),
        ("metadata.jsonl", '{"file_name": "0.png", "text": NaN}'),
    ],
)
def test_captions_that_are_all_ignored_are_warned_of(prepare, bare, name, text):
    assert prepare(data=[{"path": str(bare), "prompt": "sks"}]).warnings == []
    (bare / name).write_text(text)
    [warning] = prepare(data=[{"path": str(bare), "prompt": "sks"}]).warnings
    assert warning.startswith("0.png has no caption of its own, and gets 'sks'")


def test_a_table_that_no_picture_needs_stops_nothing(prepare, photos):
    (photos / "metadata.csv").write_text("file_name,text\n0.png,too, many\n")
    [skipped] = prepare().manifest.skipped
    assert (skipped.file, "more cells" in skipped.reason) == ("metadata.csv", True)


@pytest.mark.parametrize("caption", ["a +ZeVnLIqe- b", "a ~{<:Ky2;S{~} b"])
def test_plain_ascii_is_never_taken_for_an_escaped_encoding(photos, prepare, caption):
    (photos / "0.txt").write_text(caption)
    assert prepare().manifest.pictures[0].caption == caption


@pytest.mark.parametrize(("column", "is_refused"), [("Description", True), ("blip_caption", True), ("label", False)])
def test_a_column_that_may_hold_captions_is_not_passed_over_for_the_prompt(tmp_path, column, is_refused):
    folder = write_photos(tmp_path / "set", captions=False)
    (folder / "metadata.csv").write_text(f"file_name,{column}\n0.png,a toy\n")
    problems = read_captions("data[0].path", list_folder("data[0].path", folder)).problems
    assert ["caption_column can name" in problem.message for problem in problems] == [True] * is_refused
