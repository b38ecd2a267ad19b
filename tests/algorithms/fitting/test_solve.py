import numpy as np
import pytest

from quantkit.algorithms.fitting.rows import Rows
from quantkit.algorithms.fitting.shared import User
from quantkit.algorithms.fitting.solve import correct_bias
from quantkit.ops.layers import layer_of
from quantkit.rewrite.weights import bias_of
from tests.builder import Net, load, normal


@pytest.mark.parametrize(("reader", "shift"), [("LOGISTIC", 0), ("TANH", 0), ("", -10)])
def test_errors_that_a_saturating_op_hides_do_not_move_the_bias(reader, shift):
    """Half of the scores are far below the visible range, and only those are wrong."""
    net = Net()
    model = net.build(net.dense(net.input([1, 1]), weights=np.ones((1, 1), np.float32), bias=np.zeros(1, np.float32)))
    layer = layer_of(next(load(model).ops()))
    hidden = (np.arange(2000) % 2).astype(np.float32).reshape(1, -1, 1)
    inputs = normal(1, 2000, 1) - 20 * hidden
    correct_bias(User(layer, layer, None, 0, reader), Rows(inputs, inputs - 20 * hidden))
    assert bias_of(layer)[0] == pytest.approx(shift, abs=0.1)
