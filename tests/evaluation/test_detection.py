"""Detectors: their layouts, their lists as sets, and mAP."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers
from PIL import Image

import quantkit
from quantkit.cli.main import run as command
from quantkit.kernels.boxes import corners_of
from tests.builder import Net, normal
from tests.evaluation.pairs import compare_outputs, warned

SIDE = 64
CELLS = 8 * 8 + 4 * 4 + 2 * 2
# In a photo of 256 by 128 pixels, which a letterbox shrinks four times and moves 16 pixels down.
IN_PHOTO = np.array([[16, 8, 96, 48], [128, 40, 240, 120]], np.float32)
CORNERS = IN_PHOTO / 4 + [0, 16, 0, 16]
CLASSES = np.array([0, 2])
SCORES = np.array([0.9, 0.7])


@pytest.fixture
def needs_coco():
    pytest.importorskip("pycocotools")


def giving(*tables, name="y{}"):
    """A model that takes a photo and always gives these outputs."""
    net = Net()
    level = net("MEAN", net.input([1, SIDE, SIDE, 3]), [0, 1, 2, 3], shape=())
    nothing = net("SUB", level, level)
    tables = [np.asarray(table, np.float32)[None] for table in tables]
    return net.build(
        *(net("ADD", nothing, table, shape=table.shape, name=name.format(n)) for n, table in enumerate(tables))
    )


def grid(rows, objectness, unit, count=2):
    """Each object twice, so that suppression has work to do."""
    table = np.zeros((rows, 7 + objectness))
    table[:, :4] = np.array([30, 30, 8, 8]) / unit
    for number in range(count):
        low, high = CORNERS[number].reshape(2, 2)
        for row, weaker in ((number, 1), (number + 5, 0.95)):
            table[row, :4] = np.r_[(low + high) / 2, high - low] / unit
            table[row, 4] = objectness
            table[row, 4 + objectness + CLASSES[number]] = SCORES[number] * weaker
    return table


def padded(*columns, count=2):
    return np.pad(np.column_stack(columns)[:count], ((0, 10 - count), (0, 0)))


def postprocess(count=2):
    table = padded(CORNERS[:, [1, 0, 3, 2]] / SIDE, SCORES, CLASSES, count=count)
    return [table[:, 4], table[:, :4], count, table[:, 5]]


LAYOUTS = {
    "yolov5,xywh,normalized": lambda count: [grid(3 * CELLS, 1, SIDE, count)],
    "yolov5,xywh,pixels": lambda count: [grid(50, 1, 1, count).T],
    "yolov8,xywh,pixels": lambda count: [grid(CELLS, 0, 1, count).T],
    "yolov8,xywh,normalized": lambda count: [grid(50, 0, SIDE, count)],
    "rows,xyxy,pixels": lambda count: [padded(CORNERS, SCORES, CLASSES, count=count)],
    "rows,xyxy,normalized": lambda count: [padded([0, 0], CORNERS / SIDE, CLASSES, SCORES, count=count)],
    "postprocess,yxyx,normalized": postprocess,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Photos with the same labels in both forms."""
    folder = tmp_path_factory.mktemp("photos")
    (folder / "images").mkdir()
    (folder / "labels").mkdir()
    sides = IN_PHOTO[:, 2:] - IN_PHOTO[:, :2]
    rows = np.column_stack([CLASSES, (IN_PHOTO[:, :2] + sides / 2) / [256, 128], sides / [256, 128]])
    coco = {"images": [], "annotations": [], "categories": [{"id": 10 * n + 1, "name": f"<i>{n}"} for n in range(3)]}
    for number in range(4):
        pixels = np.random.default_rng(number).integers(0, 256, (128, 256, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        np.savetxt(folder / "labels" / f"{number}.txt", rows, fmt="%g")
        coco["images"].append({"id": number, "file_name": f"{number}.png", "width": 256, "height": 128})
        for corner, side, kind in zip(IN_PHOTO[:, :2].tolist(), sides.tolist(), CLASSES.tolist(), strict=True):
            coco["annotations"].append({"image_id": number, "bbox": corner + side, "category_id": 10 * kind + 1})
    (folder / "coco.json").write_text(json.dumps(coco))
    return folder


def photos(folder, labels="coco.json"):
    return quantkit.Samples(folder / "images", labels=labels and folder / labels, resize="letterbox", mean=0, std=255)


def pair(layout):
    """The second model misses the second object."""
    return giving(*LAYOUTS[layout](2)), giving(*LAYOUTS[layout](1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognized_and_mapped_back_to_the_photo(needs_coco, folder, layout):
    found = quantkit.compare(*pair(layout), photos(folder), metric="map", max_drop=10)
    assert found.detections.layout == layout
    figures = [(metric.name, round(metric.float_value), round(metric.quantized_value)) for metric in found.metrics]
    assert figures == [("map", 100, 50), ("map50", 100, 50)]
    assert (found.detections.matched, found.detections.lost) == (50, 4)
    assert found.missed[0].startswith("Missed `max_drop=10`: on 4 samples mAP went from 100.00% to 50.00%")
    json.dumps(found.to_dict(), allow_nan=False)


@pytest.mark.parametrize(("labels", "float_value"), [("labels", 100), (None, None)])
def test_the_truth_may_be_text_files_or_the_float_model(needs_coco, folder, labels, float_value):
    metric = quantkit.compare(*pair("yolov8,xywh,pixels"), photos(folder, labels), metric="map").metrics[0]
    assert (metric.float_value, metric.quantized_value) == (pytest.approx(float_value), pytest.approx(50))


def test_a_flag_overrides_the_layout_and_a_wrong_one_is_noticed(needs_coco, folder):
    model = giving(padded(CORNERS[:, [1, 0, 3, 2]], SCORES, CLASSES))
    wrong = quantkit.compare(model, model, photos(folder), metric="map")
    assert wrong.float_at_chance
    assert warned(wrong, "`box_layout=...`")
    right = quantkit.compare(model, model, photos(folder), metric="map", box_layout="yxyx")
    assert right.metrics[0].float_value == pytest.approx(100) and not warned(right, "`box_layout=...`")
    for layout, message in (("yolov9", "at most one of"), ("xyxy,xywh", "at most one of")):
        with pytest.raises(quantkit.QuantkitError, match=message):
            quantkit.compare(model, model, photos(folder), box_layout=layout)


def float_map(model, data):
    return quantkit.compare(model, model, data, metric="map", jobs=1).metrics[0].float_value


def with_postprocess(class_count, classes):
    """A perfect detector that ends in the runtime's own op. Each object is an anchor, which needs no offset."""
    net = Net()
    level = net("MEAN", net.input([1, SIDE, SIDE, 3]), [0, 1, 2, 3], shape=())
    nothing = net("SUB", level, level)
    tables = np.zeros((1, 2, 4)), 0.9 * np.eye(1 + class_count)[None, 1 + np.array(classes)]
    inputs = [net("ADD", nothing, table.astype(np.float32), shape=table.shape) for table in tables]
    low, high = CORNERS[:, [1, 0]] / SIDE, CORNERS[:, [3, 2]] / SIDE
    anchors = np.hstack([(low + high) / 2, high - low]).astype(np.float32)
    op = net.op("CUSTOM", [*inputs, anchors], [net.tensor(shape) for shape in [(1, 2, 4), (1, 2), (1, 2), (1,)]])
    options = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": class_count}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5, **{f"{axis}_scale": 1.0 for axis in "xyhw"}}
    op.custom_code, op.custom_options = "TFLite_Detection_PostProcess", bytes(flexbuffers.Dumps(options))
    return net.build(*op.outputs)


def labelled_as(folder, tmp_path, ids, categories):
    """The photos, with these category ids for their two objects."""
    coco = json.loads((folder / "coco.json").read_text())
    coco["categories"] = [{"id": number, "name": f"kind {number}"} for number in categories]
    for place, annotation in enumerate(coco["annotations"]):
        annotation["category_id"] = ids[place % 2]
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    return photos(folder, tmp_path / "coco.json")


COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


@pytest.mark.parametrize(("count", "classes", "categories"), [(90, [0, 17], COCO_IDS), (80, [0, 16], [1, 3, 18])])
def test_the_postprocess_op_says_how_many_classes_there_are(needs_coco, folder, tmp_path, count, classes, categories):
    data = labelled_as(folder, tmp_path, [1, 18], categories)
    assert float_map(with_postprocess(count, classes), data) == pytest.approx(100)


def test_a_known_count_is_not_bent_to_flatter_the_model(needs_coco, folder, tmp_path):
    data = labelled_as(folder, tmp_path, [1, 18], COCO_IDS)
    assert float_map(with_postprocess(90, [0, 16]), data) == pytest.approx(50)


@pytest.mark.parametrize("classes", [[0, 16], [0, 17], [1, 18]], ids=["80", "90", "91"])
def test_a_list_that_hides_its_class_count_is_numbered_by_its_answers(needs_coco, folder, tmp_path, classes):
    data = labelled_as(folder, tmp_path, [1, 18], COCO_IDS)
    assert float_map(giving(padded(CORNERS, SCORES, classes)), data) == pytest.approx(100)


def with_file(model, name, content):
    file = io.BytesIO(model)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def widened(table, width=85):
    return np.pad(table, ((0, 0), (0, width - table.shape[1])))


@pytest.mark.parametrize(("rows", "objectness"), [(CELLS, 0), (CELLS, 1), (3 * CELLS, 1)])
def test_a_head_85_wide_without_metadata(needs_coco, folder, rows, objectness):
    assert float_map(giving(widened(grid(rows, objectness, 1)).T), photos(folder, "labels")) == pytest.approx(100)


def test_an_objectness_that_is_always_one(needs_coco, folder):
    table = grid(CELLS, 1, 1)
    table[:, 4] = 1
    assert float_map(giving(table), photos(folder, "labels")) == pytest.approx(100)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", json.dumps({"task": "detect", "names": {n: f"kind {n}" for n in range(81)}})),
        ("temp_meta.txt", repr({"task": "detect", "names": {n: f"kind {n}" for n in range(81)}})),
        ("labels.txt", "".join(f"kind {n}\n" for n in range(81))),
    ],
    ids=["metadata.json", "temp_meta.txt", "labels.txt"],
)
def test_metadata_says_whether_a_head_has_an_objectness(needs_coco, folder, name, content):
    table = widened(grid(CELLS, 0, 1))
    table[:, 84] = table[:, 4]  # Two classes that are high together look like an objectness and a class.
    assert float_map(with_file(giving(table.T), name, content), photos(folder, "labels")) == pytest.approx(100)


def test_a_label_file_shows_an_objectness_in_a_head_of_any_width(needs_coco, folder):
    model = with_file(giving(grid(CELLS, 1, 1)), "labels.txt", "a\nb\nc")
    assert float_map(model, photos(folder, "labels")) == pytest.approx(100)


def test_key_points_after_the_declared_classes_are_no_classes(folder):
    table = np.hstack([grid(CELLS, 0, SIDE), np.full((CELLS, 6), 0.5)])
    model = with_file(giving(table.T), "metadata.json", json.dumps({"task": "pose", "names": list("abc")}))
    assert quantkit.compare(model, model, photos(folder, None), jobs=1).detections.float_detections == 8


def test_many_photos_without_a_yolo_file_need_a_flag(needs_coco, folder, tmp_path, capsys):
    (tmp_path / "labels").mkdir()
    shutil.copy(folder / "labels/3.txt", tmp_path / "labels")
    (tmp_path / "a.tflite").write_bytes(giving(grid(CELLS, 0, 1).T))
    arguments = ["compare", *[f"{tmp_path}/a.tflite"] * 2, f"--data={folder}/images", f"--labels={tmp_path}/labels"]
    arguments += ["--resize=letterbox", "--normalize=0..1", "--metric=map", "--json"]
    assert command(arguments) == 2
    assert "--yolo-missing" in capsys.readouterr().err
    for meaning, expected in (("empty", (25, 4, 0)), ("unlabelled", (100, 1, 3))):
        assert command([*arguments, f"--yolo-missing={meaning}"]) == 0
        printed = capsys.readouterr()
        metric = json.loads(printed.out)["metrics"][0]
        assert (metric["float_value"], metric["samples"], metric["left_out"]) == pytest.approx(expected)
        assert "3 of 4 photos have no YOLO file" in printed.err


def test_a_split_head_is_read_as_one_and_scores_alone_are_no_head(folder):
    table = grid(3 * CELLS, 1, 1)
    split = giving(table[:, :2], table[:, 2:4], table[:, 4:], name="y_part{}")
    found = quantkit.compare(split, split, photos(folder, None))
    assert (found.detections.layout, found.detections.float_detections) == ("yolov5,xywh,pixels", 8)
    assert [output.holds for output in found.outputs] == ["boxes", "boxes", ""]
    assert [part.columns for part in found.outputs[2].parts] == [(0,), (1, 2, 3)]
    scores = giving(np.random.default_rng(0).random((CELLS, 20)) ** 9)
    found = quantkit.compare(scores, scores, photos(folder, None))
    assert (found.detections, found.outputs[0].parts) == (None, ())


def test_metrics_of_other_tasks_are_refused(folder):
    with pytest.raises(quantkit.QuantkitError, match='use `metric="map"`'):
        quantkit.compare(*pair("yolov5,xywh,normalized"), photos(folder), metric="iou")
    with pytest.raises(quantkit.QuantkitError, match="list of detections"):
        quantkit.compare(*pair("rows,xyxy,pixels"), photos(folder), metric="mae")


def test_the_command_shows_the_figures_and_draws_the_boxes(needs_coco, folder, tmp_path, capsys):
    paths = [tmp_path / name for name in ("a.tflite", "b.tflite")]
    for path, content in zip(paths, pair("yolov5,xywh,normalized"), strict=True):
        path.write_bytes(content)
    flags = [f"--data={folder}/images", f"--labels={folder}/coco.json", "--resize=letterbox", "--mean=0", "--std=255"]
    assert (
        command(
            ["compare", *map(str, paths), *flags, "--metric=map", "--report-samples", f"--report={tmp_path}/a.html"]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("mAP50", "95% interval", "yolov5,xywh,normalized", "(class scores)"))
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "mAP fell by 50.00 points" in page
    assert page.count('class="box alone" title="&lt;i&gt;2: 0.70" style="left: 50.0%; top: 40.6%;') == 4
    assert page.count('class="box"') == 8


def lists(count=30, rows=8):
    random = np.random.default_rng(0)
    boxes = corners_of(np.concatenate([random.uniform(0, 600, (count, rows, 2)), np.full((count, rows, 2), 80)], -1))
    scores = -np.sort(-random.uniform(0.3, 1, (count, rows, 1)), axis=1)
    return np.concatenate([boxes, scores, random.integers(0, 5, (count, rows, 1))], -1)


def test_the_order_of_a_list_means_nothing():
    expected = lists()
    noisy = expected + normal(*expected.shape) * [1, 1, 1, 1, 0.01, 0]
    in_order, shuffled = (compare_outputs(expected, actual) for actual in (noisy, noisy[:, ::-1]))
    assert shuffled.sqnr_db == pytest.approx(in_order.sqnr_db) == pytest.approx(36.6, abs=0.5)
    assert (shuffled.detections.matched, shuffled.warnings) == (100, ())
    assert [part.holds for part in shuffled.outputs[0].parts] == ["boxes", "scores", "classes"]


def test_the_last_row_of_a_full_list_may_be_another():
    actual = lists()
    actual[:, -1, :4] += 1000
    assert compare_outputs(lists(), actual).sqnr_db > 40


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x * [1, 1, 1, 1, 0, 1],
        lambda x: x + np.eye(6)[5],
        lambda x: x + 90 * np.eye(6)[0] + 90 * np.eye(6)[2],
        np.zeros_like,
    ],
    ids=["no scores", "other classes", "moved boxes", "nothing"],
)
def test_a_damaged_list_is_not_excused(damage):
    found = compare_outputs(lists(), damage(lists()), min_sqnr=10)
    assert found.far
    assert "(scores)" in found.missed[0]
    assert found.detections.matched < 10


def test_a_list_with_no_batch_axis_whose_length_varies():
    def above(threshold):
        net = Net()
        rows = net("RESHAPE", net.input([1, 8, 6]), [8, 6], shape=[8, 6])
        scores = net("GATHER", rows, 4, axis=1, shape=[8])
        chosen = net("WHERE", net("GREATER", scores, threshold, shape=[8], dtype="bool"), shape=[1, 1], dtype="int64")
        kept = net("GATHER_ND", rows, chosen, shape=[1, 6])
        chosen.shape_signature = (-1, 1)
        kept.shape_signature = (-1, 6)
        return net.build(kept)

    data = (lists() * [1, 1, 1, 1, 1.2, 1] - [0, 0, 0, 0, 0.2, 0]).astype(np.float32)
    found = quantkit.compare(above(0.25), above(0.27), data)
    assert found.detections.lost == ((data[..., 4] > 0.25) & (data[..., 4] <= 0.27)).sum() > 0
    assert (found.sqnr_db > 35, found.warnings) == (True, ())
