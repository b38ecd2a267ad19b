"""Files that ask for far more than their size suggests."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import quantkit
from quantkit.formats.exporter import model_bytes
from quantkit.graph import limits
from tests.builder import Net, assemble, load
from tests.formats.flat import Shared, flat, repacked


def tiny():
    net = Net()
    return net.build(net.dense(net.dense(net.input([1, 4]), 4), 4))


def refused(content, match):
    with pytest.raises(quantkit.QuantkitError, match=match):
        quantkit.inspect(content)


@pytest.mark.parametrize(("limit", "what"), [("MAX_OPS", "2 ops"), ("MAX_TENSORS", "7 tensors")])
def test_counts(limit, what, monkeypatch):
    content = tiny()
    monkeypatch.setattr(limits, limit, 1)
    refused(content, f"has {what}, and the limit is 1")


@pytest.mark.parametrize(
    ("tensor", "shape", "match"),
    [
        (3, [2**20, 2**20], "values in one tensor"),
        (3, [2**30, 0, 2**30, 2**30], "values in one tensor"),
        (3, [1] * 33, "33 axes"),
        (0, [2**15, 2**15], "input values"),
        (3, [1, -4], "negative size"),
        (1, [400, 4], "too few bytes"),
    ],
)
def test_declared_sizes(tensor, shape, match):
    model = flat(tiny())
    model.subgraphs[0].tensors[tensor].shape = shape
    refused(repacked(model), match)


def nested(depth):
    """Each level names the next twice."""
    graph = None
    for level in range(depth + 1):
        net = Net(f"level{level}")
        flag, x = net.input([1], dtype="bool"), net.input([1])
        y = net("IF", flag, flag, x, thenSubgraphIndex=graph, elseSubgraphIndex=graph) if graph else net("TANH", x)
        graph = net.graph(y)
    return assemble({None: graph})


def test_nesting():
    assert len(quantkit.inspect(model_bytes(nested(3))).ops) == 4
    refused(model_bytes(nested(33)), "nest over 32 deep")
    refused(model_bytes(nested(30)), "ops once its calls are expanded")


def test_a_subgraph_that_calls_itself():
    model = nested(2)
    model.subgraphs[1].ops[0].subgraphs["thenSubgraphIndex"] = model.subgraphs[0]
    refused(model_bytes(model), "calls itself")


def test_one_table_listed_many_times():
    model = flat(tiny())
    graph = model.subgraphs[0]
    graph.tensors += [Shared(graph.tensors[0])] * 1500
    model.subgraphs = [Shared(graph)] * 1500
    refused(repacked(model), "more tables than fit")


@pytest.mark.parametrize("content", [{"name": b"x" * 2**18}, {"shapeSignature": np.ones(2**16, np.int32)}], ids=len)
def test_one_long_string_or_vector_listed_many_times(content):
    model = flat(tiny())
    model.subgraphs[0].tensors += [Shared(schema.TensorT(**content))] * 10_000
    refused(repacked(model), "expand to over 4 times its size")


def test_one_buffer_under_many_constants():
    model = flat(tiny())
    model.buffers.append(schema.BufferT(np.zeros(2**20, np.uint8)))
    model.subgraphs[0].tensors += [schema.TensorT([2**18], buffer=len(model.buffers) - 1)] * 2000
    refused(repacked(model), "values in its constants")


def test_a_sparse_constant_that_is_huge_when_dense():
    model = flat(tiny())
    weights = model.subgraphs[0].tensors[1]
    weights.shape, weights.sparsity = [2**15, 2**15], schema.SparsityParametersT()
    refused(repacked(model), "values in its constants")


def appended(content, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO(tiny())
    with zipfile.ZipFile(file, "a", compression) as archive:
        archive.writestr("labels.txt", content)
    return file.getvalue()


def test_appended_files_that_unpack_to_too_much(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ATTACHED_BYTES", 1000)
    assert load(appended(bytes(1000))).attachments == [("labels.txt", bytes(1000))]
    refused(appended(bytes(1001)), "1,001 bytes of appended files")


def test_an_appended_file_that_understates_its_size():
    content = appended(bytes(123_456)).replace((123_456).to_bytes(4, "little"), (10).to_bytes(4, "little"))
    refused(content, "appended files are unreadable")
    refused(appended(b"cat", zipfile.ZIP_BZIP2), "neither stored nor deflated")
