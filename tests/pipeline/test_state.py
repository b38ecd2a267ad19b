"""Resource variables, and state that the caller carries."""

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import (
    Net,
    call,
    float_ops,
    interpreter,
    kinds,
    load,
    normal,
    quantization,
    quantized,
    run,
    serialize,
    sqnr,
    tracking,
)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def variable_types(content):
    accesses = [op for op in load(content).ops() if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE")]
    return {(tensor.dtype, tensor.affine) for op in accesses for tensor in (*op.operands[1:], *op.outputs)}


def ring_buffer():
    net = Net()
    x = net.input([1, 1, 1, 8])
    net.initialize(ring=zeros(1, 3, 1, 8))
    window = net("CONCATENATION", net.read("ring", [1, 3, 1, 8]), x, axis=1, shape=[1, 4, 1, 8])
    net.assign("ring", net("STRIDED_SLICE", window, [0, 1, 0, 0], [1, 4, 1, 8], [1, 1, 1, 1], shape=[1, 3, 1, 8]))
    return net.build(net.conv(window, 4, activation=codes.RELU))


def running_sum():
    net = Net()
    x = net.input([1, 4])
    net.initialize(total=zeros(1, 4))
    total = net("ADD", net.read("total", [1, 4]), x, name="sum")
    net.assign("total", total)
    return net.build(total)


def peak(model, data, name, **options):
    (key,) = [t.key for graph in load(model).subgraphs for t in graph.tensors() if t.name == name]
    return quantkit.calibrate(model, data, jobs=2, **options).ranges[key][1]


@pytest.mark.parametrize("xnnpack", [True, False])
@pytest.mark.parametrize("io", ["float", "int8"])
def test_a_ring_buffer_is_int8_with_no_cast_inside_and_a_steady_error(io, xnnpack):
    model, x = ring_buffer(), normal(200, 1, 1, 8)
    content = quantized(model, x, io=io)
    assert [dtype for dtype, _ in variable_types(content)] == ["int8"]
    assert [kind for kind in kinds(content) if "QUANT" in kind] == (["QUANTIZE", "DEQUANTIZE"] if io == "float" else [])
    (expected,), (actual,) = run(model, x), run(content, x, xnnpack=xnnpack)
    early, late = (sqnr(expected[part], actual[part]) for part in (slice(50), slice(150, 200)))
    assert late > 32 and abs(early - late) < 2


def test_samples_are_one_stream_unless_they_are_sequences_or_the_state_is_reset():
    model, ones = running_sum(), np.ones((40, 4), np.float32)
    assert peak(model, ones, "sum") == 40
    assert peak(model, ones, "sum", state="reset") == 1
    assert peak(model, ones.reshape(8, 5, 4), "sum") == 5
    assert peak(model, ones.reshape(8, 5, 4), "sum", state="carry") == 40
    assert peak(model, [quantkit.Calls(ones[:3]), quantkit.Calls(ones[:7])], "sum") == 7


def test_a_label_belongs_to_the_last_call_of_its_sequence():
    model, x = running_sum(), zeros(4, 2, 4)
    x[:, 0, 0], x[range(4), 1, range(4)] = 1, 3
    comparison = quantkit.compare(model, quantized(model, x), {"x0": x, "labels": np.arange(4)})
    assert comparison.float_top1 == comparison.quantized_top1 == 100


def test_an_initial_value_beyond_every_later_one_is_covered():
    net = Net()
    x = net.input([1, 4])
    net.initialize(level=np.full((1, 4), 8, np.float32))
    level = net("ADD", net("MUL", net.read("level", [1, 4]), 0.25), net.dense(x, 4))
    net.assign("level", level)
    model, samples = net.build(level), normal(8, 4)
    assert tracking(model, quantized(model, samples, integer_only=True), samples) > 28


def test_a_variable_that_is_only_read():
    net = Net()
    x = net.input([1, 4])
    net.initialize(offset=net.normal(1, 4))
    model, samples = net.build(net.dense(net("ADD", x, net.read("offset", [1, 4])), 4)), normal(16, 4)
    assert tracking(model, quantized(model, samples, integer_only=True), samples) > 30


@pytest.mark.parametrize("passed_in", [False, True])
def test_a_variable_updated_inside_a_loop(passed_in):
    net = Net()
    x = net.input([1, 8])
    net.initialize(memory=zeros(1, 8))

    def body(inner, value, handle="memory"):
        memory = inner("ADD", inner("MUL", inner.read(handle, [1, 8]), 0.5), inner.dense(value, 8))
        inner.assign(handle, memory)
        return [inner("TANH", memory), *([handle] if passed_in else [])]

    value = net.loop(3, [x, net.handle("memory")] if passed_in else [x], body)[0]
    model, samples = net.build(net.dense(net("ADD", value, net.read("memory", [1, 8])), 4)), normal(32, 8)
    content = quantized(model, samples, integer_only=True)
    assert [dtype for dtype, _ in variable_types(content)] == ["int8"]
    assert tracking(model, content, samples) > 25


def test_a_variable_that_a_rule_keeps_float_is_float_everywhere():
    model, x = ring_buffer(), normal(32, 1, 1, 8)
    content = quantized(model, x, keep_float="READ_VARIABLE")
    assert variable_types(content) == {("float32", None)}
    assert tracking(model, content, x) > 30


def two_signatures():
    writer, reader = Net("write"), Net("read")
    weights = writer.normal(32, 32, scale=0.2)
    reader.initialize(writer.initialize(memory=zeros(1, 32)))
    stored = writer.dense(writer.input([1, 32], "small"), weights=weights, name="stored")
    writer.assign("memory", stored)
    query = reader.dense(reader.input([1, 32], "large"), weights=weights)
    answer = reader("ADD", query, reader("MUL", reader.read("memory", [1, 32]), 100.0), name="answer")
    return serialize({"write": writer.graph(stored), "read": reader.graph(answer)})


def call_signature(runtime, signature, value):
    runner = runtime.get_signature_runner(signature)
    ((name, port),), (result,) = runner.get_input_details().items(), runner.get_output_details().values()
    scale, zero = port["quantization"]
    stored = np.clip(np.rint(value / scale) + zero, -128, 127) if scale else value
    (output,) = runner(**{name: stored.astype(port["dtype"])}).values()
    scale, zero = result["quantization"]
    return (output.astype(np.float32) - zero) * scale if scale else output


def turns():
    small, large = normal(16, 1, 32), normal(16, 1, 32, seed=2) * 100
    return [pair for n in range(16) for pair in (("write", {"small": small[n]}), ("read", {"large": large[n]}))]


@pytest.mark.parametrize("xnnpack", [True, False])
@pytest.mark.parametrize("io", ["float", "int8"])
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_two_signatures_share_a_weight_and_a_variable(io, xnnpack, effort):
    model = two_signatures()
    result = quantkit.quantize(model, turns, io=io, integer_only=True, effort=effort)
    content = result.to_bytes()
    assert {port.dtype for port in (*result.inputs, *result.outputs)} == {"float32" if io == "float" else io}
    assert [dtype for dtype, _ in variable_types(content)] == ["int8"]
    (weights,) = {op.input(1).values.tobytes() for op in load(content).ops() if op.kind == "FULLY_CONNECTED"}
    assert content.count(weights) == 1
    expected, actual = (
        np.stack([call_signature(runtime, name, *inputs.values()) for name, inputs in turns()])
        for runtime in (interpreter(model), interpreter(content, xnnpack))
    )
    assert min(sqnr(expected[start::2], actual[start::2]) for start in (0, 1)) > 28
    assert result.comparison.sqnr_db > 28


def test_a_signature_without_samples_stays_float_with_a_warning():
    result = quantkit.quantize(two_signatures(), turns()[::2], effort="fast")
    assert [op.precision for op in result.ops if op.type == "FULLY_CONNECTED"] == ["int8", "float"]
    assert any("no samples for the signature(s) read" in warning for warning in result.warnings)


def explicit_state():
    net = Net()
    x, h = net.input([1, 8], "x"), net.input([1, 8], "h")
    return net.build(net("ADD", net("MUL", h, 0.9), net.dense(x, 8), name="next"))


def carried(content, x, xnnpack=True):
    runtime, states = interpreter(content, xnnpack), [zeros(1, 8)]
    for value in x:
        states += call(runtime, value, states[-1])
    return np.stack(states)


@pytest.mark.parametrize("xnnpack", [True, False])
@pytest.mark.parametrize("io", ["int8", "uint8"])
def test_fed_back_state_is_calibrated_in_use_and_has_one_scale(io, xnnpack):
    model, x = explicit_state(), normal(100, 8) + 1
    result = quantization(model, x, feedback={"next": "h"}, io=io)
    assert (result.inputs[1].scale, result.inputs[1].zero_point) == (
        result.outputs[0].scale,
        result.outputs[0].zero_point,
    )
    assert not float_ops(result.to_bytes())
    assert sqnr(carried(model, x), carried(result.to_bytes(), x, xnnpack)) > 28


def test_an_input_range_is_for_the_inputs_that_are_not_fed_back():
    model, x = explicit_state(), np.random.default_rng(0).uniform(0, 1, (100, 8)).astype(np.float32)
    result = quantization(model, x, feedback={"next": "h"}, io="uint8", input_range=(0, 1))
    assert result.inputs[0].scale == pytest.approx(1 / 255)
    assert sqnr(carried(model, x), carried(result.to_bytes(), x)) > 25


def test_feedback_between_unknown_names_lists_the_known_ones():
    with pytest.raises(quantkit.QuantkitError, match=r"out is none of the model's outputs\. Those are next"):
        quantized(explicit_state(), normal(4, 8), feedback={"out": "h"})
