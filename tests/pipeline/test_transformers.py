"""A transformer encoder in integers alone."""

import numpy as np
import pytest

import quantkit
from tests.builder import Net, float_ops, kinds, load, normal, quantization, run, tracking, worst_sqnr
from tests.networks import encoder, layer_norm
from tests.runtimes import python_for

FRESH = normal(32, 8, 12, seed=2)


def precisions(result, kind):
    return {op.precision for op in result.ops if op.type == kind}


@pytest.mark.parametrize("centres", [True, False])
def test_mixed_has_int8_layers_and_no_float_op(centres):
    model, samples = encoder(centres)
    result = quantkit.quantize(model, samples, scheme="mixed", rescue=False)
    assert not float_ops(result.to_bytes())
    assert precisions(result, "FULLY_CONNECTED") == {"int8"}
    assert precisions(result, "RSQRT") == precisions(result, "SOFTMAX") == {"int16"}
    assert result.int8_work > 90
    assert tracking(model, result.to_bytes(), FRESH) > 25


@pytest.mark.parametrize("centres", [True, False])
def test_pure_int8_survives_huge_channels(centres):
    model, samples = encoder(centres)
    plain = quantkit.quantize(model, samples, integer_only=True, effort="fast").to_bytes()
    result = quantkit.quantize(model, samples, integer_only=True)
    assert {op.precision for op in result.ops} == {"int8"} and result.int8_work == 100
    assert tracking(model, result.to_bytes(), FRESH) > worst_sqnr(model, plain, FRESH) + 9


def test_mixed_is_as_good_on_micro():
    python_for("micro")
    model, samples = encoder()
    result = quantkit.quantize(model, samples, scheme="mixed", target="micro", rescue=False)
    assert not float_ops(result.to_bytes())
    on_micro, on_litert = (quantkit.compare(model, result, FRESH, runtime=name).sqnr_db for name in ("micro", "litert"))
    assert on_micro > 25 and abs(on_micro - on_litert) < 1


def test_vela_takes_every_dense_layer():
    python_for("vela")
    model, samples = encoder()
    result = quantkit.quantize(model, samples, scheme="mixed", target="ethos-u", rescue=False)
    assert {"FULLY_CONNECTED", "GELU"}.isdisjoint(op.type for op in result.deployment.unaccelerated)
    assert worst_sqnr(model, result.to_bytes(), FRESH) > 22


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_as_a_product_follows_the_curve(approximate):
    net = Net()
    model = net.build(net("GELU", net.input([1, 64]), approximate=approximate))
    samples = 3 * normal(16, 64)
    content = quantization(model, samples, scheme="int16", target="ethos-u").to_bytes()
    assert "GELU" not in kinds(content)
    assert worst_sqnr(model, content, samples) > 55


@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_a_variance_that_spans_six_decades_fits_16_bits():
    net = Net()
    model = net.build(net.dense(layer_norm(net, net.input([1, 8, 32])), 8))
    sizes = np.geomspace(0.03, 30, 8, dtype="f")[:, None]
    result = quantkit.quantize(model, sizes * normal(64, 8, 32), scheme="mixed", rescue=False)
    (expected,), (actual,) = (run(m, sizes * normal(16, 8, 32, seed=2)) for m in (model, result.to_bytes()))
    quietest = np.s_[:, :, 0]
    assert np.abs(expected - actual)[quietest].mean() < 0.05 * np.abs(expected)[quietest].mean()


def test_a_rule_for_a_norms_op_reaches_what_it_was_rewritten_as():
    model, samples = encoder()
    recipe = quantkit.Recipe(integer_only=True, rules=[quantkit.Rule(op="RSQRT", precision="int16")])
    content = quantkit.quantize(model, samples, recipe=recipe).to_bytes()
    assert {op.output.dtype for op in load(content).ops() if op.kind == "RSQRT"} == {"int16"}


def test_mixed_is_refused_where_there_is_no_int16():
    with pytest.raises(quantkit.QuantkitError, match="int16"):
        quantkit.quantize(*encoder(), scheme="mixed", target="edge-tpu")
