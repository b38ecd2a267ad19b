"""Each target says what an op costs, and the search goes by that."""

import pytest

import quantkit
from quantkit.graph.build import new_op
from quantkit.targets.catalog import find_target
from tests.tuning.test_rescue import many_classes


def time_of(target, kind, precision):
    return find_target(target).time_of(new_op("op", kind, [], []), precision)


def test_int16_is_dearer_than_float_on_litert_and_cheaper_on_micro():
    assert time_of("litert", "CONV_2D", "int16") > 5 * time_of("litert", "CONV_2D", "float")
    assert time_of("micro", "CONV_2D", "int16") < time_of("micro", "CONV_2D", "float")


@pytest.mark.parametrize("precision", ["weight-only", "float16"])
def test_narrow_weights_of_a_float_op_cost_what_float_does(precision):
    assert time_of("litert", "CONV_2D", precision) == time_of("litert", "CONV_2D", "float")


def test_an_op_that_leaves_the_accelerator_costs_far_more_than_one_that_stays():
    # The NPU takes both in int8, and only the convolution in int16.
    assert time_of("ethos-u", "GELU", "int8") == time_of("ethos-u", "CONV_2D", "int8")
    assert time_of("ethos-u", "GELU", "int16") > 10 * time_of("ethos-u", "CONV_2D", "int16")
    assert time_of("edge-tpu", "CONV_2D", "float") > 10 * time_of("edge-tpu", "CONV_2D", "int8")


def test_a_gpu_takes_as_long_for_int8_as_for_float():
    assert time_of("gpu", "CONV_2D", "int8") == time_of("gpu", "CONV_2D", "float")


def test_the_rescue_reports_the_targets_own_time_and_still_saves_a_ruined_model():
    model, samples = many_classes()
    added = {}
    for target in ("micro", "edge-tpu"):
        rescue = quantkit.quantize(model, samples(96, 1), target=target).rescue
        assert rescue.before_db < 15 and rescue.after_db > 20
        added[target] = sum(region.added_time for region in rescue.regions)
    assert added["edge-tpu"] > 10 * added["micro"] > 0
