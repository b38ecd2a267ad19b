"""Each step that changes no output does save what it is for."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantkit import QuantkitError
from quantkit.device.arena import plan_arena
from quantkit.device.order import reordered
from quantkit.device.stretches import counted, stripings
from quantkit.device.stripes import Grid, Stretch
from quantkit.graph.lookup_tables import decoded, decoding
from quantkit.graph.memory import needed_bytes, ram_bytes, scratch_bytes
from quantkit.graph.model import Model, Subgraph, Tensor
from tests.builder import Net, load, normal, quantized


def peak(graph, ops=None):
    return max(needed_bytes(replace(graph, ops=list(ops or graph.ops))))


def random_graph(seed, count):
    """Ops of any size that read one or two earlier results."""
    net = Net()
    random = np.random.default_rng(seed)
    tensors = [net.input([1, 16])]
    for _ in range(count):
        reads = [tensors[at] for at in random.integers(len(tensors), size=random.integers(1, 3))]
        tensors.append(net("ADD", *reads, shape=(1, 4 * int(random.integers(1, 40)))))
    read = {tensor for op in net.ops for tensor in op.operands}
    return net.graph(net("CONCATENATION", *(tensor for tensor in tensors if tensor not in read), shape=(1, 4)))


def is_runnable(graph, ops):
    written = {tensor: place for place, op in enumerate(ops) for tensor in op.outputs}
    return set(ops) == set(graph.ops) and all(
        written.get(tensor, -1) < place for place, op in enumerate(ops) for tensor in op.operands
    )


@given(st.integers(0, 10_000))
def test_the_order_of_a_small_graph_is_the_best_there_is(seed):
    graph = random_graph(seed, 5)
    found = reordered(graph, scratch_bytes)
    assert is_runnable(graph, found)
    assert peak(graph, found) == min(peak(graph, o) for o in itertools.permutations(graph.ops) if is_runnable(graph, o))


def test_a_variable_is_still_read_before_it_is_written():
    net = Net()
    x = net.input([1, 400])
    old = net.read("state", (1, 400))
    net.assign("state", net("ADD", x, 1.0))
    graph = net.graph(net("ADD", net.dense(net.dense(x, 900), 400), old))
    kinds = [op.kind for op in reordered(graph, scratch_bytes)]
    assert kinds.index("READ_VARIABLE") < kinds.index("ASSIGN_VARIABLE")


def test_weights_are_expanded_just_before_they_are_read():
    net = Net()
    first, second = (net("DEQUANTIZE", np.ones((64, 64), np.int8), shape=(64, 64)) for _ in range(2))
    x = net("FULLY_CONNECTED", net.input([1, 64]), first, None, shape=(1, 64))
    graph = net.graph(net("FULLY_CONNECTED", x, second, None, shape=(1, 64)))
    assert [op.kind for op in reordered(graph, scratch_bytes)] == ["DEQUANTIZE", "FULLY_CONNECTED"] * 2


def test_plans_come_close_to_the_bytes_that_are_alive():
    ratios = []
    for seed in range(8):
        graph = random_graph(seed, 14)
        offsets = plan_arena(graph)
        ratios.append(max(offset + ram_bytes(tensor) for tensor, offset in offsets.items()) / peak(graph))
    assert 1 <= min(ratios) == np.median(ratios) and max(ratios) < 1.03


@pytest.mark.parametrize(("shape", "grows"), [((48, 48), "rows"), ((1, 2000), "columns")])
def test_each_striping_is_about_the_least_work_for_its_ram(shape, grows):
    net = Net()
    wide = net.depthwise(net.conv(net.input([1, *shape, 2]), 24, size=1))
    content = net.build(net.conv(wide, 2, size=1))
    main = load(quantized(content, normal(4, *shape, 2), io="int8")).subgraphs[0]
    whole, *found = stripings(main, scratch_bytes)
    assert getattr(found[0].stretches[0].grid, grows) > 1 and found[-1].ram_bytes < whole.ram_bytes / 2
    for first, last in ((0, 2), (0, 1), (1, 2)):
        for grid in (Grid(*counts) for counts in itertools.product((1, 2, 4, 8), repeat=2) if counts[0] <= shape[0]):
            if 1 < grid.stripes <= 32:
                other = counted(main, (Stretch(first, last, grid),), scratch_bytes)
                rivals = [one.work for one in (whole, *found) if one.ram_bytes <= 1.02 * other.ram_bytes]
                assert min(rivals) <= 1.02 * other.work


@pytest.mark.parametrize("count", [1, 2, 3, 8, 9])
def test_a_table_gives_back_the_weights(count):
    values = np.random.default_rng(0).integers(0, count, (5, 7)).astype(np.int8) - 4
    op = decoding(Tensor("w", "w", "int8", values.shape, data=values), "table")
    assert op.input(0).size == -(-values.size * max((count - 1).bit_length(), 1) // 8)
    model = Model([Subgraph("main", "main", [], op.outputs, [op])])
    assert np.array_equal(decoded(model).subgraphs[0].outputs[0].values, values)
    op.input(0).data = op.input(0).values[:-1]
    with pytest.raises(QuantkitError, match="w is damaged"):
        decoded(model)
