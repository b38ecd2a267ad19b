"""WHILE, IF and composites."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, kinds, load, normal, quantization, quantized, tracking


def test_a_loop_is_calibrated_over_every_iteration():
    net = Net()
    x, kept = net.input([1, 4]), net.input([1, 4])
    model = net.build(*net.loop(4, [x, kept], lambda body, value, same: [body("MUL", value, 0.5, name="half"), same]))
    inputs = np.full((4, 4), 8, np.float32), normal(4, 4) * 100
    body = load(model).subgraphs[2]
    ranges = quantkit.calibrate(model, dict(zip(["x0", "x1"], inputs, strict=True))).ranges
    assert (ranges[body.inputs[1].key], ranges[body.outputs[1].key]) == ((1, 8), (0.5, 4))
    content = quantized(model, *inputs, integer_only=True)
    assert not float_ops(content)
    assert tracking(model, content, *inputs) > 25


def test_a_loop_whose_slots_swap_repeat_and_are_constants():
    net = Net()
    x = net.dense(net.input([1, 8]), 8)

    def body(inner, first, second, third, fourth):
        mixed = inner("TANH", inner.dense(inner("ADD", inner("ADD", first, third), fourth), 8))
        return [second, mixed, mixed, inner.constant(inner.normal(1, 8))]

    model = net.build(*net.loop(3, [x, x, net.constant(net.normal(1, 8)), x], body))
    samples = normal(32, 8)
    assert tracking(model, quantized(model, samples, integer_only=True), samples) > 25


def test_a_loop_that_ends_on_a_float_condition():
    net = Net()
    start = [net.dense(net.input([1, 8]), 8), net.constant(np.float32(1))]
    test = net.function(start, lambda inner, _, size: [inner("GREATER", size, 0.1, dtype="bool", shape=())])
    body = net.function(start, lambda inner, x, size: [inner("TANH", inner.dense(x, 8)), inner("MUL", size, 0.5)])
    ends = [net.tensor(tensor.shape) for tensor in start]
    net.op("WHILE", start, ends, condSubgraphIndex=test, bodySubgraphIndex=body)
    model, samples = net.build(ends[0]), normal(32, 8)
    content = quantized(model, samples)
    assert "FULLY_CONNECTED" not in float_ops(content)
    assert tracking(model, content, samples) > 20


def test_a_float_counter_is_not_rounded_so_the_loop_still_ends():
    net = Net()
    start = [net.dense(net.input([1, 8]), 8), net.constant(np.float32(0))]
    test = net.function(start, lambda inner, _, time: [inner("LESS", time, 600.0, dtype="bool", shape=())])
    body = net.function(start, lambda inner, x, time: [x, inner("ADD", time, 1.0)])
    ends = [net.tensor(tensor.shape) for tensor in start]
    net.op("WHILE", start, ends, condSubgraphIndex=test, bodySubgraphIndex=body)
    model, samples = net.build(net.dense(net("MUL", *ends), 4)), normal(8, 8)
    assert tracking(model, quantized(model, samples, timeout=5), samples) > 30


def test_a_loop_that_never_turns():
    net = Net()
    (looped,) = net.loop(0, [net.dense(net.input([1, 8]), 8)], lambda body, x: [body.dense(x, 8)])
    model, samples = net.build(net.dense(looped, 4)), normal(16, 8)
    result = quantization(model, samples)
    assert any("never ran" in warning for warning in result.warnings)
    assert tracking(model, result.to_bytes(), samples) > 30


def branches():
    net = Net()
    x, flag = net.input([1, 8]), net.input([1], dtype="bool")
    sides = [lambda inner, value, name=name: [inner.dense(value, 8, name=name)] for name in ("taken", "other")]
    return net.build(net.dense(*net.branch(flag, [net.dense(x, 8)], *sides), 4))


def test_both_branches_run_in_integers():
    model, inputs = branches(), (normal(32, 8), np.arange(32).reshape(32, 1) % 2 == 0)
    assert tracking(model, quantized(model, *inputs, integer_only=True), *inputs) > 28


def test_a_branch_that_never_ran_stays_float_with_a_warning():
    model, x, flags = branches(), normal(32, 8), np.ones((32, 1), bool)
    result = quantization(model, x, flags)
    precisions = {op.name: op.precision for op in result.ops}
    assert (precisions["taken"], precisions["other"]) == ("int8", "float")
    assert any("never ran" in warning and "FULLY_CONNECTED other" in warning for warning in result.warnings)
    assert min(tracking(model, result.to_bytes(), x, side) for side in (flags, ~flags)) > 28
    with pytest.raises(quantkit.QuantkitError, match="other: it never ran"):
        quantized(model, x, flags, integer_only=True)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_branch_in_a_loop_in_a_loop(effort):
    net = Net()
    x, flag = net.input([1, 8]), net.input([1], dtype="bool")

    def layer(inner, value):
        return [inner("TANH", inner.dense(value, 8))]

    def innermost(inner, value, flag):
        return [*inner.branch(flag, [value], layer, lambda _, same: [same]), flag]

    def outer(inner, value, flag):
        return inner.loop(2, [inner.dense(value, 8), flag], innermost)

    model, inputs = net.build(net.loop(2, [x, flag], outer)[0]), (normal(32, 8), np.arange(32).reshape(32, 1) % 2 == 0)
    assert tracking(model, quantized(model, *inputs, integer_only=True, effort=effort), *inputs) > 22


def test_a_subgraph_shared_by_callers_of_unlike_range():
    net = Net()
    small, large, flag = net.input([1, 64]), net.input([1, 64]), net.input([1], dtype="bool")
    shared = net.function([small], lambda inner, x: [inner.dense(x, 64, bias=np.zeros(64, np.float32))])
    calls = [
        net.op("IF", [flag, x], [net.tensor([1, 64])], thenSubgraphIndex=shared, elseSubgraphIndex=shared)
        for x in (small, large)
    ]
    model = net.build(*(op.output for op in calls))
    inputs = normal(16, 64), normal(16, 64, seed=2) * 1000, np.arange(16).reshape(16, 1) % 2 == 0
    content = quantized(model, *inputs, integer_only=True)
    assert tracking(model, content, *inputs) > 30
    assert (
        content.count(next(op for op in load(content).ops() if op.kind == "FULLY_CONNECTED").input(1).values.tobytes())
        == 1
    )


def composite(net, operands, graph):
    results = [net.tensor(tensor.shape, tensor.dtype) for tensor in graph.outputs]
    op = net.op("STABLEHLO_COMPOSITE", operands, results, decompositionSubgraphIndex=graph)
    op.options |= {"name": b"test.block", "compositeAttributes": list(flexbuffers.Dumps({}))}
    op.options_table = "StableHLOCompositeOptions"
    return results


def test_composites_quantize_through_their_decomposition():
    net = Net()
    x = net.input([1, 8])
    layer = net.function([x], lambda inner, value: [inner.dense(value, 8, codes.RELU)])

    def block(inner, value, unused):
        (result,) = composite(inner, composite(inner, [value], layer), layer)
        return [result, value]

    outputs = composite(net, [x, x], net.function([x, x], block))
    (looped,) = net.loop(2, outputs[:1], lambda body, value: composite(body, [value], layer))
    model, samples = net.build(looped, *outputs), normal(32, 8)
    content = quantized(model, samples, integer_only=True)
    assert "STABLEHLO_COMPOSITE" not in kinds(content) and len(load(content).subgraphs) == 3
    assert tracking(model, content, samples) > 25


def test_a_loop_whose_value_grows():
    net = Net()
    x = net.input([1, 4])
    rows = net.dense(x, 4)

    def body(inner, rows, last):
        rows.shape_signature = (-1, 4)
        fresh = inner("TANH", inner.dense(last, 4))
        grown = inner("CONCATENATION", rows, fresh, axis=0, shape=[1, 4])
        grown.shape_signature = (-1, 4)
        return [grown, fresh]

    grown = net.loop(3, [rows, x], body)[0]
    grown.shape_signature = (-1, 4)
    model, samples = net.build(grown), normal(16, 4)
    assert tracking(model, quantized(model, samples, ranges="mse", integer_only=True), samples) > 25
