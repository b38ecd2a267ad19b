"""Data sets that a data.yaml describes, and the preprocessing that Ultralytics' metadata implies."""

import json

import numpy as np
import pytest
from PIL import Image

from quantkit.data.data_yaml import validation_in
from quantkit.data.feed import Feed
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError
from quantkit.paths import check_overwrites
from quantkit.runtime.program import Entry, Program
from tests.data.feeding import labels, port, values


def model(settings=None, name="metadata.json", output=(1, 6, 21)):
    content = settings if isinstance(settings, str) else json.dumps(settings)
    entry = Entry(None, 0, (port("x", (1, 8, 8, 3)),), (port("y", output),))
    return Program("", (entry,), attachments=((name, content.encode()),) if settings else ())


DETECTOR = model({"task": "detect", "names": ["cat", "dog"]})


@pytest.fixture
def root(tmp_path):
    """Each photo is white on its left, and twice as wide as high. Its one object has the class of its number."""
    for folder in ("images/train", "images/val", "valid/images", "flat"):
        for name in ("0", "1"):
            photo = tmp_path / "set" / folder / f"{name}.png"
            label = tmp_path / "set" / folder.replace("images", "labels") / f"{name}.txt"
            for path in (photo, label):
                path.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.full((8, 16, 3), 255, np.uint8)
            pixels[:, 8 + 2 * int(name) :] = 0
            Image.fromarray(pixels).save(photo)
            label.write_text(f"{name} 0.5 0.5 0.5 0.5")
    (tmp_path / "set/val.txt").write_text("./images/val/0.png\n./images/val/1.png\n")
    return tmp_path / "set"


def read(path, text, program=DETECTOR, split="val", **options):
    path.write_text(text)
    return Feed(Samples(path, **options), program, split=split)


def found(feed, root):
    photos = [photo for sample in feed for photo in sample.photos]
    return [(photo.path.relative_to(root).as_posix(), *photo.objects.category_ids) for photo in photos]


@pytest.mark.parametrize(
    ("file", "text", "folder"),
    [
        ("data.yaml", "val: images/val", "images/val"),
        ("data.yml", "path:\nval: .\\images\\val\\", "images/val"),
        ("data.yaml", "val: val.txt", "images/val"),
        ("data.yaml", "val: [images/val/0.png, images/val]", "images/val"),
        ("data.yaml", "val: ../valid/images", "valid/images"),
        ("data.yaml", "path: ../datasets/set\nvalidation: flat", "flat"),
        ("../data.yaml", "path: set\nval: images/val", "images/val"),
        ("../data.yaml", "path: ROOT\nval: images/val", "images/val"),
    ],
)
def test_the_ways_to_name_a_split(root, file, text, folder):
    feed = read(root / file, text.replace("ROOT", str(root)))
    assert found(feed, root) == [(f"{folder}/0.png", 0), (f"{folder}/1.png", 1)]
    assert feed.warnings == []


def test_each_purpose_has_its_split_and_cached_arrays_are_no_samples(root):
    for name in ("0", "1"):
        np.save(root / f"images/train/{name}.npy", np.zeros(3))
    feed = read(root / "data.yaml", "train: images/train\nval: images/val", split="train")
    assert found(feed, root) == [("images/train/0.png", 0), ("images/train/1.png", 1)]
    assert validation_in(Samples(root / "data.yaml", bgr=True)).bgr
    (root / "data.yaml").write_text("train: images/train\nval: images/train")
    assert validation_in(root / "data.yaml") is None


def test_a_set_that_was_moved_is_found_beside_its_file_with_a_warning(root):
    feed = read(root / "data.yaml", f"path: {root.parent / 'gone'}\nval: images/val")
    assert len(found(feed, root)) == 2 and "those beside it were used" in feed.warnings[0]


