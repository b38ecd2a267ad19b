"""The gpu target. Its rewrites are checked on the CPU, and on the accelerator too where that loads.

GPU_PYTHON may name another Python whose accelerator loads; docs/platforms.md shows one that needs no GPU.
"""

import os
from functools import cache

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, kinds, load, normal, serialize, tracking
from tests.networks import cnn
from tests.ops.cases import on_grid

GPU_PYTHON = os.environ.get("GPU_PYTHON")


def for_gpu(model, samples, **options):
    return quantkit.quantize(model, samples, target="gpu", effort="fast", jobs=1, **options)


@cache
def gpu_loads():
    net = Net()
    model = net.build(net.dense(net.input((1, 8)), 4))
    return for_gpu(model, normal(4, 8), runtime_python=GPU_PYTHON).deployment.verified_on == "gpu"


@pytest.fixture
def gpu():
    if not gpu_loads():
        assert not GPU_PYTHON, "the accelerator does not load in GPU_PYTHON"
        pytest.skip("LiteRT's GPU accelerator does not load")


def strided(net):
    return net.conv(net.input((1, 7, 7, 8)), 8, size=1, stride=2)


def dense(net):
    return net.dense(net.input((1, 64)), 16)


def product(net):
    return net("BATCH_MATMUL", net.input((1, 4, 32)), net.normal(1, 32, 64), shape=(1, 4, 64))


def lookup(net):
    table = on_grid(net.random, (12, 64), 0, 4, "channel")
    return net("TANH", net("EMBEDDING_LOOKUP", net.input([5], dtype="int32"), table, shape=(5, 64)))


def gather(net):
    rows = net("GATHER", net.normal(12, 64), net.input([1, 5], dtype="int32"), shape=(1, 5, 64))
    return net.dense(rows, 8)


def arg_max(net):
    """Rounding makes the largest of each row clear, so that no quantization changes the answer."""
    scores = net("ADD", net("ROUND", net.input((6, 2))), np.array([0, 0.5], np.float32))
    return net("ARG_MAX", scores, [1], shape=(6,), dtype="int32", outputType=codes.TYPE_CODES["int32"])


def leaky(slope):
    return lambda net: net("LEAKY_RELU", net.input((1, 4, 4, 8)), alpha=slope)


def broadcast(kind, first, second):
    return lambda net: net(kind, net.input(first), net.input(second))


# For each: the float model, the options, and the ops that must be in the result, other than casts.
CASES = {
    "strided int8": (strided, {}, ["MAX_POOL_2D", "CONV_2D"]),
    "strided dynamic": (strided, {"scheme": "dynamic"}, ["MAX_POOL_2D", "CONV_2D"]),
    "strided weight-only": (strided, {"scheme": "weight-only"}, ["CONV_2D"]),
    "dense weight-only": (dense, {"scheme": "weight-only"}, ["FULLY_CONNECTED"]),
    "dense with one scale": (dense, {"scheme": "weight-only", "per_tensor": True}, ["FULLY_CONNECTED"]),
    "product weight-only": (product, {"scheme": "weight-only"}, None),
    "lookup int8": (lookup, {}, ["EMBEDDING_LOOKUP", "TANH"]),
    "lookup with one scale": (lookup, {"scheme": "dynamic", "per_tensor": True}, None),
    "gather int8": (gather, {}, None),
    "gather dynamic": (gather, {"scheme": "dynamic", "per_tensor": True}, None),
    "steep slope": (leaky(1.5), {}, ["MUL", "MINIMUM"]),
    "negative slope": (leaky(-0.5), {}, ["MUL", "MAXIMUM"]),
    "slope on fixed channels": (lambda net: net("LEAKY_RELU", dense(net), alpha=1.5), {}, ["FULLY_CONNECTED", "PRELU"]),
    "usual slope": (leaky(0.1), {}, ["LEAKY_RELU"]),
    "lower rank": (broadcast("SUB", (1, 4, 4, 8), (4, 1)), {}, ["RESHAPE", "SUB"]),
    "lower rank first": (broadcast("MAXIMUM", (8,), (1, 6, 8)), {}, ["RESHAPE", "MAXIMUM"]),
    "column": (
        lambda net: net("SUB", net.dense(net.input((3, 8)), 8), net.normal(3, 1)),
        {},
        ["FULLY_CONNECTED", "RESHAPE", "SUB", "RESHAPE"],
    ),
    "arg max": (arg_max, {}, None),
    "integer ports": (dense, {"io": "int8"}, ["FULLY_CONNECTED"]),
}


def built(case):
    build, options, _ = CASES[case]
    net = Net()
    model = net.build(build(net))
    samples = {}
    for tensor in net.inputs:
        ends = (-2, 3) if tensor.is_float else (0, 12)
        samples[tensor.name] = net.random.uniform(*ends, (8, *tensor.shape)).astype(tensor.dtype)
    return model, samples, options


