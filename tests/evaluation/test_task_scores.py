"""An Ultralytics export with a data.yaml: the score of each task, with no flag."""

import importlib.util
import io
import json
import zipfile

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from tests.evaluation.pairs import warned
from tests.evaluation.shapes import CLASSES, CORNERS, COUNT, NAMES, PHOTO, export, write_data_set

SCORES = {"detect": ["map"], "segment": ["mask_map", "map"], "pose": ["oks_map", "map"], "obb": ["map"]}
SPOILERS = {
    "segment": lambda weights: weights[:, ::-1],
    "pose": lambda points: np.roll(points, 6, axis=2),
    "obb": lambda angles: angles + np.pi / 2,
}
needs_coco = pytest.mark.skipif(not importlib.util.find_spec("pycocotools"), reason="needs pycocotools")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {task: write_data_set(tmp_path_factory.mktemp(task), task) for task in SCORES}


def compare(first, second, samples, **options):
    return quantkit.compare(first, second, samples, jobs=1, **options)


def figures(comparison):
    metrics = (metric for metric in comparison.metrics if not metric.name.endswith("50"))
    return {one.name: (one.float_value and round(one.float_value), round(one.quantized_value)) for one in metrics}


@needs_coco
@pytest.mark.parametrize("task", SPOILERS)
@pytest.mark.parametrize("form", [{}, {"listed": True, "pixels": True, "channels_first": True}], ids=["raw", "listed"])
def test_a_perfect_model_scores_100_and_one_with_only_its_boxes_right_0(data, task, form):
    found = compare(export(task, **form), export(task, **form, spoil=SPOILERS[task]), data[task], max_drop=1)
    main, *others = SCORES[task]
    assert figures(found) == {main: (100, 0), **dict.fromkeys(others, (100, 100))}
    assert f"{found.metrics[0].title} went from 100.00% to 0.00%" in found.missed[0]
    assert found.far


@needs_coco
def test_oks_falls_with_the_distance_by_the_data_sets_own_sigmas(data):
    """Each point is 2 pixels off in the photo, so its similarity is exp(-2 ** 2 / (2 * area * (2 * sigma) ** 2))."""
    areas = 0.53 * np.ptp(CORNERS, axis=2).prod(axis=2)
    similarities = np.exp(-4 / (2 * areas * 0.04**2))
    assert ((similarities > 0.72) & (similarities < 0.8)).all()
    strict = data["pose"].with_name("strict.yaml")
    strict.write_text(data["pose"].read_text() + "kpt_oks_sigmas: [0.02, 0.02, 0.02, 0.02]")
    form = {"pixels": True, "width": 2}
    models = export("pose", **form), export("pose", **form, spoil=lambda points: points + [1, 0] * 4)
    before, after = figures(compare(*models, strict))["oks_map"]
    assert before == 100 and 50 <= after <= 60
    assert figures(compare(*models, data["pose"]))["oks_map"] == (100, 100)


@needs_coco
@pytest.mark.parametrize("task", ["segment", "pose"])
def test_the_truth_may_be_a_coco_file_or_the_float_model(data, task, tmp_path):
    from pycocotools import mask

    def annotation(number, kind, corners):
        outline = [corners.ravel().tolist()]
        if number % 2:
            coded = mask.frPyObjects(outline, 2 * PHOTO[1], 2 * PHOTO[0])[0]
            outline = coded | {"counts": coded["counts"].decode()}
        box = [*corners.min(0), *np.ptp(corners, axis=0)]
        points = np.column_stack([corners, [2] * 4]).ravel().tolist()
        return {"image_id": number, "category_id": kind + 1, "bbox": box, "segmentation": outline, "keypoints": points}

    coco = {  # It was labelled at twice the size.
        "images": [{"id": n, "file_name": f"{n}.png", "width": 512, "height": 256} for n in range(COUNT)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES, 1)],
        "annotations": [annotation(n, CLASSES[at], 2 * CORNERS[n, at]) for n in range(COUNT) for at in (0, 1)],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    model, name = export(task), SCORES[task][0]
    labelled = quantkit.Samples(data["detect"], labels=tmp_path / "coco.json")
    assert figures(compare(model, model, labelled))[name] == (100, 100)
    photos = data[task].parent / "images/val"
    assert figures(compare(model, model, photos, metric=name)) == {name: (None, 100)}


