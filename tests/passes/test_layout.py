"""Transposes cancel, and whatever the canonical form does to a graph of moves, it computes the same."""

import math

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, join, kinds, load, normal, permute, run, take, worst_sqnr


def channels_first(net, layer, x, *arguments, **options):
    return permute(net, layer(permute(net, x, 0, 2, 3, 1), *arguments, **options), 0, 3, 1, 2)


def block(net, x, first):
    """SiLU, a residual sum, a split, a pad, a gate and a join, in either layout and with the same weights."""
    axis = 1 if first else 3
    sides = [2, 3] if first else [1, 2]

    def layer(kind, data, *arguments, **options):
        return channels_first(net, kind, data, *arguments, **options) if first else kind(data, *arguments, **options)

    def silu(data):
        return net("MUL", data, net("LOGISTIC", data))

    gains = np.geomspace(0.03, 3, 16, dtype="f")
    x = silu(layer(net.conv, x, weights=net.normal(16, 3, 3, 3, scale=0.2) * gains[:, None, None, None]))
    half, other = take(net, x, axis, 0, 8), take(net, x, axis, 8)
    undone = net.normal(8, 3, 3, 8, scale=0.1) / gains[:8]
    x = join(net, axis, net("ADD", other, silu(layer(net.conv, half, weights=undone))), half)
    padded = [size + 2 * (place in sides) for place, size in enumerate(x.shape)]
    x = net("PAD", x, [[int(place in sides)] * 2 for place in range(4)], shape=padded)
    mean = net("MEAN", x, sides, keepDims=True, shape=[1 if place in sides else n for place, n in enumerate(x.shape)])
    x = net("MUL", x, net("LOGISTIC", layer(net.conv, mean, 16, 1)))
    return layer(net.conv, x, weights=net.normal(4, 1, 1, 16, scale=0.2) / np.append(np.ones(8, "f"), gains[:8]))


def network(first):
    net = Net()
    return net.build(block(net, net.input([1, 3, 12, 12] if first else [1, 12, 12, 3]), first))


def test_only_the_transposes_at_the_models_own_ports_stay(canonical):
    content = network(first=True)
    model, simplified = canonical(content)
    assert kinds(content).count("TRANSPOSE") == 8
    assert [place for place, op in enumerate(model.ops()) if op.kind == "TRANSPOSE"] == [0, len(kinds(simplified)) - 1]
    assert worst_sqnr(content, simplified, normal(2, 3, 12, 12)) > 100
    assert worst_sqnr(content, simplified, normal(2, 2, 3, 24, 24), resize=True) > 100


def test_either_layout_is_quantized_as_well():
    figures = []
    for first in (False, True):
        samples, fresh = (
            normal(64, 12, 12, 3, seed=seed).transpose((0, 3, 1, 2) if first else (0, 1, 2, 3)) for seed in (1, 2)
        )
        result = quantkit.quantize(network(first), samples, jobs=1)
        figures.append(worst_sqnr(network(first), result.to_bytes(), fresh))
    plain = quantkit.quantize(network(first), samples, effort="fast", jobs=1)
    assert abs(figures[0] - figures[1]) < 1
    assert figures[1] > worst_sqnr(network(first), plain.to_bytes(), fresh) + 10


def test_a_transpose_that_is_needed_stays_where_it_is(canonical):
    net = Net()
    x = net.input([1, 6, 6])
    content = net.build(net("TANH", net("ADD", x, permute(net, x, 0, 2, 1))))
    assert kinds(canonical(content)[1]) == kinds(content)


def test_saved_statistics_hold_the_files_own_tensors_and_serve_the_canonical_form():
    content, samples = network(first=True), normal(32, 3, 12, 12)
    statistics = quantkit.calibrate(content, samples, jobs=1)
    assert {op.output.key for op in load(content).ops()} <= statistics.ranges.keys()
    saved = quantkit.quantize(content, stats=statistics, integer_only=True)
    direct = quantkit.quantize(content, samples, effort="fast", integer_only=True, jobs=1)
    assert kinds(saved.to_bytes()).count("TRANSPOSE") == 2
    assert worst_sqnr(content, saved.to_bytes(), samples) > worst_sqnr(content, direct.to_bytes(), samples) - 1


def test_a_rule_for_transposes_reaches_no_op_that_they_passed():
    result = quantkit.quantize(network(first=True), normal(16, 3, 12, 12), keep_float="TRANSPOSE", effort="fast")
    assert {op.type for op in result.ops if op.precision == "float"} == {"TRANSPOSE"}


