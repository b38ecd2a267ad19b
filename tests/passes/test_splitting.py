import numpy as np
import pytest

from quantkit.analysis.parts import Parts, output_parts
from quantkit.formats.exporter import model_bytes
from quantkit.graph.interface import entries_of
from quantkit.passes.splitting import split_outputs
from tests.builder import Net, interpreter, join, load, normal, reshape, run


def boxes(net, x, rows):
    return reshape(net, net("MUL", net("LOGISTIC", net.dense(x, rows * 4)), 500.0), 1, rows, 4)


def scores(net, x, rows):
    return reshape(net, net("LOGISTIC", net.dense(x, rows * 3)), 1, rows, 3)


def side_by_side(net, x):
    return join(net, -1, boxes(net, x, 6), scores(net, x, 6))


def levels(net, x):
    rows = [join(net, 2, boxes(net, x, count), scores(net, x, count)) for count in (4, 2)]
    return join(net, 1, *rows)


def transposed(net, x):
    return net("TRANSPOSE", levels(net, x), [0, 2, 1], shape=(1, 7, 6))


def regrouped(net, x):
    return reshape(net, side_by_side(net, x), 1, 2, 3, 7)


def gathered(net, x):
    return net("GATHER", levels(net, x), [5, 0], axis=1, shape=(1, 2, 7))


def packed(net, x):
    columns = [net.dense(x, 5), net("LOGISTIC", net.dense(x, 5)), net("TANH", net.dense(x, 5))]
    return net("PACK", *columns, axis=-1, valuesCount=3, shape=(1, 5, 3))


def packed_rows(net, x):
    rows = [join(net, 1, net.dense(x, 2), net("LOGISTIC", net.dense(x, 3))) for _ in range(2)]
    return net("PACK", *rows, axis=1, valuesCount=2, shape=(1, 2, 5))


def flat_then_shaped(net, x):
    return reshape(net, join(net, 1, net.dense(x, 8), net("LOGISTIC", net.dense(x, 4))), 1, 3, 4)


def anchors(net, x):
    return join(net, 1, boxes(net, x, 4), boxes(net, x, 2))


def scaled_by_column(net, x):
    return net("MUL", reshape(net, net.dense(x, 42), 1, 6, 7), np.array([640, 480, 640, 480, 1, 1, 1], np.float32))


def joined_then_scaled(net, x):
    return net("MUL", np.array([[640], [1], [1], [1], [1], [0.01], [0.01]], np.float32), transposed(net, x))


def flattened_then_scaled(net, x):
    rows = reshape(net, net.dense(x, 12), 1, 3, 4)
    return net("MUL", reshape(net, rows, 1, 12), np.array([100] * 5 + [1] * 7, np.float32))


def interleaved(net, x):
    return reshape(net, side_by_side(net, x), 1, 42)


HEADS = {
    side_by_side: Parts(2, (4, 3)),
    levels: Parts(2, (4, 3)),
    transposed: Parts(1, (4, 3)),
    regrouped: Parts(3, (4, 3)),
    gathered: Parts(2, (4, 3)),
    packed: Parts(2, (1, 1, 1)),
    packed_rows: Parts(2, (2, 3)),
    flat_then_shaped: Parts(1, (2, 1)),
    scaled_by_column: Parts(2, (4, 3)),
    joined_then_scaled: Parts(1, (1, 4, 2)),
    flattened_then_scaled: Parts(1, (5, 7)),
    interleaved: Parts(1, (4, 3) * 6, repeats=tuple((number, number % 2) for number in range(2, 12))),
    anchors: Parts(1, (4, 2), alike=True),
}


def detector(head):
    net = Net()
    x = net.input([1, 8])
    joined = head(net, x)
    joined.name = "found"
    return net.build(net.dense(x, 2, name="before"), joined, net.dense(x, 2, name="after"))


@pytest.mark.parametrize("head", HEADS)
def test_the_parts_join_to_the_output_that_was(head):
    content = detector(head)
    model = load(content)
    assert output_parts(model.subgraphs[0]) == {1: HEADS[head]}
    (split,) = split_outputs(model)
    samples = normal(3, 8)
    before, joined, after = run(content, samples)
    first, *parts, last = run(model_bytes(model), samples)
    np.testing.assert_array_equal(np.concatenate(parts, split.axis + 1), joined)
    np.testing.assert_array_equal([first, last], [before, after])
    by_name = interpreter(model_bytes(model)).get_signature_runner()(x0=samples[:1])
    assert set(by_name) == {"before", *split.parts, "after"}
    np.testing.assert_array_equal(np.concatenate([by_name[name] for name in split.parts], split.axis), joined[0])


def test_parts_that_alternate_too_often_stay_joined():
    assert (
        split_outputs(
            load(detector(lambda net, x: reshape(net, join(net, 2, boxes(net, x, 65), scores(net, x, 65)), 1, 455)))
        )
        == ()
    )


def test_an_output_that_is_fed_back_stays_whole():
    assert split_outputs(load(detector(side_by_side)), ["found"]) == ()


@pytest.mark.parametrize("signature", ["serving_default", None])
def test_a_part_does_not_take_the_name_of_another_output(signature):
    net = Net()
    x = net.input([1, 8])
    joined = [join(net, 1, net.dense(x, 2), net.dense(x, 3), name=name) for name in ("z", "z_")]
    content = net.build(*joined, net.dense(x, 4, name="z_part0"), signature=signature)
    model = load(content)
    splits = split_outputs(model)
    (entry,) = entries_of(load(model_bytes(model)))
    samples = normal(3, 8)
    by_name = dict(zip((port.name for port in entry.outputs), run(model_bytes(model), samples), strict=True))
    *wholes, other = run(content, samples)
    assert len(by_name) == 5
    np.testing.assert_array_equal(by_name["z_part0"], other)
    for split, whole in zip(splits, wholes, strict=True):
        np.testing.assert_array_equal(np.concatenate([by_name[name] for name in split.parts], 2), whole)
