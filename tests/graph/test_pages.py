"""A large model's new weights move to mapped files. That changes no byte of the result."""

import mmap

import numpy as np
import pytest

import quantkit
from quantkit.graph import pages
from quantkit.graph.model import Tensor
from tests.builder import Net, normal
from tests.language.decoders import Tiny, token_ids


def spill_early(monkeypatch, after_bytes=0):
    monkeypatch.setattr(pages, "_IN_MEMORY_BYTES", after_bytes)
    monkeypatch.setattr(pages, "_FILE_BYTES", 4096)


def is_mapped(array):
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def test_only_the_weights_past_the_limit_move_and_all_keep_their_values(monkeypatch):
    spill_early(monkeypatch, after_bytes=100)
    random = np.random.default_rng(0)
    arrays = [random.integers(-128, 128, shape, np.int8).T for shape in [(9, 9), (7, 5), (60, 60), (90, 90), (3, 1)]]
    tensors = [Tensor(str(number), "w", "int8", array.shape, data=array) for number, array in enumerate(arrays)]
    spill = pages.Spill()
    for tensor in tensors:
        spill.take(tensor)
    spill.close()
    assert [is_mapped(tensor.values) for tensor in tensors] == [False, True, True, True, True]
    assert all(np.array_equal(tensor.values, array) for tensor, array in zip(tensors, arrays, strict=True))


def convolutions():
    net = Net()
    return net.build(net.conv(net.depthwise(net.conv(net.input([1, 8, 8, 3]), 16, activation=1)), 8))


@pytest.mark.parametrize(
    ("build", "data", "options"),
    [
        (convolutions, normal(32, 8, 8, 3), {}),
        (convolutions, None, {"scheme": "float16"}),
        (Tiny().build, token_ids(8, 48), {"scheme": "dynamic", "weight_bits": 4, "block_size": 32}),
    ],
)
def test_the_result_is_the_same_from_mapped_weights(build, data, options, monkeypatch):
    expected = quantkit.quantize(build(), data, jobs=1, **options).to_bytes()
    spill_early(monkeypatch)
    assert quantkit.quantize(build(), data, jobs=1, **options).to_bytes() == expected