@pytest.fixture
def cpu_only(monkeypatch):
    def refuse(runner):
        raise quantkit.errors.RuntimeFailure("No adapters found")

    monkeypatch.setattr("quantkit.targets.gpu._run_one_op", refuse)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_rewrites_keep_the_function_on_the_cpu(case, cpu_only):
    model, samples, options = built(case)
    content = for_gpu(model, samples, **options).to_bytes()
    assert tracking(model, content, *samples.values()) > 28
    if expected := CASES[case][2]:
        assert [kind for kind in kinds(content) if "QUANTIZE" not in kind] == expected
    for op in load(content).ops():
        if op.kind == "FULLY_CONNECTED":
            assert op.input(1).dtype == "int8"
        if op.kind == "EMBEDDING_LOOKUP":
            assert op.output.is_float and len(op.input(1).quantization.scales) == 12


@pytest.mark.parametrize("case", CASES)
def test_rewrites_are_right_on_the_accelerator(case, gpu):
    model, samples, options = built(case)
    result = for_gpu(model, samples, runtime_python=GPU_PYTHON, **options)
    assert result.deployment.verified_on == "gpu"
    assert result.comparison.sqnr_db > 28
    assert not any("DISAGREE" in warning for warning in result.warnings)


@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_rewrites_keep_sizes_free(cpu_only):
    net = Net()
    image = net.input((1, -1, -1, 4), "image")
    mask = net.input((-1, -1), "mask")
    picked = net.conv(image, 4, size=1, stride=2)
    picked.shape_signature = (1, -1, -1, 4)
    masked = net("MUL", picked, mask)
    masked.shape_signature = picked.shape_signature
    samples = {"image": normal(8, 1, 6, 6, 4), "mask": normal(8, 3, 4)}
    assert for_gpu(net.build(masked), samples).comparison.sqnr_db > 25


def test_without_the_accelerator_it_says_so():
    if gpu_loads() and not GPU_PYTHON:
        pytest.skip("the accelerator loads here")
    result = for_gpu(*cnn())
    assert result.deployment.verified_on == "litert" and result.deployment.accelerator is None
    assert any("NOT ON A GPU" in warning for warning in result.warnings)
    with pytest.raises(quantkit.QuantkitError, match="gpu cannot run"):
        quantkit.compare(cnn()[0], result, cnn()[1], runtime="gpu")


def test_a_fused_lstm_is_checked_on_the_cpu():
    net = Net()
    result = for_gpu(net.build(net.lstm(net.input((1, 5, 4)), 8)), normal(8, 5, 4), state="reset")
    assert result.deployment.verified_on == "litert"
    assert any("NOT ON A GPU" in warning and "recurrent" in warning for warning in result.warnings)


def test_a_lookup_in_blocks_is_refused():
    """It would crash the accelerator."""
    model, samples, _ = built("lookup int8")
    with pytest.raises(quantkit.QuantkitError, match="a scale for each row"):
        for_gpu(model, samples, scheme="dynamic", weight_bits=4, block_size=32)


def test_int16_is_refused():
    with pytest.raises(quantkit.QuantkitError, match="int16"):
        for_gpu(*cnn(), scheme="int16")


def test_convolutions_keep_the_bits_that_the_accelerator_takes(cpu_only):
    bits = {op.name: op.weight_bits for op in for_gpu(*cnn(), weight_bits=4).ops}
    assert (bits["block/conv"], bits["head/hidden"]) == (8, 4)


def test_ops_left_on_the_cpu_are_reported(gpu):
    net = Net()
    hidden = net.dense(net.input((1, 8)), 8)
    whole = for_gpu(net.build(hidden), normal(8, 8), runtime_python=GPU_PYTHON)
    assert whole.deployment.unaccelerated == ()
    split = for_gpu(net.build(net("SOFTMAX", hidden, beta=2.0)), normal(8, 8), runtime_python=GPU_PYTHON)
    assert split.deployment.unaccelerated is None
    assert any("on the CPU: SOFTMAX" in warning for warning in split.warnings)


def test_an_overflow_of_float16_is_blamed_on_the_accelerator(gpu):
    net = Net()
    model = net.build(net.dense(net("SUB", net.input((1, 8)), 1e5), 4))
    result = for_gpu(model, 1e5 + normal(8, 8), scheme="dynamic", runtime_python=GPU_PYTHON)
    assert any("DISAGREE" in warning and "enforce_f32" in warning for warning in result.warnings)


def test_signatures_and_free_batches_on_the_accelerator(gpu):
    graphs = {}
    for name in ("second", "first"):
        net = Net(name)
        late = net.input((-1, 8), "z")
        early = net.input((-1, 8), "a")
        outputs = net("SUB", late, early, name="y"), net("TANH", early, name="b")
        for tensor in outputs:
            tensor.shape_signature = (-1, 8)
        graphs[name] = net.graph(*outputs)
    rows = [{"z": normal(batch, 8), "a": normal(batch, 8, seed=2)} for batch in (1, 3, 2)]
    result = for_gpu(serialize(graphs), {"first": rows, "second": rows}, runtime_python=GPU_PYTHON)
    assert result.deployment.verified_on == "gpu" and result.comparison.sqnr_db > 28
