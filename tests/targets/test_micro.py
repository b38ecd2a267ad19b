"""What TFLite Micro cannot run is rewritten, or refused before any work."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.errors import RuntimeFailure
from quantkit.formats.programs import export_program
from quantkit.graph.model import Edges
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner
from quantkit.targets.micro_ops import PLAIN_KERNELS, READ_AT_LOAD, loading_limits
from tests.builder import Net, assemble, kinds, load, normal, tracking
from tests.runtimes import python_for
from tests.targets.micro_cases import CASES, case


def unread():
    raise AssertionError("The samples were read.")


@pytest.fixture(scope="module")
def runner():
    with Runner(jobs=1, timeout=10) as runner:
        yield runner


def runs_on_micro(runner, model, values):
    """Whether it gives LiteRT's numbers there; None if LiteRT has no such kernel either."""
    program = export_program(model, runner, "one op")
    answers = []
    for where in (replace(program, xnnpack=False), replace(program, runtime="micro")):
        try:
            ((_, ((outputs,),)),) = runner.predict([where], [Sample((Call(0, values),))])
        except RuntimeFailure:
            return False if answers else None
        answers.append(np.concatenate([output.reshape(-1) for output in outputs]))
    return np.array_equal(*answers)


@pytest.mark.parametrize("dtype", PLAIN_KERNELS)
def test_micro_has_the_plain_kernels_that_the_table_says(runner, dtype):
    python_for("micro")
    for kind in CASES:
        model, values = case(kind, dtype)
        refusal = loading_limits(model.subgraphs[0].ops[-1], Edges(*model.subgraphs))
        assert runs_on_micro(runner, model, values) in (None, not refusal), kind


COMPUTED = {
    "BROADCAST_TO": lambda x, ints: ((x, ints([2, 1, 2, 2, 1])), (2, 1, 2, 2, 1), {}),
    "EXPAND_DIMS": lambda x, ints: ((x, ints([0])), (1, 1, 2, 2, 1), {}),
    "FILL": lambda x, ints: ((ints([2, 2]), np.float32(3)), (2, 2), {}),
    "MIRROR_PAD": lambda x, ints: ((x, ints([[0, 0], [1, 0], [0, 0], [0, 0]])), (1, 3, 2, 1), {"mode": 0}),
    "PAD": lambda x, ints: ((x, ints([[0, 0], [1, 0], [0, 0], [0, 0]])), (1, 3, 2, 1), {}),
    "PADV2": lambda x, ints: ((x, ints([[0, 0], [1, 0], [0, 0], [0, 0]]), np.float32(3)), (1, 3, 2, 1), {}),
    "RESHAPE": lambda x, ints: ((x, ints([1, 4])), (1, 4), {}),
    "RESIZE_BILINEAR": lambda x, ints: ((x, ints([4, 4])), (1, 4, 4, 1), {}),
    "RESIZE_NEAREST_NEIGHBOR": lambda x, ints: ((x, ints([4, 4])), (1, 4, 4, 1), {}),
    "SLICE": lambda x, ints: ((x, ints([0, 1, 0, 0]), ints([1, 1, 2, 1])), (1, 1, 2, 1), {}),
    "STRIDED_SLICE": lambda x, ints: ((x, ints([0, 1, 0, 0]), [1, 2, 2, 1], [1] * 4), (1, 1, 2, 1), {}),
}


@pytest.mark.parametrize("kind", COMPUTED)
def test_micro_needs_the_constants_that_the_table_says(runner, kind):
    python_for("micro")
    net = Net()
    values = [np.float32([1, 2, 4, 8]).reshape(1, 2, 2, 1)]

    def ints(numbers):
        values.append(np.int32(numbers))
        return net.input(values[-1].shape, dtype="int32")

    operands, shape, options = COMPUTED[kind](net.input((1, 2, 2, 1)), ints)
    result = net(kind, *operands, shape=shape, **options)
    net.ops[-1].version = 2 if kind == "BROADCAST_TO" else 1
    model = assemble({"serving_default": net.graph(result)})
    assert runs_on_micro(runner, model, tuple(values)) == (kind not in READ_AT_LOAD)


