"""Detectors' heads in integers: each kind of value keeps a scale of its own, and a selection needs no float op."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.cli import main
from quantkit.formats.exporter import model_bytes
from quantkit.graph import codes
from tests.builder import Net, float_ops, join, kinds, load, normal, permute, quantization, reshape, run, sqnr, take

CELLS, POINTS, CLASSES, KEPT = 36, 5, 7, 10
SAMPLES = normal(48, 6, 6, 3)


def features(net):
    return net.conv(net.input([1, 6, 6, 3]), 16, activation=codes.RELU)


def columns(net, x, weights):
    """[1, channel, cell], as Ultralytics lays its heads out."""
    return reshape(net, permute(net, net.conv(x, weights=weights), 0, 3, 1, 2), 1, len(weights), CELLS)


def poses():
    """One layer gives large offsets beside small logits, and the output has pixels beside visibilities."""
    net = Net()
    sizes = np.tile(np.float32([20, 20, 0.4]), POINTS)[:, None, None, None]
    raw = reshape(net, columns(net, features(net), net.normal(3 * POINTS, 1, 1, 16) * sizes), 1, POINTS, 3, CELLS)
    places = net("ADD", take(net, raw, 2, 0, 2), np.linspace(0, 600, CELLS, dtype="f"))
    points = reshape(net, join(net, 2, places, net("LOGISTIC", take(net, raw, 2, 2))), 1, 3 * POINTS, CELLS)
    points.name = "points"
    return net.build(points)


@pytest.mark.parametrize(
    "settings", [{}, {"io": "int8", "split_outputs": True}, {"target": "micro", "split_outputs": True}]
)
def test_places_and_visibilities_each_keep_a_scale_from_the_last_layer_on(settings):
    model = poses()
    result = quantization(model, SAMPLES, **settings)
    (expected,) = run(model, SAMPLES)
    parts = run(result.to_bytes(), SAMPLES)
    actual = np.concatenate(parts, result.split_outputs[0].axis + 1) if settings else parts[0]
    is_visibility = np.arange(3 * POINTS) % 3 == 2
    assert min(sqnr(expected[:, :, chosen], actual[:, :, chosen]) for chosen in (is_visibility, ~is_visibility)) > 32
    assert kinds(result.to_bytes()).count("CONV_2D") == 3
    assert not any("very different size" in warning for warning in result.warnings)
    assert quantkit.compare(model, result, SAMPLES, jobs=1).sqnr_db > 20


def test_the_comparison_measures_interleaved_parts_apart():
    result = quantization(poses(), SAMPLES, io="int8")
    assert result.damaged and any("split_outputs" in warning for warning in result.warnings)
    assert [part.sqnr_db < 10 for part in result.comparison.outputs[0].parts] == [False, True]


def selection(classes=CLASSES):
    """As YOLO26 ends: boxes and scores are joined and cut apart again, and a flat index is divided in float."""
    net = Net()
    x = features(net)
    boxes = net("ADD", columns(net, x, net.normal(4, 1, 1, 16)), np.linspace(0, 300, CELLS, dtype="f"))
    scores = net("LOGISTIC", columns(net, x, net.normal(classes, 1, 1, 16, scale=0.3)))
    table = permute(net, join(net, 1, boxes, scores, name="table"), 0, 2, 1)
    flat = reshape(net, take(net, table, 2, 4), 1, CELLS * classes)
    best, places = net.op("TOPK_V2", [flat, KEPT], [net.tensor((1, KEPT)), net.tensor((1, KEPT), "int32")]).outputs
    whole = net("CAST", places, shape=places.shape)
    quotient = net("FLOOR", net("MUL", whole, 1 / classes))
    rows = net("CAST", quotient, shape=places.shape, dtype="int64")
    ids = net("SUB", whole, net("MUL", quotient, float(classes)))
    chosen = net("GATHER", reshape(net, take(net, table, 2, 0, 4), CELLS, 4), rows, shape=(1, KEPT, 4))
    return net.build(join(net, 2, chosen, reshape(net, best, 1, KEPT, 1), reshape(net, ids, 1, KEPT, 1), name="found"))


@pytest.mark.parametrize("settings", [{"scheme": "mixed", "io": "int16"}, {"integer_only": True, "io": "int8"}])
def test_a_selection_runs_with_no_float_op(settings):
    model = selection()
    content = quantization(model, SAMPLES, split_outputs=True, **settings).to_bytes()
    assert float_ops(content) == []
    (expected,) = run(model, SAMPLES)
    actual = np.concatenate(run(content, SAMPLES), -1)
    assert sqnr(expected[..., 4], actual[..., 4]) > 35
    # Near ties may change places, so each photo's best detection is looked for among all.
    is_same = (np.abs(actual[..., :4] - expected[..., :1, :4]) < 4).all(-1) & (actual[..., 5] == expected[..., :1, 5])
    assert is_same.any(-1).all()


def test_index_arithmetic_is_the_same_for_every_index(canonical):
    model = selection()
    graph, simplified = canonical(model)
    assert not {"FLOOR", "MUL", "SUB"} & {op.kind for op in graph.ops() if op.output.is_float}
    np.testing.assert_allclose(run(simplified, SAMPLES), run(model, SAMPLES), rtol=1e-5)


def test_a_division_that_float_gets_wrong_for_some_index_stays_in_float():
    assert np.float32(41) * np.float32(1 / 41) < 1
    with pytest.raises(quantkit.QuantkitError, match="FLOOR"):
        quantization(selection(classes=41), SAMPLES, integer_only=True)


@pytest.mark.parametrize("split", [False, True])
def test_a_target_with_no_selection_names_the_tensor_to_cut_at(split):
    with pytest.raises(quantkit.QuantkitError, match=r'(?s)TOPK_V2.*cut_at="table"'):
        quantization(selection(), SAMPLES, target="micro", split_outputs=split)


@pytest.mark.parametrize("split", [False, True])
def test_a_cut_model_gives_the_tensor_that_was_named(split):
    model = selection()
    result = quantization(model, SAMPLES, cut_at="table", split_outputs=split, **{"target": "micro"} if split else {})
    whole = load(model)
    whole.subgraphs[0].outputs = [op.output for op in whole.ops() if op.name == "table"]
    whole.signatures = []
    (expected,) = run(model_bytes(whole), SAMPLES)
    actual = np.concatenate(run(result.to_bytes(), SAMPLES), 2)
    assert min(sqnr(expected[:, :, part], actual[:, :, part]) for part in (slice(4), slice(4, None))) > 30
    (cut,) = result.cut_off
    assert (cut.reads, cut.gave, cut.ops.count("TOPK_V2")) == (("table",), ("found",), 1)
    assert quantkit.compare(model, result.to_bytes(), SAMPLES, jobs=1).sqnr_db > 20


def test_a_cut_also_gives_whatever_else_the_rest_needs(tmp_path, capsys):
    model = tmp_path / "model.tflite"
    model.write_bytes(selection())
    np.save(tmp_path / "samples.npy", SAMPLES)
    scores = next(op.key for op in load(selection()).ops() if op.kind == "LOGISTIC")
    arguments = ["quantize", str(model), "--data", str(tmp_path / "samples.npy"), "--effort", "fast"]
    arguments += ["-o", str(tmp_path / "cut.tflite"), "--save-recipe", str(tmp_path / "recipe.toml")]
    assert main.run([*arguments, "--cut-at", scores]) == 0
    assert "The application must compute found from that, as these ops did: 2 CONCATENATION" in capsys.readouterr().out
    assert [tensor.shape for tensor in load(tmp_path / "cut.tflite").subgraphs[0].outputs] == [(1, 7, 36), (1, 4, 36)]
    assert main.run([*arguments[:-2], "--recipe", str(tmp_path / "recipe.toml"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["cut_off"][0]["reads"]) == 2


@pytest.mark.parametrize(
    ("name", "message"), [("tabel", "names no tensor.*nearest are table"), ("found", "No op comes after"), (3, "names")]
)
def test_a_cut_that_cannot_be_made_is_refused(name, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        quantization(selection(), SAMPLES, cut_at=name)


def test_a_cut_before_the_state_is_written_is_refused():
    net = Net()
    x = net.dense(net.input([1, 8]), 8, name="early")
    net.initialize(state=np.zeros((1, 8), "f"))
    net.assign("state", total := net("ADD", x, net.read("state", (1, 8))))
    with pytest.raises(quantkit.QuantkitError, match=r"ASSIGN_VARIABLE .* keeps its state"):
        quantization(net.build(total), normal(8, 8), cut_at="early")


@pytest.mark.parametrize("settings", [{"io": "int8"}, {}, {"keep_float": "LOGISTIC"}])
def test_a_score_that_never_passed_its_threshold_still_can(settings):
    """An alarm that sounds when all its inputs are high together, which no sample's were."""
    net = Net()
    model = net.build(
        net("LOGISTIC", net.dense(net.input([1, 16]), weights=np.ones((1, 16), "f"), bias=np.float32([-14])))
    )
    alarms = np.linspace(1.0, 1.5, 14, dtype="f")[:, None] * np.ones(16, "f")
    result = quantkit.quantize(model, normal(200, 16).clip(-2, 2), jobs=1, **settings)
    assert any("had no positive" in warning for warning in result.warnings)
    np.testing.assert_allclose(run(result.to_bytes(), alarms), run(model, alarms), atol=0.05)


def test_a_head_whose_boxes_are_relative_to_their_cells_is_judged_by_its_detections():
    """As YOLOX's is. The input of 32 pixels has 16, 4 and 1 cells."""
    net = Net()
    x = net.input([1, 32, 32, 3])
    maps = []
    for stride in (8, 16, 32):
        cells = net.conv(x, 16, stride=stride, activation=codes.RELU)
        boxes = net.conv(cells, weights=net.normal(4, 1, 1, 16, scale=0.2), bias=np.float32([0.5, 0.5, 0.3, 0.3]))
        maps.append(reshape(net, join(net, 3, boxes, net("LOGISTIC", net.conv(cells, 4, 1))), 1, boxes.size // 4, 8))
    model = net.build(join(net, 1, *maps))
    result = quantkit.quantize(model, normal(64, 32, 32, 3), jobs=1)
    measures = {measure.name: measure.value for measure in result.comparison.measures}
    assert measures["scores"] < 2 and measures["box_iou"] > 95
    # Boxes of several units would cost the scores beside them two bits.
    assert "CONCATENATION" in float_ops(result.to_bytes())
