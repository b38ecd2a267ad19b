import numpy as np
import pytest

from quantkit.formats.exporter import model_bytes
from quantkit.graph.model import Subgraph
from quantkit.language.decoder import find_decoder
from quantkit.language.vectorize import Vectorizer
from quantkit.language.window import window_of
from tests.builder import Net, call, interpreter, load, normal, run, serialize, sqnr
from tests.language.decoders import HEAD, Tiny, logits, token_ids

FAMILIES = [
    Tiny(),
    Tiny(mask="float32", tied=False, bias=True),
    Tiny(mask="bool", composites=False),
    # The caches are as long as the stream is wide.
    Tiny(norm="layer", context=64),
]


@pytest.mark.parametrize("tiny", FAMILIES, ids=range(4))
@pytest.mark.parametrize("xnnpack", [True, False])
def test_the_window_gives_the_logits_of_prefill_and_decode(tiny, xnnpack):
    model = load(tiny.build())
    tokens = token_ids(24)
    window = model_bytes(window_of(model, find_decoder(model), 24))
    (actual,) = call(interpreter(window, xnnpack), tokens)
    assert sqnr(logits(tiny.build(), tokens)[12 - tiny.prefill :], actual) > 90


@pytest.mark.parametrize(("context", "attended"), [(64, 12), (HEAD, HEAD)])
def test_attention_covers_only_the_window_unless_the_axis_is_in_doubt(context, attended):
    tiny = Tiny(context=context, prefill=4)
    model = load(tiny.build())
    window = window_of(model, find_decoder(model), 12)
    assert {op.output.shape[-1] for op in window.ops() if op.kind == "SOFTMAX"} == {attended}
    (actual,) = call(interpreter(model_bytes(window)), token_ids(12))
    assert sqnr(logits(tiny.build(), token_ids(12))[2:], actual) > 90


def test_the_window_shares_the_decoders_weights_and_leaves_it_as_it_was():
    model = load(Tiny().build())
    before = model_bytes(model)
    window = window_of(model, find_decoder(model), 16)
    assert model_bytes(model) == before
    weights = {op.key: op.input(1) for op in model.ops() if op.kind == "FULLY_CONNECTED"}
    layers = [op for op in window.ops() if op.kind == "FULLY_CONNECTED"]
    assert layers and all(op.input(1) is weights[op.key] for op in layers)


def halves(net, x):
    return net.op("SPLIT", [-1, x], [net.tensor((1, 3, 2)), net.tensor((1, 3, 2))], numSplits=2).outputs[1]


def rows(net, x):
    return net.op("UNPACK", [x], [net.tensor((1, 4)) for _ in range(3)], num=3, axis=1).outputs[2]


OPS = {
    "sum": lambda net, x: net("SUM", x, [1], shape=(1, 4)),
    "sum of one": lambda net, x: net("SUM", x, [0], shape=(3, 4)),
    "transpose": lambda net, x: net("TRANSPOSE", x, [2, 0, 1], shape=(4, 1, 3)),
    "strided": lambda net, x: net(
        "STRIDED_SLICE", x, [0, 1, 0], [1, 2, 0], [1, 1, 2], shape=(1, 2), endMask=4, shrinkAxisMask=2
    ),
    "pack": lambda net, x: net("PACK", x, normal(1, 3, 4), shape=(1, 3, 2, 4), axis=2, valuesCount=2),
    "split": halves,
    "unpack": rows,
    "broadcast": lambda net, x: net("SUB", normal(2, 1, 1, 4), x, shape=(2, 1, 3, 4)),
    "dense": lambda net, x: net("FULLY_CONNECTED", x, normal(5, 6), normal(5), shape=(2, 5)),
    "matmul": lambda net, x: net("BATCH_MATMUL", x, normal(4, 5), shape=(1, 3, 5)),
    "no rule for the form": lambda net, x: net("BATCH_MATMUL", x, x, shape=(1, 3, 3), adjY=True),
    "no rule for the op": lambda net, x: net("REVERSE_V2", x, [1]),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_on_a_stack_gives_the_stack_of_its_results(name):
    net = Net()
    x = net.input([1, 3, 4])
    y = OPS[name](net, x)
    values = normal(5, 1, 3, 4)
    new = Vectorizer("many", 5)
    new.stacks[x] = new.build.tensor(values.shape)
    for op in net.ops:
        new.add(op)
    output = new.stack(y, y.shape)
    stacked = serialize({None: Subgraph("many", "many", [new.stacks[x]], [output], new.build.ops)})
    (actual,) = call(interpreter(stacked), values)
    np.testing.assert_allclose(actual, run(net.build(y), values)[0], atol=1e-5)
