"""Import, then export."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import quantkit
from quantkit.formats import exporter
from quantkit.formats.exporter import model_bytes
from tests.builder import Net, assemble, interpreter, load, normal, quantized, run, tracking
from tests.formats.flat import flat, repacked
from tests.pipeline.random_graphs import SHAPE, random_model

LABELS = b"cat\ndog\n"


def shipped(compression=zipfile.ZIP_STORED):
    net = Net()
    first, second = net.input([-1, 5], "zebra"), net.input([1, 5], "äpfel")
    outputs = net.dense(first, 3, name="scores"), net("ADD", first, second, name="both")
    model = assemble({"serve": net.graph(*outputs)})
    model.signatures[0].inputs, model.signatures[0].outputs = {"a": 1, "z": 0}, {"sum": 1, "classes": 0}
    model.metadata, model.description = [("TFLITE_METADATA", b"\x01" * 7), ("notes", b"abc")], "made by a test"
    file = io.BytesIO(repacked(flat(model_bytes(model))))
    with zipfile.ZipFile(file, "a", compression) as archive:
        archive.writestr("labels.txt", LABELS)
    return file.getvalue()


def interface(content):
    runtime = interpreter(content)
    runner = runtime.get_signature_runner("serve")
    named = {**runner.get_input_details(), **runner.get_output_details()}
    ports = [*runtime.get_input_details(), *runtime.get_output_details()]
    return [(p["name"], p["shape_signature"].tolist()) for p in ports], {k: p["name"] for k, p in named.items()}


def inputs():
    return normal(16, 5), normal(16, 5, seed=2)


def converted(content, how):
    if how == "copy":
        return model_bytes(load(content))
    return quantkit.quantize(content, dict(zip("za", inputs(), strict=True)), effort="fast", io=how).to_bytes()


@pytest.mark.parametrize("how", ["copy", "float", "uint8"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_interface_metadata_and_label_files_survive(compression, how):
    original = shipped(compression)
    content = converted(original, how)
    assert interface(content) == interface(original)
    assert tracking(original, content, *inputs()) > (100 if how == "copy" else 30)
    model = flat(content)
    metadata = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    assert metadata[b"TFLITE_METADATA"] == b"\x01" * 7 and metadata[b"notes"] == b"abc"
    assert model.description == b"made by a test"
    archive = zipfile.ZipFile(io.BytesIO(content))
    (member,) = archive.infolist()
    assert archive.read("labels.txt") == LABELS and member.compress_type == zipfile.ZIP_STORED
    assert content[member.header_offset :].startswith(b"PK\x03\x04")


@pytest.mark.parametrize("seed", range(8))
def test_a_copy_behaves_alike_and_is_a_fixed_point(seed):
    original, x = repacked(flat(random_model(seed))), (normal(2, *SHAPE), normal(2, *SHAPE, seed=2))
    copy = model_bytes(load(original))
    np.testing.assert_array_equal(run(copy, *x), run(original, *x))
    assert model_bytes(load(copy)) == copy


def test_buffers_are_aligned_and_stored_once():
    net = Net()
    x, weights = net.input([1, 7]), net.normal(7, 7)
    content = net.build(net.dense(net.dense(x, weights=weights), weights=weights.copy()))
    assert content.count(weights.tobytes()) == 1
    start, root = np.frombuffer(content, np.uint8).ctypes.data, schema.Model.GetRootAs(content)
    assert root.Buffers(0).DataLength() == 0
    offsets = [root.Buffers(number).DataAsNumpy().ctypes.data - start for number in range(1, root.BuffersLength())]
    assert len(offsets) == 3 and not any(offset % 16 for offset in offsets)


def test_buffers_that_only_start_alike_stay_apart():
    net = Net()
    first, second = np.zeros((2, 4096), np.float32)
    second[-1] = 1
    model = net.build(net("ADD", net("ADD", net.input([4096]), first), second))
    assert run(model, np.zeros((1, 4096)))[0][0, -1] == 1


def test_unknown_ops_and_old_operator_codes_are_kept():
    net = Net()
    model = flat(net.build(net("SIN", net("COS", net("TANH", net.input([4]))))))
    old, future, custom = model.operatorCodes
    old.builtinCode = 0
    future.builtinCode, future.deprecatedBuiltinCode, future.version = 900, 127, 3
    custom.builtinCode = custom.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    custom.customCode, model.subgraphs[0].operators[2].customOptions = b"Mine", [1, 2, 3]
    copy = flat(model_bytes(load(repacked(model))))
    codes = [(code.builtinCode, code.version, code.customCode) for code in copy.operatorCodes]
    assert codes == [(schema.BuiltinOperator.TANH, 1, None), (900, 3, None), (custom.builtinCode, 1, b"Mine")]
    assert copy.subgraphs[0].operators[2].customOptions.tolist() == [1, 2, 3]


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "float16"])
def test_a_large_model_keeps_its_buffers_outside_the_flatbuffer(scheme, monkeypatch, tmp_path):
    small, data = shipped(), dict(zip("za", inputs(), strict=True))
    expected = quantkit.quantize(small, data, scheme=scheme, effort="fast").to_bytes()
    monkeypatch.setattr(exporter, "MAX_FLATBUFFER_BYTES", 100)
    monkeypatch.setattr("quantkit.pipeline.delivery._IN_MEMORY_BYTES", 100)
    path = tmp_path / "large.tflite"
    path.write_bytes(model_bytes(load(small)))
    quantkit.quantize(path, data, scheme=scheme, effort="fast").save(path)
    content = path.read_bytes()
    assert all(buffer.data is None and buffer.offset % 16 == 0 < buffer.size for buffer in flat(content).buffers[1:])
    np.testing.assert_array_equal(run(content, *inputs())[0], run(expected, *inputs())[0])
    assert load(content).attachments == [("labels.txt", LABELS)]


def test_op_versions_are_the_lowest_that_are_right():
    net = Net()
    model = flat(quantized(net.build(net.conv(net.input([1, 4, 4, 2]), 2)), normal(4, 4, 4, 2)))
    assert [code.version for code in model.operatorCodes] == [1, 3, 2]
    (entry,) = model.metadata
    assert (entry.name, bytes(model.buffers[entry.buffer].data).rstrip(b"\0")) == (b"min_runtime_version", b"1.14.0")


def test_rare_fields_land_where_the_schema_reads_them():
    net = Net()
    model = flat(net.build(net.dense(net.input([1, 5]), 3)))
    graph = model.subgraphs[0]
    (op,) = graph.operators
    op.mutatingVariableInputs = [False, True, False]
    op.intermediates = [2]
    op.customOptions = np.arange(5, dtype=np.uint8)
    op.customOptionsFormat = 1
    op.debugMetadataIndex = 0
    graph.debugMetadataIndex = 3
    graph.tensors[0].hasRank = True
    graph.tensors[0].isVariable = True
    graph.tensors[0].variantTensors = [schema.VariantSubTypeT([4, 2], schema.TensorType.INT8, True)]
    graph.tensors[1].quantization = schema.QuantizationParametersT(
        scale=[0.5] * 5, zeroPoint=[1, 2, 3, 4, 2**40], quantizedDimension=1
    )
    copy = flat(model_bytes(load(repacked(model)))).subgraphs[0]
    (twin,) = copy.operators
    for name in (
        "mutatingVariableInputs",
        "intermediates",
        "customOptions",
        "customOptionsFormat",
        "debugMetadataIndex",
    ):
        np.testing.assert_array_equal(getattr(twin, name), getattr(op, name))
    first, second = copy.tensors[:2]
    assert (copy.debugMetadataIndex, first.hasRank, first.isVariable) == (3, True, True)
    assert [(list(item.shape), item.type) for item in first.variantTensors] == [([4, 2], schema.TensorType.INT8)]
    assert (list(second.quantization.zeroPoint), second.quantization.quantizedDimension) == ([1, 2, 3, 4, 2**40], 1)


def test_an_empty_constant_stays_a_constant():
    """It is the shape of a RESHAPE to a scalar. Otherwise LiteRT would plan all that follows again in every call."""
    net = Net()
    scalar = net("RESHAPE", net.input([1]), np.zeros(0, np.int32), shape=())
    runtime = interpreter(model_bytes(load(net.build(net("ADD", scalar, net.input([4]))))), xnnpack=False)
    runtime.allocate_tensors()
    # An output has memory before the first call only if no shape before it waits for values.
    assert runtime.get_tensor(runtime.get_output_details()[0]["index"]).shape == (4,)
