"""SavedModels and Keras files as MODEL."""

import importlib.util
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.formats.converter_script import code_in
from quantkit.formats.opening import open_model
from tests.builder import float_ops, run, sqnr
from tests.runtimes import python_for

_SAVE_MODELS = """
import keras, numpy as np
from keras import layers
keras.utils.set_random_seed(0)
image, extra = keras.Input((6, 6, 1), name="image"), keras.Input((3,), name="extra")
x = layers.BatchNormalization()(layers.Conv2D(4, 3, activation="relu")(image))
x = layers.Concatenate()([layers.Dropout(0.5)(layers.Flatten()(x)), extra])
model = keras.Model([image, extra], layers.Dense(5)(x))
def own_loss(wanted, got):
    return got - wanted
model.compile(loss=own_loss)
model.save("two.keras")
model.export("saved")
recurrent = keras.Sequential([keras.Input((4, 3)), layers.LSTM(8), layers.Dense(5)])
recurrent.save("recurrent.h5")
recurrent.save_weights("only.weights.h5")
for suffix in ("keras", "h5"):
    keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: 2 * x, name="twice")]).save(f"lambda.{suffix}")
random = np.random.default_rng(0)
images, extras, steps = (random.normal(size=(16, *shape)).astype("f4") for shape in ((6, 6, 1), (3,), (4, 3)))
np.savez("values", image=images, extra=extras, steps=steps, two=model([images, extras]), recurrent=recurrent(steps))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    python_for("tensorflow")
    folder = tmp_path_factory.mktemp("keras")
    (folder / "save.py").write_text(_SAVE_MODELS)
    subprocess.run([sys.executable, "save.py"], cwd=folder, check=True)
    return folder, dict(np.load(folder / "values.npz"))


def check_two_inputs(result, values):
    inputs = [values[port.name] for port in result.inputs]
    assert float_ops(result.to_bytes()) == []
    assert sqnr(values["two"], run(result.to_bytes(), *inputs)[0][:, 0]) > 30


def test_keras_file_converts_to_the_same_bytes_so_statistics_stay_valid(saved):
    folder, values = saved
    statistics = quantkit.calibrate(folder / "two.keras", {name: values[name] for name in ("image", "extra")})
    (folder / "renamed").write_bytes((folder / "two.keras").read_bytes())
    check_two_inputs(quantkit.quantize(folder / "renamed", stats=statistics), values)


@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_saved_model(saved):
    folder, values = saved
    samples = {name: values[name] for name in ("image", "extra")}
    check_two_inputs(quantkit.quantize(folder / "saved", samples, effort="fast"), values)


@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_recurrent_h5_file(saved):
    folder, values = saved
    result = quantkit.quantize(folder / "recurrent.h5", values["steps"], effort="fast")
    assert sqnr(values["recurrent"], run(result.to_bytes(), values["steps"])[0][:, 0]) > 25


@pytest.mark.parametrize(
    ("file", "message"),
    [("lambda.keras", r"carry code.*twice"), ("lambda.h5", r"carry code.*twice"), ("only.weights.h5", "only weights")],
)
def test_file_that_is_refused(saved, file, message):
    with pytest.raises(QuantkitError, match=message):
        open_model(saved[0] / file)


def test_code_is_found_at_any_depth():
    def layer(kind, name, module="keras.layers", **config):
        return {"class_name": kind, "module": module, "config": {"name": name, **config}}

    def function(module):
        return {"class_name": "function", "module": module, "config": "act"}

    inner = [
        layer("Dense", "plain", activation=function("keras.activations")),
        layer("TimeDistributed", "wrapper", layer=layer("Lambda", "wrapped")),
        layer("Dense", "borrowing", activation=function("mine")),
        layer("Block", "own", module="mine"),
    ]
    found = code_in(layer("Sequential", "outer", layers=[layer("Functional", "inner", layers=inner)]))
    assert list(found) == ["wrapped (Lambda)", "borrowing (function)", "own (Block)"]


def test_without_the_extra_the_message_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    (tmp_path / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        for name in ("config.json", "metadata.json"):
            archive.writestr(name, json.dumps({}))
    for name in (".", "saved_model.pb", "model.h5", "model.keras"):
        with pytest.raises(QuantkitError, match=r'pip install "\.\[tensorflow\]"'):
            quantkit.inspect(tmp_path / name)


def test_core_imports_no_optional_runtime():
    script = (
        "import sys, quantkit.cli.main; assert not {'tensorflow', 'keras', 'tflite_micro', 'ethosu'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
