import numpy as np
import pytest

from quantkit.algorithms.equalization.gate_layers import add_gate_layers
from quantkit.analysis.gates import gate_floors, gate_of
from quantkit.formats.exporter import model_bytes
from quantkit.graph.model import Edges
from tests.builder import Net, assemble, call, interpreter, normal, sqnr

GATES = {
    "silu": lambda net, x: net("MUL", x, net("LOGISTIC", x)),
    "quick gelu": lambda net, x: net("MUL", net("LOGISTIC", net("MUL", x, 1.702)), x),
    "gelu": lambda net, x: net("GELU", x),
    "hard swish": lambda net, x: net("HARD_SWISH", x),
}


def test_a_gate_is_found_unless_something_else_reads_its_data():
    net = Net()
    x = net.input((1, 8))
    result = GATES["quick gelu"](net, x)
    graph = net.graph(result)
    product = graph.ops[-1]
    gate = gate_of(product, Edges(graph))
    assert (gate.data, gate.ops, gate.layer) == (x, graph.ops[:-1], None)
    assert gate_of(product, Edges(net.graph(result, net("ABS", x)))) is None


def test_a_product_of_unrelated_tensors_is_no_gate():
    net = Net()
    graph = net.graph(net("MUL", net.input((1, 8)), net("LOGISTIC", net.input((1, 8)))))
    assert gate_of(graph.ops[-1], Edges(graph)) is None


@pytest.mark.parametrize(("size", "expected"), [(1, [-7.4, -3.7]), (3, None)])
def test_only_a_layer_that_scales_each_channel_gives_floors(size, expected):
    net = Net()
    x = net.input((1, 4, 4, 2))
    weights = np.tile(np.array([1, 2], np.float32), (1, size, size, 1))
    scaled = net.depthwise(x, weights=weights, bias=np.ones(2, np.float32))
    floors = gate_floors(x, Edges(net.graph(net("MUL", x, net("LOGISTIC", scaled)))))
    assert floors is None if expected is None else floors == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(1, 3, 3, 8), (1, 5, 8)])
@pytest.mark.parametrize("name", GATES)
def test_an_added_layer_keeps_the_function_and_is_found_whatever_its_key(name, shape):
    net = Net()
    data = net.dense(net.input(shape), 8)
    graph = net.graph(GATES[name](net, data))
    model = assemble({"main": graph})
    x = 3 * normal(*shape)
    (expected,) = call(interpreter(model_bytes(model)), x)
    keys = {op.key for op in graph.ops}

    add_gate_layers(graph, keys)
    assert sqnr(expected, call(interpreter(model_bytes(model)), x)[0]) > 60
    assert all(keys.intersection(key for _, _, key in op.identities) for op in graph.ops)
    for number, op in enumerate(graph.ops):
        op.key = str(number)
    assert (gate_floors(data, Edges(graph)) <= -3).all()
