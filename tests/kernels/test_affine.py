import numpy as np
import pytest

from quantkit.kernels.affine import Affine, Range, covering


def random_ranges(seed, count=200):
    random = np.random.default_rng(seed)
    for _ in range(count):
        yield Range(*sorted((random.normal(size=2) * 10.0 ** random.uniform(-8, 8)).tolist()))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_values_in_the_range_come_back_within_a_step_and_zero_exactly(dtype):
    for values in random_ranges(0):
        affine = covering(values, dtype)
        points = np.linspace(*values, 50).astype(np.float32)
        assert np.abs(affine.dequantize(affine.quantize(points)) - points).max() <= 0.51 * affine.scale
        assert affine.dequantize(affine.quantize(np.zeros(1))) == 0
        assert affine.scale * (np.iinfo(dtype).max - np.iinfo(dtype).min) <= 2.001 * values.span


def test_values_outside_saturate_even_infinite_ones():
    stored = Affine("int8", 1e-3, -5).quantize(np.array([-np.inf, -3e38, 3e38, np.inf]))
    assert stored.tolist() == [-128, -128, 127, 127]


def test_int16_is_symmetric():
    assert {covering(values, "int16").zero_point for values in random_ranges(1)} == {0}


def test_both_8_bit_types_hold_the_same_grid():
    for values in random_ranges(2):
        signed = covering(values, "int8")
        assert signed.as_type("uint8").range == signed.range


def test_a_tensor_that_was_always_zero_gets_a_usable_scale():
    assert 1e-9 < covering(Range(0, 0), "int8").scale < 1e-3
