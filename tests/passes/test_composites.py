import numpy as np
import pytest
from flatbuffers import flexbuffers

import quantkit
from tests.builder import Net, kinds, load, normal, quantized, tracking

COMPOSITE = "STABLEHLO_COMPOSITE"
SAMPLES = normal(48, 64)


def composite(net, operands, body, name=b"test.block"):
    graph = net.function(operands, lambda inner, *values: [body(inner, *values)])
    op = net.op(COMPOSITE, operands, [net.tensor(graph.outputs[0].shape)], decompositionSubgraphIndex=graph)
    op.options |= {"name": name, "compositeAttributes": np.frombuffer(flexbuffers.Dumps({}), np.uint8)}
    op.options_table = "StableHLOCompositeOptions"
    return op.output


def rms_norm(net, x, gain):
    power = net("MEAN", net("MUL", x, x), [1], shape=(1, 1), keepDims=True)
    return net("MUL", net("MUL", x, net("RSQRT", net("ADD", power, 1e-5))), gain)


def normalizing():
    net = Net()
    x = net.dense(net.input([1, 64]), 64)
    normed = composite(net, [x, net.constant(np.exp(net.normal(64)))], rms_norm)
    return net.build(net.dense(normed, 64))


def weight_types(content):
    return [op.input(1).dtype for op in load(content).ops() if op.kind == "FULLY_CONNECTED"]


@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "float16"])
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_weights_inside_a_composite_are_quantized_in_place(scheme, effort):
    net = Net()
    model = net.build(composite(net, [net.input([1, 64])], lambda inner, x: inner.dense(x, 64)))
    content = quantized(model, SAMPLES, scheme=scheme, effort=effort)
    assert kinds(content).count(COMPOSITE) == 1
    assert len(content) < (0.6 if scheme == "float16" else 0.4) * len(model)
    assert tracking(model, content, SAMPLES) > 35


def test_a_composite_that_takes_its_weights_as_an_operand_is_inlined_to_reach_them():
    net = Net()
    operands = [net.input([1, 64]), net.constant(net.normal(64, 64))]
    model = net.build(composite(net, operands, lambda inner, x, weights: inner.dense(x, weights=weights)))
    content = quantkit.quantize(model, scheme="dynamic").to_bytes()
    assert COMPOSITE not in kinds(content) and weight_types(content) == ["int8"]


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_among_integer_ops_a_composite_that_stays_float_stays_a_composite(effort):
    content = quantized(normalizing(), SAMPLES, keep_float=COMPOSITE, effort=effort)
    assert [op.kind for op in load(content).subgraphs[0].ops].count(COMPOSITE) == 1
    assert "RSQRT" not in [op.kind for op in load(content).subgraphs[0].ops]
    assert weight_types(content) == ["int8", "int8"]
    assert tracking(normalizing(), content, SAMPLES) > 25


@pytest.mark.parametrize("options", [{"integer_only": True}, {"scheme": "dynamic", "target": "tflite-runtime"}])
def test_a_composite_is_inlined_in_integers_and_for_runtimes_without_the_op(options):
    content = quantized(normalizing(), SAMPLES, **options)
    assert COMPOSITE not in kinds(content)
    assert tracking(normalizing(), content, SAMPLES) > 20