@pytest.mark.parametrize("target", ["micro", "ethos-u"])
def test_an_op_on_integers_that_micro_lacks_is_named_before_any_work(target):
    net = Net()
    ids = net("FLOOR_MOD", net.input([4], dtype="int32"), 3, dtype="int32", name="bucket")
    model = net.build(net.dense(net("GATHER", net.normal(3, 8), ids, shape=(4, 8)), 2))
    with pytest.raises(QuantkitError, match="FLOOR_MOD bucket: the runtime has no int32 kernel"):
        quantkit.quantize(model, unread, target=target)


def rows_up_to(net, stack, step):
    size = net("CONCATENATION", net("RESHAPE", step, [1], shape=[1], dtype="int32"), [-1], shape=[2], dtype="int32")
    head = net("SLICE", stack, [0, 0], size, shape=(1, 1), name="head")
    head.shape_signature = (-1, -1)
    return head


def test_a_size_that_changes_with_the_values_is_named_before_any_work():
    net = Net()
    head = rows_up_to(net, net.dense(net.input((5, 4)), 4), net.input((), dtype="int32"))
    with pytest.raises(QuantkitError, match="SLICE head: the size of its result changes from call to call"):
        quantkit.quantize(net.build(net("SUM", head, [0], shape=[4])), unread, target="micro")


def sequences():
    """A recurrent layer that returns every step, as Keras 3 exports one."""

    def turn(net, step, stack, state, steps):
        row = net("GATHER", steps, net("RESHAPE", step, [1], shape=[1], dtype="int32"), shape=(1, 3))
        state = net("TANH", net("ADD", net.dense(row, 8), net.dense(state, 8)))
        following = net("ADD", step, 1, dtype="int32")
        begin = net(
            "CONCATENATION", net("RESHAPE", following, [1], shape=[1], dtype="int32"), [0], shape=[2], dtype="int32"
        )
        tail = net("SLICE", stack, begin, [-1, -1], shape=(1, 8))
        tail.shape_signature = (-1, 8)
        return [following, net("CONCATENATION", rows_up_to(net, stack, step), state, tail, shape=(5, 8)), state, steps]

    net = Net()
    start = [*map(net.constant, (0, np.zeros((5, 8), np.float32), np.zeros((1, 8), np.float32))), net.input((5, 3))]
    return net.build(net.loop(5, start, turn)[1]), normal(32, 5, 3)


def test_a_loop_that_stacks_its_steps_runs_on_micro(monkeypatch):
    python_for("micro")
    monkeypatch.delattr("quantkit.verify.reference._agree")  # The float model would hang there, so it is not tried.
    model, samples = sequences()
    result = quantkit.quantize(model, samples, target="micro", effort="fast", jobs=1, timeout=10)
    assert "DYNAMIC_UPDATE_SLICE" in kinds(result.to_bytes()) and "SLICE" not in kinds(result.to_bytes())
    assert result.comparison.runtime == "micro" and result.comparison.sqnr_db > 28


@pytest.mark.parametrize("target", ["micro", "edge-tpu"])
def test_a_light_op_between_ops_that_must_be_float_is_float_too(target):
    """The sum spans three decades, and its logarithm needs the smallest."""
    net = Net()
    x = net.dense(net.input((1, 8)), weights=net.normal(16, 8, scale=0.7))
    model = net.build(net.dense(net("LOG", net("ADD", net("EXP", x), net("EXP", net.dense(x, 16)))), 4))
    samples = normal(64, 8)
    result = quantkit.quantize(model, samples, target=target, effort="fast", jobs=1)
    content = result.to_bytes()
    assert not any("runs in int8 although" in warning for warning in result.warnings)
    assert [op.output.dtype for op in load(content).ops() if op.kind == "ADD"] == ["float32"]
    assert tracking(model, content, samples) > 30
