"""Names, shapes and the unusual things that a model's inputs and outputs can be."""

import numpy as np
import pytest

import quantkit
from quantkit.formats.exporter import model_bytes
from tests.builder import (
    Net,
    assemble,
    float_ops,
    interpreter,
    load,
    normal,
    quantization,
    quantized,
    sqnr,
    tracking,
    worst_sqnr,
)


def uniform(*shape):
    return np.random.default_rng(0).uniform(0, 1, shape).astype(np.float32)


def swapped():
    net = Net()
    first, second = net.input([1, 8], "b"), net.input([1, 8], "a")
    model = assemble({"serving_default": net.graph(net("SUB", first, second))})
    model.signatures[0].inputs = {"a": 1, "b": 0}
    return model_bytes(model)


def test_samples_bind_by_name():
    result = quantkit.quantize(swapped(), {"a": uniform(16, 8) * 1000, "b": uniform(16, 8)}, io="int8", effort="fast")
    assert {port.name: round(port.scale * 255, -1 if port.name == "a" else 1) for port in result.inputs} == {
        "a": 1000,
        "b": 1,
    }


def test_an_ambiguous_binding_is_refused(tmp_path):
    np.savez(tmp_path / "samples.npz", uniform(16, 8), uniform(16, 8))
    with pytest.raises(quantkit.QuantkitError, match="Name each array"):
        quantkit.quantize(swapped(), tmp_path / "samples.npz")


@pytest.mark.parametrize("name", ["same", ""])
@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_tensors_with_one_name_or_none_have_their_own_statistics(name, effort):
    net = Net()
    small = net.dense(net.input([1, 8]), 8)
    graph = net.graph(small, net.dense(net("MUL", small, 1000.0), 8))
    for tensor in graph.tensors():
        tensor.name = name
    model, x = model_bytes(assemble({None: graph})), normal(32, 8)
    result = quantkit.quantize(model, x, effort=effort)
    assert tracking(model, result.to_bytes(), x) > 30
    assert not load(result.to_bytes()).signatures and [port.name for port in result.outputs] == [name, name]


def at_size(content, x, xnnpack=True):
    runtime = interpreter(content, xnnpack)
    index = runtime.get_input_details()[0]["index"]
    runtime.resize_tensor_input(index, x.shape, strict=True)
    runtime.allocate_tensors()
    runtime.set_tensor(index, x)
    runtime.invoke()
    return runtime.get_tensor(runtime.get_output_details()[0]["index"])


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_dynamic_shapes_survive_and_run_at_a_third_size(effort):
    net = Net()
    features = net.conv(net.input([1, -1, -1, 3]), 4)
    features.shape_signature = (1, -1, -1, 4)
    shape = net("SHAPE", features, shape=[4], dtype="int32", outType=2)
    height = net("STRIDED_SLICE", shape, [1], [2], [1], shape=(), dtype="int32", shrinkAxisMask=1)
    rows = net(
        "RESHAPE", features, net("PACK", height, -1, 4, shape=[3], dtype="int32", valuesCount=3), shape=[1, 1, 4]
    )
    output = net.dense(rows, 2)
    rows.shape_signature, output.shape_signature = (-1, -1, 4), (-1, -1, 2)
    model = net.build(output)
    samples = [normal(1, size, size + 1, 3, seed=seed) for size in (4, 9) for seed in range(10)]
    result = quantkit.quantize(model, samples, effort=effort)
    assert (result.inputs[0].shape, result.outputs[0].shape) == ((1, -1, -1, 3), (-1, -1, 2))
    assert not float_ops(result.to_bytes())
    x = normal(1, 6, 5, 3, seed=99)
    assert min(sqnr(at_size(model, x), at_size(result.to_bytes(), x, xnnpack)) for xnnpack in (True, False)) > 28


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_tensor_that_is_always_empty(effort):
    net = Net()
    x = net.dense(net.input([1, 8]), 8)
    nothing = net("SLICE", x, [0, 0], [1, 0], shape=[1, 0])
    joined = net("CONCATENATION", nothing, x, np.zeros((1, 0), np.float32), axis=1)
    model, samples = net.build(net.dense(joined, 4)), normal(16, 8)
    result = quantization(model, samples, integer_only=True, effort=effort)
    assert tracking(model, result.to_bytes(), samples) > 30 and not result.warnings


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_tensor_that_is_empty_for_some_samples(effort):
    net = Net()
    x = net.dense(net.input([1, 8]), 8)
    large = net("WHERE", net("GREATER", x, 1.5, shape=[1, 8], dtype="bool"), shape=[1, 2], dtype="int64")
    chosen = net("GATHER_ND", x, large, shape=[1])
    large.shape_signature, chosen.shape_signature = (-1, 2), (-1,)
    model, samples = net.build(net.dense(x, 4), net("SUM", chosen, [0], shape=())), normal(32, 8)
    result = quantization(model, samples, effort=effort)
    assert result.comparison.outputs[0].sqnr_db > 30
    assert worst_sqnr(model, result.to_bytes(), samples, xnnpack=False) > 25


