"""Set QUANTKIT_GRAPHS to a number of seeds for a longer run."""

import os

import numpy as np
import pytest

from quantkit.ops.table import TABLE
from tests.builder import float_ops, kinds, normal, quantization, tracking
from tests.models.random_graphs import SHAPE, random_graph, random_model

SEEDS = range(int(os.environ.get("QUANTKIT_GRAPHS", "80")))
SETTINGS = ({}, {"io": "int8"}, {"integer_only": True}, {"io": "uint8"}, {"scheme": "int16"}, {"ranges": "mse"})


def check(seed, **options):
    model = random_model(seed)
    inputs = normal(16, *SHAPE[1:]), normal(16, *SHAPE[1:], seed=2)
    if "SIN" in kinds(model):
        options.pop("integer_only", None)
    if seed % 5 == 0 and "integer_only" not in options:
        options["keep_float"] = str(np.random.default_rng(seed).choice(float_ops(model)))
    result = quantization(model, *inputs, state="carry", **options)
    assert tracking(model, result.to_bytes(), *inputs) > 15


def test_the_graphs_draw_on_the_whole_table():
    assert TABLE.keys() <= {op.kind for seed in range(150) for op in random_graph(seed).ops()}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_loads_runs_and_tracks_the_float_model(seed):
    check(seed, **SETTINGS[seed % len(SETTINGS)])


@pytest.mark.parametrize("seed", SEEDS[::7])
def test_the_accuracy_steps_keep_that_so(seed):
    check(seed, effort="balanced", **SETTINGS[seed % len(SETTINGS)])
