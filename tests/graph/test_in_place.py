"""The builtin kernels run some ops in place, and miscount the readers of what they overwrite."""

import numpy as np
import pytest

import quantkit
from quantkit.formats.exporter import model_bytes
from quantkit.formats.programs import source_program
from quantkit.formats.source import open_source
from quantkit.graph.in_place import OVERWRITERS, VIEWS, safe_in_place
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner
from tests.builder import Net, kinds, load, normal, quantization, tracking, worst_sqnr
from tests.pipeline.random_graphs import PIECES, SHAPE
from tests.runtimes import on

X, Y = normal(*SHAPE), normal(*SHAPE, seed=2)


def reshaped(net, x, y=None):
    return net("RESHAPE", x, SHAPE, shape=SHAPE)


def tripled(net, x, y):
    return net("MUL", x, 3.0)


def summed(net, x):
    return net("ADD", net("TANH", x), 1.0)


def hazard(view=reshaped, writer=tripled, shared=summed):
    """Its second output is the sine of a tensor that the writer may have overwritten through the view."""
    net = Net()
    x, y = net.input(SHAPE), net.input(SHAPE)
    values = shared(net, x)
    written = writer(net, view(net, values, y), y)
    return net.build(net("COS", written), net("SIN", values))


def is_intact(runner, content, runtime, expected):
    source = open_source(content)
    program = on(runtime, source_program(source, load(content), runner), xnnpack=False)
    ((_, (((_, actual),),)),) = runner.predict([program], [Sample((Call(0, (X, Y)),))])
    return np.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("runtime", ["litert", "tflite-runtime"])
def test_exactly_the_ops_that_the_runtime_runs_in_place_get_a_copy(runtime):
    cases = {f"{name} as the writer": hazard(writer=piece) for name, piece in PIECES.items()}
    cases |= {f"{name} as the view": hazard(view=piece) for name, piece in PIECES.items()}
    cases["SQUEEZE"] = hazard(view=lambda net, x, y: net("SQUEEZE", x, shape=SHAPE[1:], squeezeDims=[0]))
    cases["BITCAST"] = hazard(view=lambda net, x, y: net("BITCAST", x))
    cases["second operand"] = hazard(writer=lambda net, x, y: net("DIV", y, x))
    expected = np.sin(np.tanh(X) + 1)
    broken = set()
    with Runner(1) as runner:
        for name, content in cases.items():
            if not is_intact(runner, content, runtime, expected):
                broken.update(kinds(content))
                assert is_intact(runner, model_bytes(safe_in_place(load(content))), runtime, expected), name
    assert broken >= {*VIEWS, *OVERWRITERS}


def with_another_reader(net, x):
    owner = net("TANH", x)
    net("COS", owner)
    return reshaped(net, owner)


@pytest.mark.parametrize(
    ("shared", "copies"),
    [
        (summed, 1),
        (lambda net, x: reshaped(net, net("TANH", x)), 1),
        (lambda net, x: net("TANH", x), 0),
        (lambda net, x: net("ADD", x, 1.0), 0),
        (with_another_reader, 0),
        (reshaped, 0),
    ],
)
def test_a_copy_is_made_only_where_the_runtime_miscounts(shared, copies):
    model = hazard(shared=shared)
    safe = model_bytes(safe_in_place(load(model)))
    assert kinds(safe).count("STRIDED_SLICE") == copies
    assert (worst_sqnr(model, model, X, Y, xnnpack=False) < 20) == bool(copies)
    assert worst_sqnr(model, safe, X, Y, xnnpack=False) > 100


def two_readers():
    """A float norm, read flat by one dense layer and pooled by another. Equalization adds a MUL after the RESHAPE."""
    net = Net()
    x = net.dense(net.input([1, 5, 6]), 12)
    centred = net("SUB", x, net("MEAN", x, [2], shape=[1, 5, 1], keepDims=True))
    variance = net("MEAN", net("MUL", centred, centred), [2], shape=[1, 5, 1], keepDims=True)
    normed = net(
        "MUL", net("MUL", centred, net("RSQRT", net("ADD", variance, 1e-3))), np.geomspace(0.1, 10, 12, dtype="f")
    )
    flat = net.dense(net("RESHAPE", normed, [1, 60], shape=[1, 60]), 3)
    return net.build(flat, net.dense(net("MEAN", normed, [1], shape=[1, 12]), 4))


def test_an_equalized_model_is_the_same_on_both_sets_of_kernels():
    model = two_readers()
    result = quantkit.quantize(model, normal(128, 5, 6), jobs=1)
    test = normal(64, 5, 6, seed=2)
    delegated, builtin = (worst_sqnr(model, result.to_bytes(), test, xnnpack=on) for on in (True, False))
    assert delegated > 25 and abs(delegated - builtin) < 1
    assert "STRIDED_SLICE" in kinds(result.to_bytes())
    assert result.deployment.kernel_sets == ("xnnpack", "builtin")


def test_a_result_that_the_builtin_kernels_ruin_is_not_handed_back(monkeypatch):
    monkeypatch.setattr("quantkit.graph.in_place.OVERWRITERS", {})
    with pytest.raises(quantkit.QuantkitError, match=r"kernels disagree.* dB without XNNPACK"):
        quantkit.quantize(two_readers(), normal(128, 5, 6), jobs=1)


def test_int16_ops_are_safe_although_no_delegate_takes_them():
    """Here the other reader needs the overwriting op's result, so no order of the ops would help."""
    net = Net()
    shared = net("ADD", net.dense(net.input([1, 16]), 16), net.dense(net.inputs[0], 16))
    gate = net("SOFTMAX", net("RESHAPE", shared, [1, 2, 8], shape=[1, 2, 8]), beta=1.0)
    model = net.build(net.dense(net("MUL", net("RESHAPE", gate, [1, 16], shape=[1, 16]), shared), 4))
    samples = normal(32, 16)
    content = quantization(model, samples, scheme="int16").to_bytes()
    assert tracking(model, content, samples) > 35


def test_a_source_that_differs_between_the_kernel_sets_is_no_fault_of_the_result():
    net = Net()
    x = net.input([1, 8, 8, 8])
    for _ in range(4):
        x = net("ADD", net.conv(x, 8), x)
    samples = normal(128, 8, 8, 8)
    model = net.build(net.conv(x, 32, 1))
    last_in_float = quantkit.Recipe(rules=(quantkit.Rule(at="0#8", precision="float"),))
    source = quantkit.quantize(model, samples, recipe=last_in_float, effort="fast").to_bytes()
    result = quantkit.quantize(source, samples, scheme="float16")
    assert worst_sqnr(source, source, samples, xnnpack=False) < min(result.comparison.sqnr_db - 6, 60)
    assert not [warning for warning in result.warnings if "XNNPACK" in warning]
