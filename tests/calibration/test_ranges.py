import numpy as np
import pytest

from quantkit.calibration.ranges import METHODS, choose_range
from quantkit.calibration.statistics import Observed
from quantkit.kernels.affine import Range, covering
from quantkit.kernels.histogram import Histogram


def observed(values):
    return Observed(Range(float(values.min()), float(values.max())), Histogram.of(values))


def squared_error(values, chosen):
    affine = covering(chosen, "int8")
    return np.square(affine.dequantize(affine.quantize(values)) - values).mean()


@pytest.mark.parametrize("seed", range(3))
def test_mse_comes_close_to_the_best_range_of_a_search(seed):
    values = np.random.default_rng(seed).laplace(size=200_000).astype(np.float32)
    best = min(squared_error(values, Range(-end, end)) for end in np.linspace(5, 15, 21))
    assert squared_error(values, choose_range(observed(values), "mse")) < 1.03 * best


def test_percentile_leaves_out_one_value_in_ten_thousand_at_each_end():
    values = np.random.default_rng(0).normal(size=500_000).astype(np.float32)
    assert choose_range(observed(values), "percentile") == pytest.approx((-3.72, 3.72), abs=0.12)


def test_entropy_ignores_a_stray_value_and_keeps_the_bulk():
    values = np.append(np.random.default_rng(0).normal(size=200_000), 80).astype(np.float32)
    low, high = choose_range(observed(values), "entropy")
    assert low < -2.5 and 2.5 < high < 40


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [[0, 0], [3, 3], [-2, -1], [0, 1] * 50, [0] * 20_000 + [5]])
def test_plain_tensors_keep_their_largest_value(method, values):
    values = np.array(values, np.float32)
    assert choose_range(observed(values), method).peak == pytest.approx(np.abs(values).max(), rel=0.01)
