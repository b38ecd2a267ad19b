import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Statistics
from quantkit.graph import codes
from tests.builder import Net, float_ops, load, normal, quantized, run

HERE = Path(__file__).parent


def network(seed=0, every_output=False):
    net = Net(seed=seed)
    x = net.input([1, 6, 6, 3])
    shifted = net("ADD", net.conv(x, 4), net.normal(4))
    rectified = net("RELU", shifted)
    (looped,) = net.loop(2, [rectified], lambda body, value: [body.depthwise(value, activation=codes.RELU6)])
    scores = net.dense(net("RESHAPE", looped, [1, 144], shape=[1, 144]), 5)
    return net.build(*([x, shifted, rectified, looped] if every_output else []), scores)


def saved(statistics, path):
    statistics.save(path)
    return path.read_bytes()


def test_extremes_are_exact_and_keyed_by_the_sources_tensors():
    model, x = network(every_output=True), normal(40, 6, 6, 3)
    statistics = quantkit.calibrate(model, x)
    assert statistics.samples == 40
    assert statistics.ranges["0:0"] == (x.min(), x.max())
    for tensor, values in zip(load(model).subgraphs[0].outputs, run(model, x), strict=True):
        assert statistics.ranges[tensor.key] == pytest.approx((values.min(), values.max()), rel=1e-5)


def test_the_file_depends_neither_on_order_nor_on_workers_and_parts_merge(tmp_path):
    model, x, path = network(), normal(70, 6, 6, 3), tmp_path / "stats"
    whole = saved(quantkit.calibrate(model, x, jobs=1), path)
    assert saved(quantkit.calibrate(model, x[::-1], jobs=3), path) == whole
    assert saved(quantkit.calibrate(model, x[25:]).merge(quantkit.calibrate(model, x[:25])), path) == whole
    assert saved(Statistics.load(path), path) == whole


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_the_models_bytes_depend_neither_on_order_nor_on_workers(effort):
    model, x = network(), normal(70, 6, 6, 3)
    assert quantized(model, x, effort=effort, jobs=1) == quantized(model, x[::-1], effort=effort, jobs=3)


@pytest.mark.parametrize("ranges", ["minmax", "mse"])
def test_saved_statistics_give_the_model_that_the_samples_give(ranges, tmp_path):
    model, x = network(), normal(40, 6, 6, 3)
    quantkit.calibrate(model, x).save(tmp_path / "stats")
    result = quantkit.quantize(model, stats=tmp_path / "stats", effort="fast", ranges=ranges)
    assert result.to_bytes() == quantized(model, x, ranges=ranges)
    assert any("NOT CHECKED" in warning for warning in result.warnings)


def test_statistics_of_another_model_are_refused():
    x = normal(4, 6, 6, 3)
    statistics, other = quantkit.calibrate(network(), x), network(seed=1)
    with pytest.raises(QuantkitError, match="another model"):
        quantkit.quantize(other, stats=statistics)
    with pytest.raises(QuantkitError, match="different models"):
        statistics.merge(quantkit.calibrate(other, x))


def test_a_file_of_version_1_keeps_working():
    """Never write these two files again: they stand for what users have saved."""
    statistics = Statistics.load(HERE / "version1.stats")
    assert statistics.samples == 20 and statistics.ranges["0:0"] == (-1, 3)
    content = quantkit.quantize(HERE / "version1.tflite", stats=statistics, ranges="minmax", io="int8").to_bytes()
    assert not float_ops(content)
    assert load(content).subgraphs[0].inputs[0].affine.scale == pytest.approx(4 / 255)


def edited(path, **changes):
    with zipfile.ZipFile(HERE / "version1.stats") as archive:
        content = json.loads(archive.read("statistics.json"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("statistics.json", json.dumps(content | changes))
    return path


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"version": 2}, "newer quantkit"),
        ({"format": "other"}, "not a statistics file"),
        ({"tensors": {"0:0": {"min": "2", "max": "1", "bins": [], "counts": []}}}, "damaged"),
        ({"tensors": {"0:0": {"min": "nan", "max": "1", "bins": [], "counts": []}}}, "damaged"),
        ({"tensors": {"0:0": {"min": "0", "max": "1", "bins": [1], "counts": []}}}, "damaged"),
    ],
)
def test_a_bad_file_is_refused(changes, match, tmp_path):
    with pytest.raises(QuantkitError, match=match):
        Statistics.load(edited(tmp_path / "stats", **changes))


def test_a_file_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr("quantkit.calibration.statistics.MAX_UNPACKED_BYTES", 100)
    with pytest.raises(QuantkitError, match="the limit"):
        Statistics.load(HERE / "version1.stats")


def test_infinities_survive_the_file(tmp_path):
    net = Net()
    model = net.build(net("LOG", net("RELU", net.input([1, 4]))))
    quantkit.calibrate(model, normal(4, 4)).save(tmp_path / "stats")
    assert Statistics.load(tmp_path / "stats").ranges["0:2"][0] == -np.inf
