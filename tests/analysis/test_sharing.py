import numpy as np

from quantkit.analysis.sharing import weight_readers
from tests.builder import Net, assemble, normal


def dense_layers(*weights):
    """The layers of a model that has one signature for each of the weights, and the readers of each layer's."""
    graphs = {}
    for place, values in enumerate(weights):
        net = Net(f"net{place}")
        graphs[f"net{place}"] = net.graph(net.dense(net.input((1, values.shape[1])), weights=values))
    model = assemble(graphs)
    return list(model.ops()), weight_readers(model)


def test_equal_values_are_shared_whatever_memory_holds_them():
    values = normal(4, 8)
    layers, readers = dense_layers(values, values, values.copy(), values.reshape(8, 4))
    assert all(readers[layer] == layers for layer in layers)


def test_weights_that_differ_only_in_their_last_value_are_not_shared():
    values = normal(64, 64)
    other = values.copy()
    other[-1, -1] += 1
    layers, readers = dense_layers(values, other)
    assert all(readers[layer] == [layer] for layer in layers)


def test_filters_that_repeat_one_value_are_not_shared():
    average = np.full((4, 8), 1 / 8, np.float32)
    layers, readers = dense_layers(average, average)
    assert all(readers[layer] == [layer] for layer in layers)


def test_an_op_that_is_no_layer_counts_as_a_reader():
    net = Net()
    values = normal(4, 8)
    model = assemble({"main": net.graph(net.dense(net("ADD", net.input((4, 8)), values), weights=values))})
    add, dense = model.ops()
    assert weight_readers(model) == {dense: [add, dense]}
