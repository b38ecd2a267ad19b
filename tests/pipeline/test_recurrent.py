"""The fused LSTM and SVDF."""

import math

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, load, normal, quantization, quantized, serialize, tracking

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
VARIANTS = {
    "plain": {},
    "cifg": {"cifg": True},
    "peephole": {"peephole": True},
    "projection": {"projection": 6},
    "norm": {"norm": True},
    "time-major": {"time_major": True},
    "clipped": {"cellClip": 0.5, "projection": 6, "projClip": 0.2},
    "everything": {"cifg": True, "peephole": True, "projection": 16, "norm": True, "time_major": True},
}


def lstm_of(content):
    return next(op for op in load(content).ops() if op.kind == LSTM)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_lstm_variant_runs_in_integers(variant):
    net = Net()
    model, x = net.build(net.lstm(net.input([3, 5, 8]), 16, **VARIANTS[variant])), normal(16, 3, 5, 8)
    content = quantized(model, x, integer_only=True, state="carry")
    assert [lstm_of(content).input(slot).dtype for slot in (0, 18, 19)] == ["int8", "int8", "int16"]
    assert tracking(model, content, x) > 28


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "float16"])
def test_each_lstm_variant_with_float_activations(variant, scheme):
    net = Net()
    model, x = net.build(net.lstm(net.input([3, 5, 8]), 16, **VARIANTS[variant])), normal(4, 3, 5, 8)
    content = quantized(model, scheme=scheme)
    assert len(content) < len(model)
    assert tracking(model, content, x) > 28


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_an_lstm_with_a_computed_weight(scheme):
    net = Net()
    result = net.lstm(net.input([1, 5, 8]), 16)
    lstm = net.ops.pop()
    lstm.inputs[2] = net("SIN", lstm.inputs[2], shape=lstm.inputs[2].shape)
    net.ops.append(lstm)
    model, x = net.build(result), normal(8, 5, 8)
    assert tracking(model, quantized(model, x, scheme=scheme), x) > 28


def test_peepholes_with_a_narrower_projection_stay_float():
    net = Net()
    model, x = net.build(net.lstm(net.input([1, 5, 8]), 16, peephole=True, projection=6)), normal(16, 5, 8)
    result = quantization(model, x)
    assert "peepholes" in result.ops[0].reason
    assert tracking(model, result.to_bytes(), x) > 28


def integrator(steps):
    """Every gate is open, so the cell is the running sum of tanh(x)."""
    net = Net()
    output = net.lstm(net.input([1, steps, 1]), 2)
    op = net.ops[-1]
    for slot in range(1, 9):
        op.input(slot).data = np.full(op.input(slot).shape, slot == 3, np.float32)
    for slot in range(12, 16):
        op.input(slot).data = np.full(2, 0 if slot == 14 else 20, np.float32)
    return net.build(output)


def test_the_cell_scale_covers_a_peak_in_mid_sequence():
    model, x = integrator(10), np.array([[[2.0]] * 5 + [[-2.0]] * 5], np.float32)
    content = quantized(model, x)
    assert lstm_of(content).input(19).affine.scale == 2 ** (math.ceil(math.log2(5 * math.tanh(2))) - 15)
    assert tracking(model, content, x) > 35


def test_a_cell_beyond_the_integer_kernel_stays_float():
    model, x = integrator(100), np.full((1, 100, 1), 2, np.float32)
    (op,) = quantization(model, x).ops
    assert op.precision != "int8" and "cell exceeds 64" in op.reason


def test_samples_of_an_lstm_are_independent_unless_the_state_is_carried():
    model, x = integrator(2), np.full((8, 2, 1), 2, np.float32)
    scales = [lstm_of(quantized(model, x, state=state)).input(19).affine.scale for state in (None, "carry")]
    assert scales == [2.0**-14, 2.0**-11]


def test_stacked_lstms_whose_output_joins_a_wider_tensor():
    net = Net()
    x = net.input([1, 6, 8])
    joined = net("CONCATENATION", net.lstm(net.lstm(x, 8), 8), x, axis=2, shape=[1, 6, 16])
    model, samples = net.build(net.dense(joined, 4)), normal(16, 6, 8)
    assert tracking(model, quantized(model, samples, integer_only=True, state="carry"), samples) > 28


def test_an_lstm_with_a_dynamic_length():
    net = Net()
    model = net.build(net.lstm(net.input([1, -1, 8]), 8))
    result = quantkit.quantize(model, [normal(1, length, 8) for length in (3, 9, 20)], effort="fast")
    assert not float_ops(result.to_bytes()) and result.comparison.sqnr_db > 28


def test_an_lstm_inside_a_loop():
    net = Net()
    model = net.build(*net.loop(2, [net.input([1, 4, 8])], lambda body, x: [body.lstm(x, 8)]))
    result = quantization(model, normal(24, 4, 8), integer_only=True)
    assert result.comparison.sqnr_db > 18


def test_the_state_of_an_lstm_in_a_second_signature_is_reset_between_samples():
    first = Net("first")
    inner = load(integrator(2)).subgraphs[0]
    model = serialize({"first": first.graph(first.dense(first.input([1, 4]), 4)), "second": inner})
    data = [("second", {"x0": np.full((1, 2, 1), 2, np.float32)})] * 8
    assert lstm_of(quantkit.quantize(model, data, effort="fast").to_bytes()).input(19).affine.scale == 2.0**-14


def test_an_lstm_with_another_activation_stays_float():
    net = Net()
    model, x = net.build(net.lstm(net.input([1, 4, 8]), 8, fusedActivationFunction=codes.RELU)), normal(8, 4, 8)
    result = quantization(model, x)
    assert "TANH" in result.ops[0].reason
    assert tracking(model, result.to_bytes(), x) > 28


@pytest.mark.parametrize(("rank", "memory", "biased"), [(1, 4, True), (2, 8, False), (2, 64, True)])
def test_svdf_runs_in_integers(rank, memory, biased):
    net = Net()
    filters = 6 * rank
    weights = net.normal(filters, 8, scale=0.3), net.normal(filters, memory, scale=memory**-0.5)
    inputs = net.input([1, 8]), *weights, net.normal(6) if biased else None, net.state(1, filters * memory)
    model = net.build(net("SVDF", *inputs, shape=[1, 6], rank=rank, fusedActivationFunction=codes.RELU))
    x = normal(100, 8)
    assert tracking(model, quantized(model, x, integer_only=True, state="carry"), x) > 28


def test_svdf_keeps_its_relu_when_joined_to_negative_values():
    net = Net()
    x = net.input([1, 8])
    inputs = x, net.normal(8, 8, scale=0.3), net.normal(8, 2), None, net.state(1, 16)
    filtered = net("SVDF", *inputs, shape=[1, 8], rank=1, fusedActivationFunction=codes.RELU)
    model = net.build(net("CONCATENATION", filtered, net("MUL", x, 0.5), axis=1, shape=[1, 16]))
    samples = normal(32, 8)
    assert tracking(model, quantized(model, samples, state="carry"), samples) > 28


def test_micro_gets_an_lstm_with_16_bit_activations():
    """Without Micro installed, a stand-in is measured on LiteRT, so the result is the same."""
    net = Net()
    model = net.build(net.dense(net.lstm(net.input([1, 7, 5]), 12), 3))
    result = quantization(model, normal(24, 7, 5), scheme="int16", target="micro", effort="balanced")
    assert {op.precision for op in result.ops} == {"int16"}
    assert result.comparison.outputs[0].sqnr_db > 38
