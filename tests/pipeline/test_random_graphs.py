"""Set QUANTKIT_GRAPHS to a number of seeds for a longer run. About one graph in a hundred is then too sensitive."""

import os

import numpy as np
import pytest

from quantkit.ops.table import TABLE
from tests.builder import float_ops, kinds, load, normal, quantization, run, tracking
from tests.pipeline.random_graphs import SHAPE, random_graph, random_model

SEEDS = range(int(os.environ.get("QUANTKIT_GRAPHS", "80")))
SETTINGS = ({}, {"io": "int8"}, {"integer_only": True}, {"io": "uint8"}, {"scheme": "int16"}, {"ranges": "mse"})
# In int16 it is the weights' 8 bits that set the limit.
MIN_DB = {"int8": 26, "int16": 38}
# By how many decibels a graph is let off. This one squares its values and multiplies the results.
SENSITIVE = {26: 5}
INPUTS = normal(16, *SHAPE[1:]), normal(16, *SHAPE[1:], seed=2)
# A branch changes sides with each call, so a sample is batched with one that took the same side in calibration.
BATCHES = [np.stack([values, np.roll(values, 2, axis=0)], axis=1) for values in INPUTS]


def takes_a_batch(model):
    # A variable that grows crashes XNNPACK, in the float model too.
    if any(op.kind == "READ_VARIABLE" and op.output.is_float for op in load(model).ops()):
        return False
    try:
        for xnnpack in (True, False):
            run(model, *BATCHES, xnnpack=xnnpack, resize=True)
    except RuntimeError:
        return False
    return True


def figures(seed, **options):
    """The worse SQNR of both sets of kernels, at the stored size and, if the float model takes it, at another."""
    model = random_model(seed)
    if "SIN" in kinds(model):
        options.pop("integer_only", None)
    if seed % 5 == 0 and "integer_only" not in options:
        options["keep_float"] = str(np.random.default_rng(seed).choice(float_ops(model)))
    content = quantization(model, *INPUTS, state="carry", **options).to_bytes()
    resized = [tracking(model, content, *BATCHES, resize=True)] if takes_a_batch(model) else []
    return [tracking(model, content, *INPUTS), *resized]


def check(seed, **options):
    assert min(figures(seed, **options)) > MIN_DB[options.get("scheme", "int8")] - SENSITIVE.get(seed, 0)


def test_the_graphs_draw_on_the_whole_table():
    assert TABLE.keys() - {"FUNCTION", "STABLEHLO_COMPOSITE"} <= {
        op.kind for seed in range(150) for op in random_graph(seed).ops()
    }


def test_many_of_the_graphs_take_another_size():
    assert sum(takes_a_batch(random_model(seed)) for seed in range(40)) >= 15


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_loads_runs_and_tracks_the_float_model(seed):
    check(seed, **SETTINGS[seed % len(SETTINGS)])


@pytest.mark.parametrize("seed", SEEDS[::7])
def test_the_accuracy_steps_keep_that_so(seed):
    check(seed, effort="balanced", **SETTINGS[seed % len(SETTINGS)])


@pytest.mark.parametrize(("scheme", "damage"), [("int8", {"weight_bits": 4}), ("int16", {"scheme": "int8"})])
def test_most_models_that_lost_bits_miss_the_thresholds(scheme, damage):
    assert np.median([min(figures(seed, **damage)) for seed in range(1, 10)]) < MIN_DB[scheme]
