"""Who may overrule which reason, and what a plan says of its wide regions."""

import numpy as np
import pytest

import quantkit
from quantkit.calibration.statistics import observations_for
from quantkit.graph.constants import real_values
from quantkit.graph.model import Tensor
from quantkit.ops.layers import WeightFormat
from quantkit.plan.planner import Planner
from quantkit.plan.reasons import Reason
from quantkit.preparation import prepare
from quantkit.recipe import Recipe, Rule
from quantkit.rewrite.weights import set_weights
from tests.builder import Net, load, normal


def planned(middle, **settings):
    """The plan for the op `middle` between two dense layers, and that op's choice."""
    net = Net()
    tiny_to_large = net("EXP", net("MUL", net.dense(net.input([1, 8]), 8), 3.0))
    model = net.build(net.dense(net(middle, tiny_to_large), 4))
    statistics = quantkit.calibrate(model, normal(16, 8), jobs=1)
    recipe = Recipe(**settings)
    graph = prepare(load(model), recipe)
    plan = Planner(graph, observations_for(statistics, statistics.model_sha256, graph)).plan(recipe)
    return plan, next(plan.choices[op.key] for op in graph.ops() if op.kind == middle)


INSISTING = ({"integer_only": True}, {"rules": (Rule(precision="int8"),)})


@pytest.mark.parametrize("settings", [{}, *INSISTING])
def test_nothing_overrules_a_missing_kernel(settings):
    plan, choice = planned("ROUND", **settings)
    assert (choice.precision, choice.reason, plan.has_wide_region) == ("float", Reason.NO_KERNEL, True)


def test_a_fragile_region_is_wide():
    plan, choice = planned("LOG")
    assert (choice.precision, choice.reason, plan.has_wide_region) == ("float", Reason.SMALL_VALUES, True)


@pytest.mark.parametrize("settings", INSISTING)
def test_the_user_overrules_a_fragile_region(settings):
    plan, choice = planned("LOG", **settings)
    assert (choice.precision, choice.reason, plan.has_wide_region) == ("int8", None, False)
    assert len(plan.warnings) == ("integer_only" in settings), "a rule names the op, so it needs no warning"


def test_an_op_that_the_user_keeps_float_is_no_wide_region():
    plan, choice = planned("TANH", rules=(Rule(op="TANH", precision="float"),))
    assert (choice.precision, choice.reason, plan.has_wide_region) == ("float", Reason.RULE, False)


def test_blockwise_weights_can_be_set_again():
    weights = Tensor("w", "w", "float32", (4, 64))
    for step in (0.5, 0.25):
        scales = np.full((4, 2), step, np.float32)
        set_weights(weights, np.ones((4, 64), np.int8), scales, WeightFormat(4, "block", 32), 0)
    assert weights.quantization.detail_tensors["scales"].quantization is None
    np.testing.assert_array_equal(real_values(weights), 0.25)
