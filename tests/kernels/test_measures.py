import numpy as np
import pytest

from quantkit.kernels.histogram import Histogram
from quantkit.kernels.measures import ErrorSums, distinct_values, error_sums


@pytest.mark.parametrize("seed", range(5))
def test_streamed_errors_match_the_formulas(seed):
    random = np.random.default_rng(seed)
    expected = random.normal(size=(6, 50))
    actual = expected + random.normal(size=expected.shape) * 0.01
    sums = ErrorSums(*np.sum([error_sums(*pair) for pair in zip(expected, actual, strict=True)], axis=0))
    assert sums.sqnr_db == pytest.approx(20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected)))


@pytest.mark.parametrize("seed", range(5))
def test_histograms_merge_to_that_of_all_values_and_resolve_any_magnitude(seed):
    random = np.random.default_rng(seed)
    values = (random.normal(size=600) * 10.0 ** random.uniform(-20, 20, 600)).astype(np.float32)
    merged = Histogram.of(values[400:]).merge(Histogram.of(values[:400]))
    assert np.array_equal(merged.counts, Histogram.of(values).counts)
    centres, counts = merged.finite_values()
    assert np.allclose(np.repeat(centres, counts.astype(int)), np.sort(values), rtol=1 / 250, atol=0)


def test_a_histogram_leaves_out_what_is_not_finite():
    centres, counts = Histogram.of(np.array([np.nan, np.inf, -np.inf, 0, 0])).finite_values()
    assert (centres.tolist(), counts.tolist()) == ([0], [2])


def test_distinct_values_finds_a_rare_one_among_many():
    values = np.zeros(100_000, np.float32)
    values[[77, 4321, 99_999]] = 1, np.nan, 3
    assert sorted(distinct_values(values, 12)) == [0, 1, 3]
    assert len(distinct_values(np.arange(1e5), 12)) == 12
