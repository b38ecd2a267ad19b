"""Every reader of text files takes the Unicode encodings, and names a code page as the cause if it loses a letter."""

import json

import numpy as np
import pytest
from PIL import Image

from quantkit.data.coco import read_coco
from quantkit.data.documents import read_documents
from quantkit.errors import QuantkitError
from quantkit.recipe import Recipe
from tests.data.feeding import feed, labels, program, ramp

MODEL = program((1, 2))
NAMES = ["tea", "café"]
COCO = {"images": [{"id": 1, "file_name": "café"}], "annotations": [], "categories": []}


def photos(folder, source, **options):
    for name in ("café.png", "tea.png"):
        Image.fromarray(np.zeros((2, 2), np.uint8)).save(folder / name)
    return feed(source, program((1, 2, 2, 1), "uint8"), **options)


def class_of_cafe(path):
    return labels(feed(ramp(1, 2), MODEL, labels=["café"], class_names=path))


READERS = {
    "classes.txt": ("tea\ncafé\n", class_of_cafe, [1]),
    "data.yaml": ("names: [tea, café]", class_of_cafe, [1]),
    "labels.csv": ("café\n", lambda path: labels(feed(ramp(1, 2), MODEL, labels=path, class_names=NAMES)), [1]),
    "cell.csv": ("1;2;café\n", lambda path: labels(feed(path, MODEL, label_column=-1, class_names=NAMES)), [1]),
    "heading.csv": ("a;b;café\n1;2;1\n", lambda path: labels(feed(path, MODEL, label_column="café")), [1]),
    "files.csv": (
        "café.png,1\ntea.png,0\n",
        lambda path: labels(photos(path.parent, path.parent, labels=path)),
        [1, 0],
    ),
    "list.txt": ("café.png\n", lambda path: [sample.name for sample in photos(path.parent, path)], ["café.png"]),
    "coco.json": (json.dumps(COCO, ensure_ascii=False), lambda path: read_coco(path, {})[0].file_name, "café"),
    "text.txt": ("un café\n", lambda path: read_documents(path)[0].content, "un café\n"),
    "text.jsonl": ('{"text": "café"}\n', lambda path: read_documents(path)[0].content, "café"),
    "recipe.toml": ('version = 1\nfeedback = {a = "café"}\n', lambda path: Recipe.load(path).feedback, {"a": "café"}),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_is_read(tmp_path, name, encoding):
    text, read, expected = READERS[name]
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read(tmp_path / name) == expected


@pytest.mark.parametrize("name", READERS)
def test_a_letter_in_a_code_page_is_named_as_the_cause(tmp_path, name):
    text, read, _ = READERS[name]
    (tmp_path / name).write_text(text, "cp1252")
    with pytest.raises(QuantkitError, match=f"{name}: the text .*caf\ufffd.* Save the file as UTF-8"):
        read(tmp_path / name)


def test_a_models_own_label_file_may_be_in_a_code_page():
    model = program((1, 2), attachments=(("labels.txt", "café\ntea".encode("cp1252")),))
    assert labels(feed(ramp(1, 2), model, labels=["tea"])) == [1]
