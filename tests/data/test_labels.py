import json
from dataclasses import replace

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from tests.data.feeding import feed, labels, port, program, program_of, ramp

MODEL = program((1, 4))


def folder(root, *names):
    for number, name in enumerate(names):
        (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / "data" / name, ramp(4) + number)
    return root / "data"


def written(root, text, encoding="utf-8"):
    (root / "file.txt").write_bytes(text.encode(encoding))
    return root / "file.txt"


@pytest.fixture
def pets(tmp_path):
    return folder(tmp_path, "cat/1.npy", "dog/old/1.npy", "sea_lion/2.npy")


@pytest.mark.parametrize(
    "text",
    [
        "dog\nsea_lion\ncat\n",
        "\ufeffDog \r\n\r\nSea lion\r\ncat",
        "0 dog\n2 cat\n1 sea lion\n",
        "n00000001 dog, hound\nn00000002 sea lion\nn00000003 tabby, cat\n",
    ],
)
def test_class_folders_follow_the_list_of_names(tmp_path, pets, text):
    assert labels(feed(pets, MODEL, class_names=written(tmp_path, text))) == [2, 0, 1]
    assert labels(feed(pets, program((1, 4), attachments=(("labels.txt", text.encode()),)))) == [2, 0, 1]


def test_the_order_of_classes_is_never_guessed(pets):
    samples = feed(pets, MODEL)
    assert labels(samples) == [None] * 3
    assert "class_names=" in samples.warnings[0]


def test_numbered_folders_are_classes_only_if_they_count_the_outputs(tmp_path):
    data = folder(tmp_path, "0/a.npy", "1/a.npy", "2/a.npy")
    assert labels(feed(data, MODEL)) == [0, 1, 2]
    assert labels(feed(data, program((1, 4), classes=10))) == [None] * 3


def test_unknown_and_repeated_class_names(pets):
    with pytest.raises(QuantkitError, match=r"folder sea_lion.*seal"):
        feed(pets, MODEL, class_names=["cat", "dog", "seal"])
    with pytest.raises(QuantkitError, match=r"cat stands for the classes \[0, 2\]"):
        feed(pets, MODEL, class_names=["cat", "dog", "cat"])


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nb.npy,0\na.npy,2\nc.npy,1\nelsewhere.npy,1\n",
        "a.npy,2\nb.npy,0\nc.npy,1",
        "a.npy 2\nb.npy 0\nc.npy 1",
        "\ufeffMy labels\r\n\r\nlabel;file\r\n2,0;data\\A.NPY\r\n;\r\n0;b.npy\r\n1;./c.npy\r\n",
        "id\tclass\tsize\na\tz\t5\nb\tx\t5\nc\ty\t6\n",
        ",path,kind\n0,/old/place/a.npy,2\n1,/old/place/b.npy,0\n2,/old/place/c.npy,1\n",
        "label\n2\n0\n1\n",
    ],
)
def test_a_table_of_file_and_label(tmp_path, text):
    data = folder(tmp_path, "a.npy", "b.npy", "c.npy")
    got = labels(feed(data, MODEL, labels=written(tmp_path, text), class_names=["x", "y", "z"]))
    assert repr(got) == "[2, 0, 1]"


