import json

import numpy as np
import pytest
from PIL import Image

from quantkit.cli.sample_options import prepared_like
from quantkit.data import store
from quantkit.data.categories import CategoryList
from quantkit.data.feed import Feed
from quantkit.data.mask_files import mask_on_grid
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError
from tests.data.feeding import feed, program, ramp

MODEL = program((1, 20, 20, 3), "uint8")
COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


@pytest.fixture
def folder(tmp_path):
    """Three black photos of 80 by 40, each with a white box from (24, 8) to (48, 24)."""
    (tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    for number, name in enumerate("abc"):
        pixels = np.zeros((40, 80), np.uint8)
        pixels[8:24, 24:48] = 255 - number
        Image.fromarray(pixels).save(tmp_path / "images" / f"{name}.bmp")
    return tmp_path


def photos_of(folder, labels, model=MODEL, **options):
    return [
        photo for sample in feed(folder / "images", model, labels=folder / labels, **options) for photo in sample.photos
    ]


def write_coco(folder, size=(80, 40), **changes):
    images = [
        {"id": 7 + n, "file_name": f"val/{name}.bmp", "width": size[0], "height": size[1]}
        for n, name in enumerate("ab")
    ]
    box = {"image_id": 7, "category_id": 3, "bbox": [24, 8, 24, 16], "area": 300, "iscrowd": 1} | changes
    content = {"images": images, "annotations": [box], "categories": [{"id": 3, "name": "car"}]}
    (folder / "coco.json").write_text(json.dumps(content), "utf-8-sig")


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_boxes_and_masks_land_on_the_pixels_that_the_model_gets(folder, resize, antialias):
    Image.open(folder / "images/a.bmp").resize((160, 80), Image.Resampling.NEAREST).save(folder / "labels/a.png")
    sample = next(iter(feed(folder / "images", MODEL, labels=folder / "labels", resize=resize, antialias=antialias)))
    (photo,) = sample.photos
    white = sample.calls[0].inputs[0][0, ..., 0] > 127
    rows, columns = np.nonzero(white)
    seen = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    np.testing.assert_allclose(photo.placement.to_photo(seen), [24, 8, 48, 24])
    np.testing.assert_allclose(photo.placement.to_input(np.array([24, 8, 48, 24])), seen)
    mask = mask_on_grid(photo, 20, 20)
    np.testing.assert_array_equal(mask == 255, white)
    assert (mask == -1).sum() == (200 if resize == "letterbox" else 0)


def test_coco_keeps_what_its_evaluator_needs(folder):
    write_coco(folder)
    first, empty, unlisted = photos_of(folder, "coco.json")
    found = first.objects
    assert found.boxes.tolist() == [[24, 8, 48, 24]]
    assert (found.image_id, *found.category_ids, *found.areas, *found.crowd) == (7, 3, 300, True)
    assert found.categories.names == {3: "car"}
    assert empty.objects.boxes.shape == (0, 4)
    assert unlisted.objects is None


def test_coco_boxes_follow_photos_that_were_scaled(folder):
    write_coco(folder, size=(160, 80))
    assert photos_of(folder, "coco.json")[0].objects.boxes.tolist() == [[12, 4, 24, 12]]
    write_coco(folder, size=(40, 80))
    with pytest.raises(QuantkitError, match="labelled at 40 by 80"):
        photos_of(folder, "coco.json")


@pytest.mark.parametrize("changes", [{"bbox": [1, 2]}, {"bbox": None}, {"category_id": 9}, {"area": "a"}])
def test_a_damaged_coco_file_is_refused(folder, changes):
    write_coco(folder, **changes)
    with pytest.raises(QuantkitError, match="not a COCO file"):
        photos_of(folder, "coco.json")


@pytest.mark.parametrize(
    "text",
    ["2 0.45 0.4 0.3 0.4", "\ufeff2.0\t0.45 0.4 0.3 0.4 0.9\r\n\r\n", "2 0.3 0.2 0.6 0.3 0.4 0.6\n"],
    ids=["box", "with a score", "outline"],
)
def test_yolo_files(folder, text):
    (folder / "labels/a.txt").write_text(text, "utf-8")
    (folder / "labels/b.txt").touch()
    first, empty, missing = (photo.objects for photo in photos_of(folder, "labels"))
    np.testing.assert_allclose(first.boxes, [[24, 8, 48, 24]])
    assert first.categories.numberings(3)[0][2] == first.category_ids[0] == 2
    assert len(empty.boxes) == len(missing.boxes) == 0


@pytest.mark.parametrize("text", ["2 36 16 24 16", "car 0.5 0.5 0.1 0.1", "2 0.5", "2 0,5 0,5 0,1 0,1", "2 nan 0 0 0"])
def test_a_wrong_yolo_line_is_named(folder, text):
    (folder / "labels/a.txt").write_text("\n" + text)
    with pytest.raises(QuantkitError, match=r"Line 2 of .*a\.txt"):
        photos_of(folder, "labels")


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_a_mask_gives_its_class_numbers_whatever_its_colours(folder, mode):
    classes = np.arange(400).reshape(20, 20).astype(np.uint8) % 21
    image = Image.fromarray(classes).convert(mode)
    if mode == "P":
        image.putpalette(bytes(range(255, 0, -1)) * 3)
    image.save(folder / "labels/b.png")
    first, second, _ = photos_of(folder, "labels")
    assert not first.labelled
    np.testing.assert_array_equal(mask_on_grid(second, 20, 20), classes)


def test_a_mask_in_colour_is_refused(folder):
    Image.new("RGB", (80, 40), "red").save(folder / "labels/a.png")
    with pytest.raises(QuantkitError, match="in colour"):
        mask_on_grid(photos_of(folder, "labels")[0], 4, 4)


@pytest.mark.parametrize("place", ["images", "images/masks"])
def test_masks_among_the_photos_are_not_samples(folder, place):
    (folder / place).mkdir(exist_ok=True)
    Image.new("L", (80, 40)).save(folder / place / "a.png")
    assert [photo.labelled for photo in photos_of(folder, place)] == [True, False, False]


def test_labels_of_other_photos_are_refused_only_where_they_are_needed(folder):
    (folder / "labels/other.txt").touch()
    for data, model in ((folder / "images", MODEL), (ramp(3, 4), program((1, 4)))):
        samples = Samples(data, labels=folder / "labels")
        with pytest.raises(QuantkitError, match=r"no labels for these photos|matched to photo files"):
            Feed(samples, model)
        assert [sample.labelled for sample in Feed(samples, model, annotated=False)] == [False] * 3


def test_photos_survive_batches_and_the_disk(folder, monkeypatch):
    write_coco(folder)
    monkeypatch.setattr(store, "_MEMORY_BYTES", 0)
    kept = store.Store(4, 0, lambda: folder / "spilled")
    list(kept.passing(feed(folder / "images", program((2, 20, 20, 3), "uint8"), labels=folder / "coco.json")))
    (sample,) = kept.subset()
    assert [photo.objects.image_id for photo in sample.photos] == [7, 8]


@pytest.mark.parametrize("ids", [COCO_IDS, range(80)], ids=["with gaps", "renumbered"])
@pytest.mark.parametrize(("count", "stop_sign"), [(80, 11), (None, 11), (81, 12), (90, 12), (91, 13)])
def test_the_usual_numberings_of_coco(ids, count, stop_sign):
    categories = CategoryList({n: f"kind {n}" for n in ids}, {}, "labels")
    found = categories.numberings(count)[0]
    assert found[stop_sign] == ids[11]
    assert found[found >= 0].tolist() == list(ids)


@pytest.mark.parametrize(
    ("classes", "count", "expected"),
    [
        (["Car", "person", "motorcycle"], 3, [3, 1, 4]),
        (["person", "car", "motorbike"], 3, [1, 3, 4]),
        (["???", "car", "person"], 2, [3, 1]),
        (["dog", "car"], None, [-1, 3]),
    ],
)
def test_class_names_say_which_category_is_which(classes, count, expected):
    categories = CategoryList({1: "person", 3: "car", 4: "motorcycle"}, dict(enumerate(classes)), "labels")
    assert categories.numberings(count)[0].tolist() == expected


def test_classes_that_fit_no_numbering_are_refused():
    with pytest.raises(QuantkitError, match="class_names="):
        CategoryList({1: "bolt", 2: "nut"}, {}, "labels").numberings(80)


def test_a_photo_does_not_take_the_labels_of_its_namesake_in_another_split(folder):
    (folder / "labels/train").mkdir()
    (folder / "labels/train/a.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert [len(photo.objects.boxes) for photo in photos_of(folder, "labels")] == [1, 0, 0]
    (folder / "labels/images").mkdir()
    (folder / "labels/images/b.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert [len(photo.objects.boxes) for photo in photos_of(folder, "labels")] == [0, 1, 0]


def test_validation_samples_get_the_same_letterbox_and_their_own_boxes(folder):
    write_coco(folder)
    data = Samples("elsewhere", labels="elsewhere.json", resize="letterbox", pad_value=114)
    sample = next(iter(Feed(prepared_like(data, [str(folder / "images")], str(folder / "coco.json")), MODEL)))
    assert sample.calls[0].inputs[0][0, 0, 0, 0] == 114
    assert sample.photos[0].objects.image_id == 7


def write_lines(folder, lines):
    text = "".join(" ".join(f"{value:g}" for value in (0, *line)) + "\n" for line in lines)
    for name in "abc":
        (folder / f"labels/{name}.txt").write_text(text)


@pytest.mark.parametrize("count", [1, 2, 4, 17])
@pytest.mark.parametrize("visibilities", [None, (0, 1, 2), (0, 1)])
def test_pose_lines_give_their_box_and_their_points(folder, count, visibilities):
    random = np.random.default_rng(count)
    centres, sizes = random.uniform(0.3, 0.7, (20, 2)), random.uniform(0.05, 0.5, (20, 2))
    points = centres[:, None] + sizes[:, None] * random.uniform(-0.5, 0.5, (20, count, 2))
    points = np.dstack([points, random.choice(visibilities or (2,), (20, count))])
    write_lines(folder, np.hstack([centres, sizes, points[..., : 3 if visibilities else 2].reshape(20, -1)]))
    found = photos_of(folder, "labels")[0].objects
    np.testing.assert_allclose(
        found.boxes, np.hstack([centres - sizes / 2, centres + sizes / 2]) * [80, 40, 80, 40], 1e-4
    )
    np.testing.assert_allclose(found.keypoints, points * [80, 40, 1], 1e-4)


@pytest.mark.parametrize("counts", [[4] * 20, [5] * 20, [19] * 20, range(3, 23)])
def test_outlines_are_not_taken_for_poses(folder, counts):
    random = np.random.default_rng(0)
    outlines = []
    for count in counts:
        angles = random.uniform(0, 7) + np.linspace(0, 2 * np.pi, count, endpoint=False)
        outlines.append(
            random.uniform(0.2, 0.8, 2) + random.uniform(0.02, 0.2, 2) * np.c_[np.cos(angles), np.sin(angles)]
        )
    write_lines(folder, [outline.ravel() for outline in outlines])
    found = photos_of(folder, "labels")[0].objects
    np.testing.assert_allclose(found.boxes / [80, 40, 80, 40], [[*one.min(0), *one.max(0)] for one in outlines], 1e-4)
    assert found.keypoints is None


def test_lines_that_fit_both_readings_are_decided_by_a_flag_or_by_metadata(folder):
    write_lines(folder, [[0.4, 0.4, 0.5, 0.4, 0.5, 0.5, 0.4, 0.5]])
    as_outline, as_pose = [32, 16, 40, 20], [12, 8, 52, 24]
    with pytest.raises(QuantkitError, match=r"Line 1 of .*yolo_points="):
        photos_of(folder, "labels")
    (folder / "data.yaml").write_text("names: [hand]\nkpt_shape: [2, 2]")

    def exported(**settings):
        content = json.dumps({"names": ["hand"], **settings}).encode()
        return program((1, 20, 20, 3), "uint8", attachments=(("metadata.json", content),))

    for options, box in (
        ({"yolo_points": "outlines"}, as_outline),
        ({"yolo_points": "keypoints"}, as_pose),
        ({"class_names": folder / "data.yaml"}, as_pose),
        ({"model": exported(task="pose", kpt_shape=[2, 2])}, as_pose),
        ({"model": exported(task="segment")}, as_outline),
    ):
        np.testing.assert_allclose(photos_of(folder, "labels", **options)[0].objects.boxes, [box])


def test_a_few_photos_without_a_yolo_file_are_counted(folder):
    (folder / "labels/a.txt").touch()
    (folder / "labels/b.txt").touch()
    (warning,) = feed(folder / "images", MODEL, labels=folder / "labels").warnings
    assert warning.startswith("1 of 3 photos have no YOLO file, and count as having no objects.")