@needs_coco
def test_a_score_that_the_labels_cannot_give_is_skipped_unless_it_was_asked_for(data):
    model = export("segment")
    found = compare(model, model, data["detect"])
    assert figures(found) == {"map": (100, 100)}
    assert warned(found, "(mask_map) was skipped. Some labelled objects have only a box")
    with pytest.raises(quantkit.QuantkitError, match="only a box"):
        compare(model, model, data["detect"], metric="mask_map")
    with pytest.raises(quantkit.QuantkitError, match="no key points"):
        compare(model, model, data["pose"], metric="oks_map")
    with pytest.raises(quantkit.QuantkitError, match="four corners"):
        compare(export("obb"), export("obb"), data["detect"], max_drop=1)


def test_without_pycocotools_the_score_is_skipped_with_the_remedy(data, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "pycocotools" else find_spec(name))
    found = compare(export("pose"), export("pose"), data["pose"])
    assert (found.metrics, found.detections.matched) == ((), 100)
    assert warned(found, "(oks_map, map) was skipped. mAP needs pycocotools") and warned(found, ".[detection]")
    assert not warned(found, "labels were not used")


@needs_coco
def test_an_angle_is_recognized_without_metadata(data):
    model = export("obb", described=False, spoil=lambda angles: angles - np.pi)
    found = compare(model, model, quantkit.Samples(data["obb"], normalize="0..1"))
    assert (found.detections.layout, figures(found)) == ("yolov8,xywhr,normalized", {"map": (100, 100)})
    model = export("obb", described=False)  # These angles could be scores.
    found = compare(model, model, quantkit.Samples(data["obb"], normalize="0..1"), box_layout="yolov8,xywhr")
    assert figures(found) == {"map": (100, 100)}


@needs_coco
@pytest.mark.parametrize(("task", "listed"), [("segment", False), ("pose", True)])
def test_a_result_with_split_integer_outputs_is_scored_and_keeps_its_metadata(data, task, listed):
    model = export(task, listed=listed)
    result = quantkit.quantize(model, data[task], split_outputs=True, io="int8", effort="fast", rescue=False, jobs=1)
    assert result.split_outputs and {port.dtype for port in result.outputs} == {"int8"}
    assert result.notes[0] == "From data.yaml: 6 train photo(s)."
    before, after = figures(compare(model, result, data[task]))[SCORES[task][0]]
    assert before == 100 and after >= 90
    kept, original = (zipfile.ZipFile(io.BytesIO(one)).read("metadata.json") for one in (result.to_bytes(), model))
    assert kept == original


@needs_coco
def test_tune_checks_the_tasks_score_on_the_validation_photos(data):
    result = quantkit.tune(export("pose"), data["pose"], max_drop=5, effort="fast", jobs=1)
    assert (result.checked_on, result.checked_samples) == ("validation", COUNT)
    assert (result.checks[0].metric.name, round(result.checks[0].metric.float_value)) == ("oks_map", 100)


@pytest.mark.parametrize(
    ("task", "mark", "count"),
    [("segment", 'class="masks"', 2), ("pose", 'class="point"', 16), ("obb", "<polygon points", 4)],
)
def test_the_summary_says_what_was_taken_and_the_report_draws_the_shapes(data, task, mark, count, tmp_path, capsys):
    paths = [tmp_path / "a.tflite", tmp_path / "b.tflite"]
    paths[0].write_bytes(export(task))
    paths[1].write_bytes(export(task, spoil=SPOILERS[task]))
    flags = [f"--data={data[task]}", "--samples=1", "--jobs=1", "--report-samples", f"--report={tmp_path}/a.html"]
    assert command(["compare", *map(str, paths), *flags]) == 0
    assert f"From the model's metadata: the task {task}, 3 class name(s), " in capsys.readouterr().out
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert page.count(mark) == count
    assert "&lt;b&gt;red" in page and "<b>red" not in page
