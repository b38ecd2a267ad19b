import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit.data import photos
from tests.builder import Net, normal

SETTINGS = {"min_sqnr": 20, "effort": "fast", "jobs": 1}


def dense():
    net = Net()
    return net.build(net.dense(net.input([1, 4]), 3))


@pytest.mark.parametrize("validation", [None, normal(30, 4, seed=3)])
def test_tune_reads_a_generator_once(validation):
    readings = []

    def data():
        readings.append(1)
        yield from normal(60, 4)

    tuned = quantkit.tune(dense(), data, validation=validation, **SETTINGS)
    assert len(readings) == 1 and tuned.checked_samples == (15 if validation is None else 30)
    assert quantkit.quantize(dense(), data, recipe=tuned.recipe).to_bytes() == tuned.to_bytes()


@pytest.mark.parametrize(("count", "calibrated"), [(40, 34), (1300, 500)])
def test_tune_takes_each_sample_of_a_loader_once_and_its_recipe_chooses_the_same(count, calibrated):
    rows = normal(count, 4)
    taken = []

    class Loader:
        def __len__(self):
            return count

        def __iter__(self):
            for number, row in enumerate(rows):
                taken.append(number)
                yield row[None]

    tuned = quantkit.tune(dense(), Loader(), **SETTINGS)
    assert len(taken) == len(set(taken)) and tuned.model.samples == calibrated
    assert quantkit.quantize(dense(), Loader(), recipe=tuned.recipe).to_bytes() == tuned.to_bytes()


def test_tune_decodes_each_photo_once(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for number in range(24):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).save(tmp_path / f"{number}.png")
    net = Net()
    model = net.build(net.conv(net.input([1, 4, 4, 3]), 4))
    decoded = []
    in_mode = photos._in_mode
    monkeypatch.setattr(photos, "_in_mode", lambda *arguments: decoded.append(1) or in_mode(*arguments))
    quantkit.quantize(model, quantkit.Samples(tmp_path, normalize="0..1"), effort="fast", jobs=1)
    once = len(decoded)
    quantkit.tune(model, quantkit.Samples(tmp_path, normalize="0..1"), **SETTINGS)
    assert 24 <= once == len(decoded) - once