def test_numbers_as_file_names_are_not_taken_for_labels(tmp_path):
    data = folder(tmp_path, "0.npy", "1.npy", "2.npy")
    assert labels(feed(data, MODEL, labels=written(tmp_path, "1,0.npy\n2,1.npy\n0,2.npy"))) == [1, 2, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.npy,0\n1.npy,1\n2.npy,2", "has the labels 0, 1"),
        ("file,a,b\n1.npy,0,1\n2.npy,2,1", "label_column="),
        ("cat/1.npy,0\nold/1.npy,l\n2.npy,2", "Line 2.*'l'"),
        ("cat/1.npy,l\nold/1.npy,0\n2.npy,2", "Line 1.*'l'"),
        ("x.npy,0\ny.npy,2", "names none"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, pets, text, message):
    with pytest.raises(QuantkitError, match=message):
        feed(pets, MODEL, labels=written(tmp_path, text))


def test_a_chosen_column_of_real_numbers(tmp_path, pets):
    table = written(tmp_path, "file;age;kg\ncat/1.npy;1;2,5\nold/1.npy;2;30\n2.npy;3;90,25")
    assert labels(feed(pets, MODEL, labels=table, label_column="KG")) == [2.5, 30, 90.25]


@pytest.mark.parametrize(
    "text", ["2\n0\n", ",y\n0,2\n1,0\n", "id,label\n7,2\n8,0", "Set,A\nid,label\n7,2\n8,0", "0,0,1\n1,0,0", "z z\nx"]
)
def test_labels_for_arrays_go_by_position(tmp_path, text):
    assert labels(feed(ramp(2, 4), MODEL, labels=written(tmp_path, text), class_names=["x", "y", "z z"])) == [2, 0]


def test_a_segmenters_label_file_does_not_make_folders_classes(tmp_path):
    segmenter = replace(MODEL.entries[0], outputs=(port("mask", (1, 8, 8, 1)),))
    model = program_of(segmenter, attachments=(("labels.txt", b"person"),))
    assert labels(feed(folder(tmp_path, "person/a.npy"), model)) == [None]


def left_out(samples):
    """The labels, once a warning has counted those that are missing."""
    found = labels(samples)
    count = sum(label is None or np.isnan(label) for label in found)
    assert [warning for warning in samples.warnings if warning.startswith(f"{count} sample(s) have no label")]
    return found


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.npy,2\nb.npy,\nc.npy,1",
        "file,label\na.npy,2.0\nb.npy,NaN\nc.npy,1.0",
        "a.npy;z\nb.npy;#N/A\nc.npy;y",
        "a.npy,2\nc.npy,1",
        "2\n\n1\n\n",
        'label\nz\n""\ny\n',
    ],
)
def test_a_label_that_a_table_lacks(tmp_path, text):
    data = folder(tmp_path, "a.npy", "b.npy", "c.npy")
    assert left_out(feed(data, MODEL, labels=written(tmp_path, text), class_names=["x", "y", "z"])) == [2, None, 1]


@pytest.mark.parametrize("text", ["NA\n2\n1", "label\n\n2\n1", "id,label\n7,\n8,2\n9,1", ",,\n0,0,1\n0,1,0"])
def test_the_first_label_may_be_the_missing_one(tmp_path, text):
    assert left_out(feed(ramp(3, 4), MODEL, labels=written(tmp_path, text))) == [None, 2, 1]


@pytest.mark.parametrize("text", ["2\n1\n\n", "Title\nlabel\n2\n1"])
def test_a_list_that_is_too_short_is_not_filled_up(tmp_path, text):
    with pytest.raises(QuantkitError, match="2 labels for 3 samples"):
        feed(ramp(3, 4), MODEL, labels=written(tmp_path, text))


def test_an_empty_cell_in_the_table_of_samples(tmp_path):
    table = written(tmp_path, "x,label\n0.5,\n1.5,2\n2.5,1\n3.5,null")
    assert left_out(feed(table, program((1, 1)), label_column="label")) == [None, 2, 1, None]


@pytest.mark.parametrize(
    "given",
    [
        [2, None, 1],
        np.array([2, np.nan, 1]),
        np.array(["z", np.nan, "y"], object),
        np.array(["z", "", "y"]),
        np.ma.masked_equal([2, 0, 1], 0),
        np.array([[0, 0, 1], [np.nan] * 3, [0, 1, 0]]),
    ],
)
def test_a_label_that_python_objects_lack(given):
    rows = ramp(3, 4)
    names = ["x", "y", "z"]
    assert left_out(feed(rows, MODEL, labels=given, class_names=names)) == [2, None, 1]
    if not np.ma.is_masked(given):
        for data in (zip(rows, given, strict=True), [{"x": rows, "label": given}]):
            assert left_out(feed(data, MODEL, class_names=names)) == [2, None, 1]
        whole_batch = feed([{"x": rows, "label": given}], program((3, 4)), class_names=names)
        np.testing.assert_array_equal(left_out(whole_batch), [2, np.nan, 1])