def test_the_download_entry_is_never_run(root):
    script = f"download: |\n  open({str(root / 'ran')!r}, 'w')\n"
    with pytest.raises(QuantkitError, match=r"(?s)`download` entry is never run.*absent"):
        read(root / "data.yaml", f"val: absent\n{script}")
    assert len(list(read(root / "data.yaml", f"val: images/val\n{script}"))) == 2
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/train\nval:", "no entry `val`"),
        ("- images/val", "describes no data set"),
        ("val: {a: b}", "not a path or a list"),
        ("val: [", "Cannot read .*data.yaml"),
        ("val: labels/val/0.txt", "not a folder of photos or a list"),
        ("val: images/val\nnames: cat dog", "`names` in"),
        ("val: images/val\nnames: [cat]", r"1\.txt has the class 1"),
        ("val: images/val\nkpt_oks_sigmas: [0.1, no]", "kpt_oks_sigmas"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(root, text, message):
    with pytest.raises(QuantkitError, match=message):
        list(read(root / "data.yaml", text))


def test_a_photo_without_a_file_is_empty_but_a_split_without_any_is_unlabelled(root):
    (root / "labels/val/0.txt").unlink()
    feed = read(root / "data.yaml", "val: images/val")
    assert found(feed, root) == [("images/val/0.png",), ("images/val/1.png", 1)]
    assert "1 of 2 photos have no YOLO file" in feed.warnings[0]
    (root / "labels/val/1.txt").unlink()
    feed = read(root / "data.yaml", "val: images/val")
    assert not any(sample.labelled for sample in feed) and "was not scored" in feed.warnings[0]


def test_the_models_classes_are_paired_with_the_data_sets_by_name(root):
    sample = next(iter(read(root / "data.yaml", "val: images/val\nnames: [dog, cat]")))
    assert sample.photos[0].objects.categories.numberings(2)[0].tolist() == [1, 0]


def test_a_classifier_has_its_labels_in_folders(root):
    (root / "images/val").rename(root / "images/cat")
    (root / "images/train").rename(root / "images/dog")
    classifier = model({"task": "classify", "names": ["dog", "cat"]}, output=(1, 2))
    assert labels(read(root / "data.yaml", "val: images", classifier)) == [1, 1, 0, 0]


def test_no_output_may_overwrite_a_file_of_the_data_set(root):
    (root / "data.yaml").write_text("train: absent\nval: val.txt")
    for name in ("val.txt", "images/val/1.png", "labels/val/1.txt"):
        with pytest.raises(QuantkitError, match="would overwrite"):
            check_overwrites({"the output": root / name}, {"the data": root / "data.yaml"})


@pytest.mark.parametrize(
    ("program", "options", "top", "middle"),
    [
        (DETECTOR, {}, 114 / 255, 1),
        (model(repr({"task": "pose", "names": {0: "a"}}), "temp_meta.txt"), {}, 114 / 255, 1),
        (model("task: obb\nnames:\n  0: a\n", "metadata.yaml"), {}, 114 / 255, 1),
        (model(repr({"stride": 32, "names": ["a"]}), "meta.txt"), {}, 114 / 255, 1),
        (model({"task": "detect", "head": "RTDETRDecoder", "names": ["a"]}), {}, 1, 1),
        (model({"task": "classify", "names": ["a"]}), {}, 1, 1),
        (DETECTOR, {"pad_value": 0}, 0, 1),
        (DETECTOR, {"normalize": "0..255"}, 114, 255),
        (DETECTOR, {"resize": "stretch", "std": 51}, 5, 5),
    ],
)
def test_metadata_gives_the_preprocessing_and_flags_override_it(root, program, options, top, middle):
    feed = Feed(Samples(root / "images/val", **options), program)
    assert values(feed)[0, [0, 4], 0, 0] == pytest.approx([top, middle])
    assert feed.warnings == []
    (note,) = feed.notes
    assert ("from 0 to 1" in note, "grey 114" in note) == (middle == 1, top in (114, 114 / 255))


def test_without_metadata_the_normalization_is_still_asked_for(root):
    with pytest.raises(QuantkitError, match="does not say how its photos are normalized"):
        read(root / "data.yaml", "val: images/val", model())
    feed = read(root / "data.yaml", "val: images/val", model(), normalize="0..255")
    assert values(feed)[0, 0, 0, 0] == 114 and "As is usual for YOLO" in feed.notes[1]
