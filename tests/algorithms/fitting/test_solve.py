import numpy as np
import pytest

from quantkit.algorithms.fitting.rows import Rows
from quantkit.algorithms.fitting.shared import User, _reader_kind
from quantkit.algorithms.fitting.solve import correct_bias
from quantkit.graph.model import Edges
from quantkit.ops.layers import layer_of
from quantkit.rewrite.weights import bias_of
from quantkit.runtime.runner import Runner
from tests.builder import Net, load, normal


@pytest.mark.parametrize(("reader", "shift"), [("LOGISTIC", 0), ("TANH", 0), ("", -10)])
def test_errors_that_a_saturating_op_hides_do_not_move_the_bias(reader, shift):
    """Half of the scores are far below the visible range, and only those are wrong."""
    net = Net()
    model = net.build(net.dense(net.input([1, 1]), weights=np.ones((1, 1), np.float32), bias=np.zeros(1, np.float32)))
    layer = layer_of(next(load(model).ops()))
    hidden = (np.arange(2000) % 2).astype(np.float32).reshape(1, -1, 1)
    inputs = normal(1, 2000, 1) - 20 * hidden
    with Runner(1) as runner:
        correct_bias(User(layer, layer, None, 0, reader), Rows.centring(inputs, inputs - 20 * hidden), runner)
    assert bias_of(layer)[0] == pytest.approx(shift, abs=0.1)


def test_a_sigmoid_after_the_join_of_several_heads_is_their_reader():
    net = Net()
    x = net.input([1, 4])
    heads = [net("TRANSPOSE", net.dense(x, 3), [1, 0], shape=[3, 1]) for _ in range(2)]
    graph = load(net.build(net("LOGISTIC", net("CONCATENATION", *heads, shape=[3, 2], axis=1)))).subgraphs[0]
    assert _reader_kind(graph.ops[0].output, Edges(graph)) == "LOGISTIC"