def test_a_class_may_be_called_none(tmp_path):
    for given in (["none", None, "fist"], written(tmp_path, "label\nnone\nNaN\nfist")):
        assert left_out(feed(ramp(3, 4), MODEL, labels=given, class_names=["fist", "None"])) == [1, None, 0]


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("0 2 1", "0 2 1"),
        ("0 2 1", "0.0 2.0 1.0"),
        ("1 2 3", "1 2 3"),
        ("1 2 3", "0 1 2"),
        ("05 10 0.5", "5 10 0.5"),
        ("-1 1 other", "-1 1 other"),
    ],
)
def test_class_names_that_are_numbers(tmp_path, names, cells):
    data = folder(tmp_path, "a.npy", "b.npy", "c.npy")
    by_file = "".join(f"{name}.npy,{cell}\n" for name, cell in zip("abc", cells.split(), strict=True))
    for text in (by_file, cells.replace(" ", "\n")):
        samples = feed(data, MODEL, labels=written(tmp_path, text), class_names=names.split())
        assert (labels(samples), samples.warnings) == ([0, 1, 2], [])


def test_numbers_in_an_array_are_indices_unless_they_can_only_be_names():
    assert labels(feed(ramp(3, 4), MODEL, labels=[20, 5, 10], class_names=["5", "10", "20"])) == [2, 0, 1]
    assert labels(feed(ramp(3, 4), MODEL, labels=["0", "1", "2"], class_names=["0", "2", "1"])) == [0, 2, 1]
    unclear = feed(ramp(3, 4), MODEL, labels=[0, 1, 2], class_names=["0", "2", "1"])
    assert labels(unclear) == [0, 1, 2]
    assert "taken as class indices" in unclear.warnings[0]
    with pytest.raises(QuantkitError, match="has 3, which is only a name"):
        list(feed(ramp(3, 4), MODEL, labels=[1, 2, 3], class_names=["1", "2", "3"]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "path: ../set  # root\nnc: 3\nnames:\n  0: no\n  2: sea lion\n  1: 007\ndownload: |\n  1 / 0\n"),
        ("data.yml", "\ufeffnames: ['no', 007,\r\n  \"sea lion\"]\r\n"),
        ("DATA.YAML", "download: !!python/object/apply:sys.exit [3]\nnames:\n- no\n- 007\n- sea lion\n"),
        ("names.json", '{"names": {"0": "no", "1": "007", "2": "sea lion"}}'),
        ("names.json", '["no", "007", "sea lion"]'),
    ],
)
def test_class_names_from_yaml_and_json(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert labels(feed(ramp(3, 4), MODEL, labels=["sea lion", "no", "007"], class_names=tmp_path / name)) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [("nc: 3", "no class names"), ("names: [[a], [b]]", "no class names"), ("names:\n\t- a", "Cannot read.*line 2")],
)
def test_a_yaml_file_without_names_is_refused(tmp_path, text, message):
    (tmp_path / "data.yaml").write_text(text)
    with pytest.raises(QuantkitError, match=message):
        feed(ramp(3, 4), MODEL, class_names=tmp_path / "data.yaml")


@pytest.mark.parametrize(("name", "write"), [("metadata.json", json.dumps), ("temp_meta.txt", repr)])
def test_the_class_names_that_ultralytics_appends(pets, name, write):
    settings = write({"task": "classify", "names": {0: "dog", 1: "sea lion", 2: "cat"}}).encode()
    assert labels(feed(pets, program((1, 4), attachments=((name, settings),)))) == [2, 0, 1]
    assert labels(feed(pets, program((1, 4), attachments=((name, settings[:-9]),)))) == [None] * 3


def test_ultralytics_settings_that_are_declared_as_the_label_file(pets, monkeypatch):
    settings = repr({"names": {0: "dog", 1: "sea lion", 2: "cat"}}).encode()
    monkeypatch.setattr("quantkit.data.class_lists.label_file", lambda *_: settings)
    assert labels(feed(pets, program((1, 4), attachments=(("temp_meta.txt", settings),)))) == [2, 0, 1]