@pytest.mark.parametrize("io", ["float", "int8", "uint8"])
def test_outputs_that_are_inputs_constants_scalars_or_repeats(io):
    net = Net()
    x, unused, scalar = net.input([1, 8]), net.input([1, 2]), net.input([])
    y = net.dense(x, 8, name="y")
    outputs = [y, x, y, net.constant(net.normal(3)), net("MUL", net("MEAN", y, [0, 1], shape=()), scalar), unused]
    model, inputs = net.build(*outputs, signature=None), (normal(32, 8), normal(32, 2), normal(32))
    result = quantization(model, *inputs, io=io)
    assert [port.name for port in result.inputs] == ["x0", "x1", "x2"]
    assert [port.name for port in result.outputs] == [tensor.name for tensor in outputs]
    assert tracking(model, result.to_bytes(), *inputs) > 22


def test_integer_and_boolean_ports_keep_their_types():
    net = Net()
    ids, flag = net.input([1, 4], dtype="int32"), net.input([1, 1, 1], dtype="bool")
    rows = net("GATHER", net.normal(512, 16), ids, shape=[1, 4, 16])
    scores = net.dense(net("SELECT_V2", flag, rows, net("NEG", rows)), 8)
    model = net.build(scores, net("ARG_MAX", scores, 2, shape=[1, 4], dtype="int32", outputType=2))
    inputs = np.random.default_rng(0).integers(0, 512, (32, 4), np.int32), np.arange(32).reshape(32, 1, 1) % 2 == 0
    result = quantization(model, *inputs, io="int8", integer_only=True)
    assert [port.dtype for port in (*result.inputs, *result.outputs)] == ["int32", "bool", "int8", "int32"]
    assert result.comparison.outputs[0].sqnr_db > 30


def test_an_input_range_lets_camera_bytes_go_straight_in():
    net = Net()
    model, x = net.build(net.conv(net.input([1, 4, 4, 3]), 4)), np.rint(uniform(16, 4, 4, 3) * 100)
    result = quantization(model, x, io="uint8", input_range=(0, 255))
    assert (result.inputs[0].dtype, result.inputs[0].scale, result.inputs[0].zero_point) == ("uint8", 1, 0)
    assert tracking(model, result.to_bytes(), x) > 35


def test_an_op_with_no_integer_kernel_stays_float_with_a_reason():
    net = Net()
    model, x = net.build(net.dense(net("ROUND", net.dense(net.input([1, 8]), 8), name="whole"), 4)), normal(16, 8)
    result = quantization(model, x)
    assert float_ops(result.to_bytes()) == ["ROUND"]
    assert [(op.name, op.reason) for op in result.ops if op.reason] == [("whole", "it has no integer kernel")]
    with pytest.raises(quantkit.QuantkitError, match="ROUND whole"):
        quantized(model, x, integer_only=True)
