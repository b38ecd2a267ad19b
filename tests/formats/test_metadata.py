"""What refers to tensors, ops or subgraphs by index stays true, or is dropped with a notice."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from quantkit.formats.exporter import model_bytes
from tests.builder import Net, load, normal, quantization, quantized
from tests.formats.flat import flat, repacked


def with_metadata(content, entries):
    model = flat(content)
    model.metadata = []
    for name, value in entries.items():
        model.metadata.append(schema.MetadataT(name, len(model.buffers)))
        model.buffers.append(schema.BufferT(np.frombuffer(value, np.uint8)))
    return repacked(model)


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_metadata_that_holds_indices_is_dropped_with_a_notice(target):
    net = Net()
    plain = net.build(net("TANH", net.dense(net.input((1, 4)), 4)))
    tensors = len(flat(plain).subgraphs[0].tensors)
    entries = {
        # A version, a subgraph and a count, then an offset for each tensor.
        "OfflineMemoryAllocation": np.array([1, 0, tensors, *[-1] * tensors], np.int32).tobytes(),
        # A version, one subgraph with one edge, from op 0 to op 1.
        "model_control_dependencies": bytes([1, 1, 1, 0, 2]),
    }
    result = quantization(with_metadata(plain, {**entries, "notes": b"kept"}), normal(8, 4), target=target, io="float")
    assert {entry.name for entry in flat(result.to_bytes()).metadata} == {b"notes", b"min_runtime_version"}
    for name in entries:
        assert sum(f"{name} was dropped" in warning for warning in result.warnings) == 1
    assert result.comparison.sqnr_db > 30


def test_called_computations_follow_their_subgraphs():
    net = Net()
    x = net.input((1, 4))
    branches = net.branch(net.constant(True), [x], lambda n, y: [n("SIN", y)], lambda n, y: [n("COS", y)])
    source = flat(net.build(net("STABLEHLO_CUSTOM_CALL", *branches)))
    call = source.subgraphs[0].operators[-1]
    call.builtinOptions2Type = schema.BuiltinOptions2.StablehloCustomCallOptions
    call.builtinOptions2 = schema.StablehloCustomCallOptionsT(calledComputations=[2])
    model = load(repacked(source))
    model.subgraphs[1:] = model.subgraphs[:0:-1]
    copy = flat(model_bytes(model))
    (called,) = copy.subgraphs[0].operators[-1].builtinOptions2.calledComputations
    assert called == 1 and copy.subgraphs[called].name == source.subgraphs[2].name


def test_int8_select_is_version_2():
    net = Net()
    mask = net.input((1, 4), dtype="bool")
    model = net.build(net("SELECT", mask, net.input((1, 4)), net.input((1, 4))))
    content = quantized(model, normal(8, 4) > 0, normal(8, 4), normal(8, 4, seed=2), io="int8")
    assert [(op.output.dtype, op.version) for op in load(content).ops() if op.kind == "SELECT"] == [("int8", 2)]
