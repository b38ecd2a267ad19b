import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, normal, worst_sqnr


def input_span(width, samples, **options):
    net = Net()
    result = quantkit.quantize(net.build(net.dense(net.input([1, width]), 4)), samples, io="int8", jobs=1, **options)
    return 255 * result.inputs[0].scale / np.ptp(samples)


def test_a_short_vector_with_a_tail_gets_room():
    assert 1.2 < input_span(8, normal(64, 8)) <= 2


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (normal(64, 4096), {}),
        (normal(64, 8).clip(-0.5, 0.5), {}),
        (normal(64, 8), {"ranges": "minmax"}),
        (normal(64, 8), {"effort": "fast"}),
    ],
    ids=["a large tensor", "a bounded one", "a method that was asked for", "the fast effort"],
)
def test_others_get_none(samples, options):
    assert input_span(samples.shape[1], samples, **options) < 1.02


def test_a_small_network_gains_on_new_samples():
    net = Net()
    model = net.build(net.dense(net.dense(net.dense(net.input([1, 6]), 16, codes.RELU), 16, codes.RELU), 3))

    def mean_sqnr(**options):
        results = (quantkit.quantize(model, normal(40, 6, seed=seed), jobs=1, **options) for seed in (1, 2, 3))
        return np.mean([worst_sqnr(model, result.to_bytes(), normal(500, 6, seed=9)) for result in results])

    assert mean_sqnr() > mean_sqnr(ranges="minmax") + 3


def test_equalizing_very_many_channels_leaves_room_for_new_samples():
    net = Net()
    model = net.build(net("SOFTMAX", net.dense(net.dense(net.input([1, 12]), 8, codes.RELU), 9000), beta=1.0))
    result = quantkit.quantize(model, normal(64, 12), keep_float="SOFTMAX", jobs=1)
    assert worst_sqnr(model, result.to_bytes(), normal(32, 12, seed=2)) > 20
