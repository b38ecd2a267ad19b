"""Merging is associative, so it does not matter how samples are cut into shards or runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from quantkit.calibration.collect import MERGE
from quantkit.calibration.observers import ChannelMoments
from quantkit.calibration.statistics import Observed, Statistics, observations_for
from quantkit.graph.model import Model
from quantkit.kernels.affine import Range
from quantkit.kernels.histogram import Histogram

CHANNELS = 3
SHAPES = st.tuples(st.integers(1, 5), st.just(CHANNELS))
VALUES = arrays(np.float32, SHAPES, elements=st.floats(width=32, allow_nan=False))
MODERATE_VALUES = arrays(np.float32, SHAPES, elements=st.floats(-100, 100, width=32))
# A run lacks the tensors of a branch that it never took.
RUNS = st.dictionaries(st.sampled_from(["0:0", "0:1", "1:0"]), VALUES)


def three(strategy):
    return st.tuples(strategy, strategy, strategy)


def both_groupings(merge, parts):
    first, second, third = parts
    return merge(merge(first, second), third), merge(first, merge(second, third))


def range_of(values):
    return Range(float(values.min()), float(values.max()))


def contents(histogram):
    return histogram.bins.tolist(), histogram.counts.tolist()


@given(three(VALUES))
def test_ranges(parts):
    left, right = both_groupings(Range.union, map(range_of, parts))
    assert left == right == range_of(np.concatenate(parts))


@given(three(VALUES | st.just(np.zeros((0, CHANNELS), np.float32))))
def test_histograms(parts):
    left, right = both_groupings(Histogram.merge, map(Histogram.of, parts))
    assert contents(left) == contents(right) == contents(Histogram.of(np.concatenate(parts)))


@given(three(MODERATE_VALUES))
def test_the_moments_of_channels(parts):
    """Sums round, so the groupings agree only closely. That is why shards always merge in one order."""
    parts = [part.astype(np.float64) for part in parts]
    lows = both_groupings(MERGE["min"], [part.min(axis=0) for part in parts])
    highs = both_groupings(MERGE["max"], [part.max(axis=0) for part in parts])
    sums = both_groupings(MERGE["mean"], [(part.sum(axis=0), len(part)) for part in parts])
    squares = both_groupings(MERGE["mean"], [((part**2).sum(axis=0), len(part)) for part in parts])
    whole = np.concatenate(parts)
    for low, high, total, square in zip(lows, highs, sums, squares, strict=True):
        channels = ChannelMoments().result(low, high, np.divide(*total), np.divide(*square))
        assert (channels.low == whole.min(axis=0)).all() and (channels.high == whole.max(axis=0)).all()
        assert channels.mean == pytest.approx(whole.mean(axis=0), abs=1e-9)
        assert channels.variance == pytest.approx(whole.var(axis=0), abs=1e-9)


def statistics_of(run, samples):
    tensors = {key: Observed(range_of(values), Histogram.of(values)) for key, values in run.items()}
    return Statistics("model", samples, tensors)


def summary(statistics):
    histograms = {
        key: contents(seen.histogram) for key, seen in observations_for(statistics, "model", Model([])).items()
    }
    return statistics.samples, statistics.ranges, histograms


@given(three(RUNS), three(st.integers(1, 500)))
def test_the_statistics_of_separate_runs(runs, counts):
    left, right = both_groupings(Statistics.merge, map(statistics_of, runs, counts))
    whole = {key: np.concatenate([run[key] for run in runs if key in run]) for key in set().union(*runs)}
    assert summary(left) == summary(right) == summary(statistics_of(whole, sum(counts)))
