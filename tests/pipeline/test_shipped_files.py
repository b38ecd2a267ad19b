"""Files as their makers ship them: narrow or sparse weights, custom ops, trained ranges, a quantized part."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import quantkit
from quantkit.graph import codes
from quantkit.graph.model import Quantization
from quantkit.kernels.affine import Affine
from tests.builder import Net, float_ops, kinds, load, normal, quantization, quantized, run, sqnr, tracking, worst_sqnr

ONE_LAYER = ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]


def widened(net, values):
    return net("DEQUANTIZE", values.astype(np.float16), shape=values.shape)


def sparse(net, matrix, block=1):
    """Compressed rows, of blocks of `block` columns."""
    blocks = matrix.reshape(len(matrix), -1, block)
    present = blocks.any(axis=2)
    segments, indices = np.append(0, np.cumsum(present.sum(axis=1))), np.nonzero(present)[1]
    vector = schema.SparseIndexVector.Int32Vector
    levels = [
        schema.DimensionMetadataT(schema.DimensionType.DENSE, len(matrix)),
        schema.DimensionMetadataT(
            schema.DimensionType.SPARSE_CSR,
            *(0, vector, schema.Int32VectorT(segments.tolist()), vector, schema.Int32VectorT(indices.tolist())),
        ),
        *([schema.DimensionMetadataT(schema.DimensionType.DENSE, block)] if block > 1 else []),
    ]
    tensor = net.tensor(matrix.shape, matrix.dtype.name)
    tensor.data = blocks[present].reshape(-1).view(np.uint8)
    order, block_map = list(range(len(levels))), [1] if block > 1 else None
    tensor.other_fields = {"sparsity": schema.SparsityParametersT(order, block_map, levels)}
    return tensor


def one_layer(form):
    net = Net()
    x, matrix = net.input([1, 16]), net.normal(8, 16) * (net.random.random((8, 4)) < 0.6).repeat(4, axis=1)
    weights = {
        "float16": lambda: widened(net, matrix),
        "sparse": lambda: net("DENSIFY", sparse(net, matrix)),
        "sparse blocks": lambda: sparse(net, matrix, 4),
        "sparse float16": lambda: net(
            "DEQUANTIZE", net("DENSIFY", sparse(net, matrix.astype(np.float16)), dtype="float16"), shape=[8, 16]
        ),
        "transposed": lambda: net("TRANSPOSE", widened(net, matrix.T.copy()), [1, 0], shape=[8, 16]),
    }[form]()
    return net.build(net.dense(x, weights=weights, bias=widened(net, net.normal(8))))


@pytest.mark.parametrize("form", ["float16", "sparse", "sparse blocks", "sparse float16", "transposed"])
def test_stored_forms_of_weights_are_folded(form):
    model, samples = one_layer(form), normal(16, 16)
    content = quantized(model, samples)
    assert kinds(content) == ONE_LAYER
    assert tracking(model, content, samples) > 33


@pytest.mark.parametrize("kind", ["RELU", "RELU6"])
def test_a_lone_activation_is_fused_unless_its_input_is_needed(kind):
    net = Net()
    needed = net.dense(net(kind, net.dense(net.input([1, 8]), 8)), 8)
    model, x = net.build(net.dense(net(kind, needed), 4), needed), normal(32, 8) * 4
    content = quantized(model, x, integer_only=True)
    assert kinds(content).count(kind) == 1
    assert tracking(model, content, x) > 28


@pytest.mark.parametrize("pattern", ["BATCH_MATMUL", "product", "RELU", "0#0"])
def test_a_rule_finds_an_op_that_was_rewritten_or_fused(pattern):
    net = Net()
    product = net("BATCH_MATMUL", net.input([1, 8]), net.normal(8, 8), shape=[1, 8], name="product")
    model = net.build(net.dense(net("RELU", product), 4))
    rule = quantkit.Rule(at=pattern, precision="float") if "#" in pattern else quantkit.Rule.keeping_float(pattern)
    result = quantization(model, normal(8, 8), recipe=quantkit.Recipe(rules=[rule]))
    assert [op.precision for op in result.ops] == ["float", "int8"]


def custom(net, code, inputs, shapes, options=b""):
    op = net.op("CUSTOM", inputs, [net.tensor(shape) for shape in shapes])
    op.custom_code, op.custom_options = code, bytes(options)
    return op.outputs


@pytest.mark.parametrize(("padding", "kernel", "size"), [(1, 2, (8, 6)), (1, 3, (8, 6)), (2, 3, (9, 7))])
def test_mediapipes_transposed_convolution_becomes_the_builtin(padding, kernel, size):
    net = Net()
    inputs = [net.input([1, 4, 3, 4]), widened(net, net.normal(2, kernel, kernel, 4)), widened(net, net.normal(2))]
    outputs = custom(net, "Convolution2DTransposeBias", inputs, [(1, *size, 2)], struct.pack("<3i", padding, 2, 2))
    model, x = net.build(*outputs), normal(8, 4, 3, 4)
    content = quantized(model, x)
    assert kinds(content) == ["QUANTIZE", "TRANSPOSE_CONV", "DEQUANTIZE"]
    assert tracking(model, content, x) > 30


def detection_model():
    net = Net()
    x = net.input([1, 4, 4, 8])
    boxes = net("RESHAPE", net.conv(x, 4), [1, 16, 4], shape=[1, 16, 4])
    scores = net("LOGISTIC", net("RESHAPE", net.conv(x, 3), [1, 16, 3], shape=[1, 16, 3]))
    anchors = np.array([[row / 4, column / 4, 0.1, 0.1] for row in range(4) for column in range(4)], np.float32)
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "nms_score_threshold": 0.0}
    options |= {"nms_iou_threshold": 0.5, "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    shapes = [(1, 3, 4), (1, 3), (1, 3), (1,)]
    return net.build(
        *custom(net, "TFLite_Detection_PostProcess", [boxes, scores, anchors], shapes, flexbuffers.Dumps(options))
    )


@pytest.mark.parametrize("xnnpack", [True, False])
def test_a_custom_op_gets_float_inputs_and_all_before_it_is_quantized(xnnpack):
    model, x = detection_model(), normal(16, 4, 4, 8)
    content = quantized(model, x)
    assert float_ops(content) == ["TFLite_Detection_PostProcess"]
    assert sqnr(run(model, x)[2], run(content, x, xnnpack=xnnpack)[2]) > 35


def test_integer_only_names_a_custom_op():
    with pytest.raises(quantkit.QuantkitError, match=r"TFLite_Detection_PostProcess .*custom op"):
        quantized(detection_model(), normal(4, 4, 4, 8), integer_only=True)


@pytest.mark.parametrize("code", ["Unheard.Of", "FlexErf"])
def test_a_custom_op_that_the_runtime_lacks(code):
    net = Net()
    model = net.build(*custom(net, code, [net.dense(net.input([1, 8]), 8)], [(1, 8)], b"\x01\x02"))
    with pytest.raises(quantkit.QuantkitError, match=f"{code}.*dynamic.*weight-only.*float16"):
        quantized(model, normal(4, 8))
    result = quantization(model, scheme="dynamic")
    assert any("NOT RUN" in warning and code in warning for warning in result.warnings)
    assert list(load(result.to_bytes()).ops())[-1].custom_options == b"\x01\x02"


def stored(net, kind, source, affine):
    result = net(kind, source, shape=source.shape, dtype=affine.dtype)
    result.quantization = Quantization.of(affine)
    return result


def fake(net, x, low, high, bits=8, narrow=False):
    return net("FAKE_QUANT", x, shape=x.shape, min=low, max=high, numBits=bits, narrowRange=narrow)


def pair(net, x, low, high, dtype="int8"):
    scale = (high - low) / 255
    affine = Affine(dtype, scale, round(np.iinfo(dtype).min - low / scale))
    return net("DEQUANTIZE", stored(net, "QUANTIZE", x, affine), shape=x.shape)


def trained(mark):
    net = Net()
    x = mark(net, net.input([1, 4, 4, 3]), -4.0, 4.0)
    weights = mark(net, net.constant(net.normal(4, 3, 3, 3, scale=0.2)), -1.0, 1.0)
    features = mark(net, net("RELU", net.conv(x, weights=weights)), 0.0, 2.0)
    flat = net("RESHAPE", features, [1, 64], shape=[1, 64])
    return net.build(net("SOFTMAX", mark(net, net.dense(flat, 4), -3.0, 3.0), beta=1.0))


@pytest.mark.parametrize("with_samples", [False, True])
@pytest.mark.parametrize("mark", [fake, pair, lambda *given: pair(*given, "uint8")], ids=["fake", "int8", "uint8"])
def test_ranges_from_training_are_used_and_their_ops_disappear(mark, with_samples):
    model, x = trained(mark), normal(16, 4, 4, 3)
    content = quantized(model, *[x / 10] * with_samples, integer_only=True)
    assert kinds(content) == ["QUANTIZE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX", "DEQUANTIZE"]
    scales = [op.output.affine.scale for op in list(load(content).ops())[:4]]
    assert scales == pytest.approx(np.array([8, 2, 2, 6]) / 255)
    assert tracking(model, content, x) > 33


def test_a_trained_range_that_is_missing_asks_for_samples():
    net = Net()
    model = net.build(fake(net, net.dense(net.dense(fake(net, net.input([1, 8]), -4.0, 4.0), 8), 8), -4.0, 4.0))
    with pytest.raises(quantkit.QuantkitError, match=r"no ranges.*`data=...`"):
        quantized(model)
    assert tracking(model, quantized(model, normal(16, 8)), normal(16, 8)) > 30


@pytest.mark.parametrize("bits", [4, 16])
def test_training_at_another_width_gives_its_range(bits):
    net = Net()
    model, x = net.build(net.dense(fake(net, net.input([1, 8]), -1.0, 1.0, bits), 8)), normal(32, 8)
    assert tracking(model, quantized(model, x), x) > (20 if bits == 4 else 30)


def three_layers():
    net = Net()
    first = net.dense(net.input([1, 32]), 32, codes.RELU, name="first")
    return net.build(net.dense(net.dense(first, 32, name="second"), 8, name="third"))


def layer(content, position):
    op = [op for op in load(content).ops() if op.kind == "FULLY_CONNECTED"][position]
    return [op.input(0).affine, op.output.affine, *(t.values.tobytes() for t in op.operands[1:])]


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize(("left", "done"), [(["first", "third"], 1), (["second"], 0), (["first"], 2)])
def test_a_partly_quantized_model_is_finished_and_its_quantized_part_untouched(left, done, effort):
    model, x = three_layers(), normal(32, 32)
    partly = quantized(model, x, keep_float=left)
    content = quantized(partly, x * 0.9, effort=effort)
    assert kinds(content) == ["QUANTIZE", *["FULLY_CONNECTED"] * 3, "DEQUANTIZE"]
    assert layer(content, done) == layer(partly, done)
    assert tracking(model, content, x * 0.9) > 27


@pytest.mark.parametrize(
    ("scheme", "bits", "block"),
    [
        ("dynamic", 8, None),
        ("dynamic", 4, None),
        ("dynamic", 4, 32),
        ("weight-only", 8, None),
        ("weight-only", 4, None),
    ],
)
def test_a_model_with_quantized_weights_and_float_activations_is_finished(scheme, bits, block):
    partly, x = quantized(three_layers(), scheme=scheme, weight_bits=bits, block_size=block), normal(32, 32)
    content = quantized(partly, x)
    assert worst_sqnr(partly, content, x) > 25
    if not block:
        assert not float_ops(content)
        assert layer(content, 1)[2] in partly


@pytest.mark.parametrize("io", ["float", "int8", "uint8"])
def test_a_fully_quantized_model_is_refused(io):
    x = normal(8, 32)
    with pytest.raises(quantkit.QuantkitError, match="already fully quantized"):
        quantized(quantized(three_layers(), x, io=io), x)


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
@pytest.mark.parametrize(("position", "value"), [(1, np.nan), (1, np.inf), (2, np.nan)])
def test_weights_from_a_training_run_that_diverged_are_refused(position, value, scheme):
    net = Net()
    output = net.dense(net.input([1, 8]), 8, name="head")
    net.ops[0].input(position).data.flat[3] = value
    with pytest.raises(quantkit.QuantkitError, match="head has weights that are NaN or infinite"):
        quantized(net.build(output), normal(4, 8), scheme=scheme)


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
@pytest.mark.parametrize("fault", ["3 biases for 8 channels", "no output", "int4, which cannot be fed"])
def test_faults_that_the_runtime_may_let_pass_are_named(fault, scheme):
    net = Net()
    x = net.input([1, 8])
    output = net.dense(x, 8, bias=np.zeros(3 if "biases" in fault else 8, np.float32))
    if "output" in fault:
        net.op("TANH", [x], [])
    if "int4" in fault:
        net.input([1, 8], "packed", "int4")
    with pytest.raises(quantkit.QuantkitError, match=fault):
        quantkit.quantize(net.build(output), normal(4, 8) if scheme == "int8" else None, scheme=scheme)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("masked", [-1e4, -1e9, -1e15, -3e38, -np.inf])
def test_a_bias_that_masks_a_class(masked, effort):
    net = Net()
    scores = net.dense(net.input([1, 8]), 4, bias=np.array([0, 0, 0, masked], np.float32))
    model, x = net.build(net("SOFTMAX", scores, beta=1.0)), normal(32, 8)
    assert tracking(model, quantized(model, x, effort=effort), x) > 28


@pytest.mark.parametrize(("kind", "bias"), [("LOGISTIC", 1e9), ("TANH", -1e12), ("RELU6", 1e9), ("RELU", -1e9)])
def test_a_bias_that_saturates_a_channel(kind, bias):
    net = Net()
    scores = net.dense(net.input([1, 8]), 4, bias=np.array([0, 0, 0, bias], np.float32))
    model, x = net.build(net(kind, scores)), normal(32, 8)
    assert tracking(model, quantized(model, x, integer_only=True), x) > 28
