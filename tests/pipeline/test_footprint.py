"""Where `inspect` says that the bytes, the arithmetic and the RAM go. The expected figures are worked out by hand."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.cli.summaries import show_quantized
from tests.builder import Net, normal, serialize
from tests.pipeline import test_shipped_files as files
from tests.runtimes import python_for


def residual():
    net = Net()
    first = net.conv(net.input((1, 8, 8, 2)), 4, name="first")
    last = net.conv(net.depthwise(first, name="wide"), 4, size=1, name="last")
    return net.build(net("ADD", first, last))


def test_each_op_and_the_totals():
    inspection = quantkit.inspect(residual())
    ops, footprint = inspection.ops, inspection.footprint
    assert (ops[0].input_shapes, ops[0].output_shapes) == (((1, 8, 8, 2),), ((1, 8, 8, 4),))
    assert [op.weight_bytes for op in ops] == [4 * (72 + 4), 4 * (36 + 4), 4 * (16 + 4), 0]
    assert [op.multiply_adds for op in ops] == [64 * 72, 64 * 36, 64 * 16, 0]
    assert [op.live_bytes for op in ops] == [1536, 2048, 3072, 3072]
    assert (footprint.weight_bytes, footprint.multiply_adds, footprint.caveats) == (544, 64 * 124, ())
    peak = json.loads(json.dumps(inspection.to_dict()))["footprint"]["peak"]
    assert (peak["at"], peak["live_bytes"]) == ("0#2", 3072)
    assert {t["name"]: t["role"] for t in peak["tensors"]} == {"first": "waiting", "wide": "input", "last": "output"}
    assert "1x8x8x4" in inspection._repr_html_() and "3072 bytes" in inspection._repr_html_()


@pytest.mark.parametrize(
    ("scheme", "bits", "size"), [("float16", 8, 2), ("weight-only", 8, 1), ("weight-only", 4, 0.5)]
)
def test_expanded_weights_count_for_their_layer_as_stored(scheme, bits, size):
    net = Net()
    model = net.build(net("FULLY_CONNECTED", net.input((1, 64)), net.normal(32, 64), None, shape=(1, 32)))
    result = quantkit.quantize(model, scheme=scheme, weight_bits=bits, jobs=1)
    expansion, layer = quantkit.inspect(result.to_bytes()).ops
    assert (expansion.weight_bytes, layer.weight_bytes, layer.multiply_adds) == (0, 2048 * size, 2048)
    assert layer.input_shapes == ((1, 64),) and result.ops[0].weight_bytes == layer.weight_bytes


def test_sparse_weights_count_for_their_layer():
    inspection = quantkit.inspect(files.one_layer("sparse float16"))
    (layer,) = (op for op in inspection.ops if op.multiply_adds)
    assert 0 < layer.weight_bytes == inspection.footprint.weight_bytes


def test_signatures_share_weights_and_each_has_its_own_peak():
    entries = {}
    for name, rows in (("one", 1), ("many", 4)):
        net = Net(name)
        entries[name] = net.graph(net.dense(net.input((rows, 16)), weights=normal(8, 16), bias=normal(8)))
    inspection = quantkit.inspect(serialize(entries))
    footprint = inspection.footprint
    assert [op.weight_bytes for op in inspection.ops] == [544, 544] and footprint.weight_bytes == 544
    costs = {cost.signature: (cost.multiply_adds, cost.live_bytes) for cost in footprint.signatures}
    assert costs == {"one": (128, 96), "many": (512, 384)}
    assert (footprint.multiply_adds, footprint.peak.at) == (512, "1#0")


def test_a_loop_runs_on_top_of_what_its_caller_holds():
    net = Net()
    (end,) = net.loop(5, [net.input((1, 16))], lambda body, x: [body.dense(body.dense(x, 256, name="wide"), 16)])
    inspection = quantkit.inspect(net.build(end))
    footprint = inspection.footprint
    loop, wide = (next(op for op in inspection.ops if key in (op.type, op.name)) for key in ("WHILE", "wide"))
    # The caller holds a row before and after, and the count. The body holds a row, the wide one and its count.
    assert loop.live_bytes == wide.live_bytes == footprint.peak.live_bytes == (64 + 64 + 16) + (64 + 1024 + 16)
    assert footprint.peak.name == "wide" and sum(t.size_bytes for t in footprint.peak.tensors) == loop.live_bytes
    assert footprint.multiply_adds == 2 * 16 * 256 and "one turn" in footprint.caveats[0]


def test_only_the_dearer_branch_counts():
    net = Net()
    branches = (lambda inner, x: [inner.dense(x, 8)], lambda inner, x: [inner.dense(inner.dense(x, 8), 8)])
    (end,) = net.branch(net.input((1,), "which", "bool"), [net.input((1, 8))], *branches)
    assert quantkit.inspect(net.build(end)).footprint.multiply_adds == 128


def test_state_is_counted_apart():
    net = Net()
    net.initialize(total=np.zeros((1, 8), np.float32))
    hidden = net.lstm(net.input((1, 5, 4)), 8)
    net.assign("total", net("ADD", net.read("total", (1, 8)), 1.0))
    footprint = quantkit.inspect(net.build(hidden)).footprint
    assert (footprint.state_bytes, footprint.multiply_adds) == (3 * 32, 5 * 4 * 8 * (4 + 8))


def test_a_dynamic_axis_counts_at_its_stored_size():
    net = Net()
    inspection = quantkit.inspect(net.build(net.dense(net.input((-1, 16)), 4)))
    assert inspection.ops[0].multiply_adds == 64 and "may change" in inspection.footprint.caveats[0]


def test_micros_scratch_buffers_count_for_it_alone():
    net = Net()
    model = net.build(net("MEAN", net.input((1, 2, 64)), [1], shape=(1, 64)))
    result = quantkit.quantize(model, normal(8, 2, 64), io="int8", effort="fast", jobs=1).to_bytes()
    peaks = [quantkit.inspect(result, target=target).footprint.peak for target in ("litert", "micro")]
    assert [peak.live_bytes for peak in peaks] == [128 + 64, 128 + 64 + 4 * 64]
    assert peaks[1].tensors[0].role == "scratch"


def test_the_summary_says_what_sets_the_arena(capsys):
    python_for("micro")
    result = quantkit.quantize(residual(), normal(8, 8, 8, 2), target="micro", effort="fast", jobs=1)
    assert result.footprint.peak.live_bytes == quantkit.inspect(result.to_bytes()).footprint.peak.live_bytes == 768
    show_quantized(result, "out.tflite")
    text = capsys.readouterr().out
    assert "The peak is at CONV_2D 0#2, with 768 bytes" in text and "--max-ram can lower" in text
    assert f"The other {result.deployment.arena_bytes - 768} bytes are Micro's" in text
