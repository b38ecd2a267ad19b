"""Statistics, recipes and target profiles that a release saved open whole, and still give sound models."""

import json
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantkit
from tests.builder import float_ops, sqnr

HERE = Path(__file__).parent


def each(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def model_and_samples(path):
    """A fixture's name starts with its model's. The samples are by signature."""
    name = path.name.split(".")[0]
    with np.load(path.with_name(f"{name}.npz")) as samples:
        return path.with_name(f"{name}.tflite").read_bytes(), dict(samples)


def outputs(content, signature, samples):
    """From a fresh interpreter for each sample, so that no state carries over."""
    values = []
    for sample in samples:
        runner = Interpreter(model_content=content, num_threads=1).get_signature_runner(signature)
        (name,) = runner.get_input_details()
        values.extend(runner(**{name: sample[None]}).values())
    return np.stack(values)


def stored(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("statistics.json"))


@each("*.stats")
def test_statistics_open_whole(path, tmp_path):
    statistics = quantkit.Statistics.load(path)
    statistics.save(tmp_path / "again.stats")
    before, after = stored(path), stored(tmp_path / "again.stats")
    assert (statistics.model_sha256, statistics.samples) == (before["model_sha256"], before["samples"])
    for key, entry in before["tensors"].items():
        assert statistics.ranges[key] == (float(entry["min"]), float(entry["max"]))
        assert entry.items() <= after["tensors"][key].items()


@each("*.stats")
def test_tensor_keys_keep_their_meaning(path):
    """So that old statistics can be merged with new ones."""
    model, samples = model_and_samples(path)
    today = quantkit.calibrate(model, samples, jobs=1).ranges
    saved = quantkit.Statistics.load(path).ranges
    shared = saved.keys() & today.keys()
    assert len(shared) > len(saved) / 2
    for key in shared:
        assert today[key] == pytest.approx(saved[key], rel=1e-3, abs=1e-4), key


@each("*.stats")
@pytest.mark.parametrize("ranges", ["minmax", "mse"])
def test_statistics_give_a_fully_quantized_model(path, ranges):
    model, samples = model_and_samples(path)
    content = quantkit.quantize(model, stats=path, ranges=ranges, integer_only=True).to_bytes()
    assert float_ops(content) == []
    for signature, values in samples.items():
        assert sqnr(outputs(model, signature, values), outputs(content, signature, values)) > 25


@each("*.toml")
def test_recipes_open_whole(path, tmp_path):
    recipe = quantkit.Recipe.load(path)
    settings = tomllib.loads(path.read_text())
    del settings["version"]
    for rule, table in zip(recipe.rules, settings.pop("rules", []), strict=True):
        assert {name: getattr(rule, name) for name in table} == table
    for name, value in settings.items():
        assert getattr(recipe, name) == (tuple(value) if isinstance(value, list) else value)
    recipe.save(tmp_path / "again.toml")
    assert quantkit.Recipe.load(tmp_path / "again.toml") == recipe


@each("*.*.toml")
@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_recipes_give_each_layer_the_same_precision(path, monkeypatch):
    # The recorded figures are from samples that set the ranges, on which headroom can only cost.
    monkeypatch.setattr("quantkit.plan.ranges.with_headroom", lambda seen, *_: seen.range)
    model, samples = model_and_samples(path)
    recorded = json.loads(path.with_suffix(".json").read_text())
    result = quantkit.quantize(model, samples, recipe=path, jobs=1)
    layers = {op.at: [op.name, op.precision, op.weight_bits] for op in result.ops}
    # A pool has weights only where it is written as a depthwise layer, which is no part of a recipe.
    pools = {op.at for op in result.ops if op.type == "AVERAGE_POOL_2D"}
    for address, (name, precision, bits) in recorded["layers"].items():
        assert layers[address][:2] == [name, precision]
        assert layers[address][2] == bits or address in pools
    assert result.comparison.sqnr_db > recorded["sqnr_db"] - 3


@each("*.rescued.toml")
def test_a_recipe_holds_its_rescue_without_searching_again(path):
    model, samples = model_and_samples(path)
    result = quantkit.quantize(model, samples, recipe=path, jobs=1)
    plain = quantkit.quantize(model, samples, rescue=False, jobs=1)
    assert result.rescue is None
    assert result.comparison.sqnr_db > 20 > plain.comparison.sqnr_db


@each("profiles/*.toml")
def test_profiles_predict_the_same_placement(path):
    model, samples = model_and_samples(path.parent.with_name("cnn"))
    deployment = quantkit.quantize(model, samples, target=path, effort="fast", jobs=1).deployment
    assert json.loads(path.with_suffix(".json").read_text()) == {
        "accelerator": deployment.accelerator,
        "on_cpu": sorted(op.type for op in deployment.unaccelerated),
        "partitions": deployment.partitions,
    }