def test_the_layers_of_either_form_are_found_in_the_float_model():
    """Another tool leaves the transposes where they are, as a model does that is compared with itself."""
    content, samples = network(first=True), normal(16, 3, 12, 12)
    for other in (content, quantkit.quantize(content, samples, effort="fast", jobs=1)):
        layers = quantkit.compare(content, other, samples, layers=True, jobs=1).diagnosis.layers
        assert [layer.type for layer in layers].count("LOGISTIC") == 3


def random_moves(seed):
    """Ops on earlier tensors, so that the graph forks and joins. Each keeps the batch first, and works at any."""
    net = Net(seed=seed)
    random = net.random
    known = [net("TANH", net.input([1, *random.integers(1, 5, 3) * [1, 2, 2]]))]

    def earlier(fits):
        return random.choice([tensor for tensor in known if fits(tensor)])

    def grown(x):
        rank = len(x.shape)
        axis = int(random.integers(1, rank))
        rest = [size for place, size in enumerate(x.shape) if place != axis]
        match random.integers(14):
            case 0 | 1 | 2 | 3:
                return permute(net, x, 0, *(1 + random.permutation(rank - 1)).tolist())
            case 4:
                return net(random.choice(["ADD", "MUL", "MAXIMUM"]), x, earlier(lambda other: other.shape == x.shape))
            case 5:
                return net(random.choice(["ADD", "SUB", "MUL"]), x, net.normal(x.shape[axis], *[1] * (rank - axis - 1)))
            case 6:
                same = earlier(
                    lambda other: (
                        [size for at, size in enumerate(other.shape) if at != axis] == rest and len(other.shape) == rank
                    )
                )
                return join(net, axis, x, same)
            case 7:
                return take(net, x, axis, int(random.integers(x.shape[axis])), step=int(random.integers(1, 3)))
            case 8 if rank > 2:
                merged = [
                    *x.shape[1 : max(axis, 2) - 1],
                    math.prod(x.shape[max(axis, 2) - 1 :][:2]),
                    *x.shape[max(axis, 2) + 1 :],
                ]
                return net("RESHAPE", x, [-1, *merged], shape=[1, *merged])
            case 9 if rank < 5 and x.shape[axis] % 2 == 0:
                divided = [*x.shape[1:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :]]
                return net("RESHAPE", x, [-1, *divided], shape=[1, *divided])
            case 10 if rank > 2:
                keeps = bool(random.integers(2))
                shape = [*x.shape[:axis], 1, *x.shape[axis + 1 :]] if keeps else rest
                return net(random.choice(["MEAN", "REDUCE_MAX"]), x, [axis], keepDims=keeps, shape=shape)
            case 11 if x.shape[axis] % 2 == 0:
                halves = [net.tensor([*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :]]) for _ in range(2)]
                known.append(net.op("SPLIT", [axis, x], halves, numSplits=2).output)
                return halves[1]
            case 12 if rank == 4:
                return net.conv(x, 6, 1, activation=int(random.integers(2)) * codes.RELU)
            case 13 if rank < 5:
                amounts = [[place == axis, 0] for place in range(rank)]
                return net("PAD", x, np.int32(amounts), shape=[size + (at == axis) for at, size in enumerate(x.shape)])
        return net("SOFTMAX", x, beta=1.0) if rank < 5 else net("LOGISTIC", x)

    for _ in range(24):
        known.append(grown(known[-1] if random.integers(3) else random.choice(known)))
    read = {tensor for op in net.ops for tensor in op.operands}
    return net.build(*(tensor for tensor in known[1:] if tensor not in read or not random.integers(12)))


@pytest.mark.parametrize("seed", range(40))
def test_random_moves_compute_the_same_at_every_batch_size(canonical, seed):
    content = random_moves(seed)
    model, simplified = canonical(content)
    source = load(content).subgraphs[0]
    assert [(t.name, t.shape) for t in model.subgraphs[0].outputs] == [(t.name, t.shape) for t in source.outputs]
    assert len({tensor.key for tensor in model.subgraphs[0].tensors()}) == len(model.subgraphs[0].tensors())
    for batch in (1, 2):
        samples = normal(1, batch, *source.inputs[0].shape[1:])
        for expected, actual in zip(*(run(one, samples, resize=True) for one in (content, simplified)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_transposes_that_stay_for_undeclared_sizes_are_noted():
    net = Net()
    x = net("TANH", channels_first(net, net.conv, net.input([-1, 3, 6, 6]), 4))
    result = channels_first(net, net.conv, x, 4)
    for op in net.ops:
        op.output.shape_signature = None
    quantized = quantkit.quantize(net.build(result), normal(16, 3, 6, 6), effort="fast")
    assert kinds(quantized.to_bytes()).count("TRANSPOSE") == 4
    assert "4 TRANSPOSE op(s) stay as they are" in quantized.notes[0]
