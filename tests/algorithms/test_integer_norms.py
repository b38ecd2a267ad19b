import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.algorithms.equalization.gates_and_norms import rewrite_norms
from quantkit.analysis.norm_probe import probe_norms
from quantkit.formats.exporter import model_bytes
from quantkit.kernels.affine import Range
from quantkit.recipe import Recipe
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from tests.builder import Net, assemble, call, interpreter, normal, sqnr
from tests.networks import layer_norm


@pytest.fixture(scope="module")
def runner():
    with Runner(1) as runner:
        yield runner


@settings(max_examples=10)
@given(
    centres=st.booleans(),
    dtype=st.sampled_from(["int8", "int16"]),
    width=st.integers(4, 24),
    variance_ratio=st.sampled_from([1, 1e3, 1e6]),
)
def test_a_rewritten_norm_and_its_stream_keep_the_function_and_their_provenance(
    runner, centres, dtype, width, variance_ratio
):
    net = Net()
    x = net.input((1, 5, width))
    graph = net.graph(layer_norm(net, net("ADD", x, net.dense(x, width)), centres))
    model = assemble({"main": graph})
    values = normal(1, 5, width) * np.geomspace(0.01, 0.01 * variance_ratio**0.5, 5)[:, None]
    (expected,) = call(interpreter(model_bytes(model)), values)
    keys = {op.key for op in graph.ops}
    ranges = {tensor.key: Range(1e-5, 1e-4 * variance_ratio) for tensor in graph.tensors()}

    (norm,) = probe_norms(graph, runner)
    assert norm.centres == centres and norm.ops == graph.ops[2:]
    rewrite_norms(graph, {norm: dtype}, ranges, keys, target_of(Recipe()))

    assert set(norm.ops).isdisjoint(graph.ops)
    assert sqnr(expected, call(interpreter(model_bytes(model)), values)[0]) > 70
    origins = [keys.intersection(key for _, _, key in op.identities) for op in graph.ops]
    assert all(origins) and set().union(*origins) == keys
