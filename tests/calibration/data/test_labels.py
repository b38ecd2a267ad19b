from dataclasses import replace

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from tests.calibration.data.feeding import feed, labels, port, program, program_of, ramp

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
    assert "--class-names" in samples.warnings[0]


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
        ("cat/1.npy,0\n2.npy,2", "no label.*dog/old/1.npy"),
        ("file,a,b\n1.npy,0,1\n2.npy,2,1", "--label-column"),
        ("cat/1.npy,0\nold/1.npy,n/a\n2.npy,2", "Line 2.*'n/a'"),
        ("x.npy,0\ny.npy,2", "names none"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, pets, text, message):
    with pytest.raises(QuantkitError, match=message):
        feed(pets, MODEL, labels=written(tmp_path, text))


def test_a_chosen_column_of_real_numbers(tmp_path, pets):
    table = written(tmp_path, "file;age;kg\ncat/1.npy;1;2,5\nold/1.npy;2;30\n2.npy;3;90,25")
    assert labels(feed(pets, MODEL, labels=table, label_column="KG")) == [2.5, 30, 90.25]


@pytest.mark.parametrize("text", ["2\n0\n", ",y\n0,2\n1,0\n", "id,label\n7,2\n8,0", "0,0,1\n1,0,0", "z z\nx"])
def test_labels_for_arrays_go_by_position(tmp_path, text):
    assert labels(feed(ramp(2, 4), MODEL, labels=written(tmp_path, text), class_names=["x", "y", "z z"])) == [2, 0]


def test_a_segmenters_label_file_does_not_make_folders_classes(tmp_path):
    segmenter = replace(MODEL.entries[0], outputs=(port("mask", (1, 8, 8, 1)),))
    model = program_of(segmenter, attachments=(("labels.txt", b"person"),))
    assert labels(feed(folder(tmp_path, "person/a.npy"), model)) == [None]
