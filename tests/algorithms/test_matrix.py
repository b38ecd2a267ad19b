"""Every scheme, width, granularity and effort, with samples and without, on one tiny model."""

import itertools

import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, normal, tracking

SCHEMES = ("int8", "int16", "dynamic", "weight-only", "float16")
GRANULARITIES = {"channel": {}, "tensor": {"per_tensor": True}, "block": {"block_size": 32}}
# Well under what the width gives, and well over what a wrong scale or layout does.
MIN_DB = {8: 25, 4: 10, 2: 0.5}


def tiny_model():
    net = Net()
    features = net.conv(net.input([1, 4, 4, 2]), 4, activation=codes.RELU)
    hidden = net.dense(net("RESHAPE", features, [1, 64], shape=(1, 64)), 32, codes.RELU)
    return net.build(net.dense(hidden, 8))


def is_offered(scheme, bits, granularity, has_samples):
    if scheme == "float16":
        return (bits, granularity) == (8, "channel")
    if granularity == "block":
        return (scheme, bits) == ("dynamic", 4)
    return has_samples or scheme not in ("int8", "int16")


CASES = [
    (scheme, bits, granularity, effort, has_samples)
    for scheme, bits, granularity in itertools.product(SCHEMES, MIN_DB, GRANULARITIES)
    for effort, has_samples in itertools.product(("fast", "balanced", "best"), (True, False))
]


@pytest.mark.parametrize(("scheme", "bits", "granularity", "effort", "has_samples"), CASES)
@pytest.mark.slow
def test_each_combination_gives_a_sound_model_or_a_refusal(scheme, bits, granularity, effort, has_samples):
    model, inputs = tiny_model(), normal(16, 4, 4, 2)
    samples = inputs if has_samples else None
    options = {"scheme": scheme, "weight_bits": bits, "effort": effort, "jobs": 1, **GRANULARITIES[granularity]}
    if not is_offered(scheme, bits, granularity, has_samples):
        with pytest.raises(quantkit.QuantkitError) as refusal:
            quantkit.quantize(model, samples, **options)
        assert type(refusal.value) is quantkit.QuantkitError  # Not a crash that was caught.
        return
    result = quantkit.quantize(model, samples, **options)
    assert tracking(model, result.to_bytes(), inputs) > MIN_DB[bits]
    assert (16 if scheme == "float16" else bits) in {op.weight_bits for op in result.ops}
    assert bool(result.steps) == (has_samples and effort != "fast")
