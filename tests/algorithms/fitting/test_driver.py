"""Which layers get fitted, and what the result says of the others."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.algorithms.efforts import EFFORTS
from quantkit.algorithms.fitting import turns
from quantkit.algorithms.fitting.padding import fill_of, row_weights
from quantkit.algorithms.fitting.row_sources import CachedRows
from quantkit.graph import codes
from quantkit.kernels import gptq
from tests.builder import Net, load, normal, serialize, worst_sqnr

REFIT = "refit and compensated rounding"


def correlated(count, width, seed):
    """Each run of 64 neighbouring inputs follows one source."""
    return normal(count, width // 64, seed=seed).repeat(64, 1) + 0.05 * normal(count, width, seed=seed + 100)


def step_named(result, name):
    return next(step for step in result.steps if step.name == name)


def test_a_layer_too_wide_for_one_hessian_is_still_rounded_with_compensation(monkeypatch):
    monkeypatch.setattr(gptq, "WIDEST_HESSIAN", 384)
    assert [len(block.inputs) for block in gptq.hessian_blocks(normal(1, 8, 512))] == [128] * 4
    net = Net()
    model = net.build(net.dense(net.input([1, 512]), 8))
    fast, balanced = (
        quantkit.quantize(model, correlated(128, 512, 1), scheme="weight-only", weight_bits=4, effort=effort)
        for effort in ("fast", "balanced")
    )
    fresh = correlated(64, 512, 2)
    assert worst_sqnr(model, balanced.to_bytes(), fresh) > worst_sqnr(model, fast.to_bytes(), fresh) + 8
    assert step_named(balanced, REFIT).skipped == ()


def test_a_step_lists_the_layers_that_it_left_out():
    net = Net()
    table = net.constant(net.normal(64, 16))
    # The lookup reads the same values as rows of another width.
    rows = net("EMBEDDING_LOOKUP", net.input([1], "ids", "int32"), table.values.reshape(128, 8), shape=(1, 8))
    model = net.build(net.dense(net.dense(rows, 16, codes.RELU), weights=table, name="head"))
    result = quantkit.quantize(model, np.arange(64, dtype=np.int32)[:, None], scheme="dynamic")
    step = step_named(result, REFIT)
    (skipped,) = step.skipped
    assert [op.name for op in result.ops if op.at in skipped.at] == ["head"]
    assert "store them twice" in skipped.reason
    assert "left out 1 op(s)" in step.outcome
    assert result.to_dict()["steps"][0]["skipped"][0]["at"] == list(skipped.at)


def test_a_table_that_the_head_shares_is_fitted_and_stays_one_table():
    net = Net()
    table = net.constant(net.normal(64, 16))
    rows = net("EMBEDDING_LOOKUP", net.input([1], "ids", "int32"), table, shape=(1, 16))
    model = net.build(net.dense(net.dense(rows, 16, codes.RELU), weights=table))
    result = quantkit.quantize(model, np.arange(64, dtype=np.int32)[:, None], scheme="dynamic", weight_bits=4)
    assert step_named(result, REFIT).kept and step_named(result, REFIT).skipped == ()
    lookup, _, head = load(result.to_bytes()).ops()
    assert np.shares_memory(lookup.input(1).values, head.input(1).values)


def test_a_signature_without_samples_gets_the_weights_that_the_other_fitted():
    values = Net().normal(8, 64)
    graphs = {}
    for name in ("first", "second"):
        net = Net(name)
        graphs[name] = net.graph(net.dense(net.input([1, 64], "x"), weights=values))
    data = {"first": {"x": correlated(48, 64, 1) + 1}}
    result = quantkit.quantize(serialize(graphs), data, scheme="dynamic", weight_bits=4)
    assert step_named(result, REFIT).gain_db > 8
    first, second = load(result.to_bytes()).ops()
    assert np.shares_memory(first.input(1).values, second.input(1).values)
    np.testing.assert_allclose(first.input(2).values, second.input(2).values, atol=1e-6)


def test_equal_weights_in_two_signatures_are_fitted_once_and_stored_once():
    values = Net().normal(8, 64)
    graphs = {}
    for name in ("first", "second"):
        net = Net(name)
        graphs[name] = net.graph(net.dense(net.input([1, 64], f"{name}_x"), weights=values.copy()))
    data = [(name, {f"{name}_x": row[None]}) for name in graphs for row in correlated(48, 64, len(name))]
    result = quantkit.quantize(serialize(graphs), data, scheme="weight-only", weight_bits=4)
    assert step_named(result, "compensated rounding").gain_db > 8
    first, second = (op.input(0).values for op in load(result.to_bytes()).ops() if op.kind == "DEQUANTIZE")
    assert np.shares_memory(first, second)


@pytest.mark.parametrize("kind", ["fed back", "variable", "loop"])
def test_a_layer_that_depends_on_its_own_output_is_refitted_on_whole_sequences(kind):
    """The first layer has 2 bits, and only a refit lets the second make up for that."""
    net = Net()
    x = net.input([1, 64], "x")

    def step(net, x, state):
        narrow = net.dense(x, 32, name="narrow")
        return net("ADD", net("MUL", state, 0.5), net.dense(narrow, 4), name="next")

    options = {"recipe": quantkit.Recipe(rules=(quantkit.Rule(name="narrow", weight_bits=2),)), "scheme": "weight-only"}
    sequences = normal(40, 6, 2).repeat(32, 2) + 0.01 * normal(40, 6, 64, seed=2)
    if kind == "fed back":
        model, options["feedback"] = net.build(step(net, x, net.input([1, 4], "h"))), {"next": "h"}
    elif kind == "variable":
        net.initialize(h=np.zeros((1, 4), np.float32))
        state = step(net, x, net.read("h", (1, 4)))
        net.assign("h", state)
        model = net.build(state)
    else:
        start = [x, net.constant(np.zeros((1, 4), np.float32))]
        model = net.build(net.loop(3, start, lambda inner, x, state: [x, step(inner, x, state)])[1])
        sequences = sequences.reshape(-1, 64)
    refit = step_named(quantkit.quantize(model, {"x": sequences}, **options), REFIT)
    assert refit.kept and refit.gain_db > 3
    assert refit.skipped == ()


def test_rows_of_padding_count_for_little():
    text, sound = np.int32([[5, 7, 1, 1, 1, 1, 1, 1]]), np.float32([[[0, 1, 2, 3, 3, 3, 3, 3]] * 2])
    weights = row_weights([fill_of(text), fill_of(sound), fill_of(np.arange(8))], 3 * 4)
    assert weights.tolist() == [1, 1, 0, 0, 1, 1, 0.25, 0.25, 1, 1, 1, 1]


def test_the_refit_takes_fewer_samples_where_their_activations_would_not_fit_the_disk(monkeypatch):
    effort = EFFORTS["balanced"]
    monkeypatch.setitem(EFFORTS, "balanced", replace(effort, workload=replace(effort.workload, cached_bytes=1e5)))
    counts = []
    monkeypatch.setattr(turns, "CachedRows", lambda *given: counts.append(len(given[-1])) or CachedRows(*given))
    net = Net()
    model = net.build(net.dense(net.input([1, 512]), 8))
    result = quantkit.quantize(model, correlated(128, 512, 1), scheme="weight-only", weight_bits=4, rescue=False)
    # A sample's 512 floats count twice for the float model, and once for the other.
    assert counts == [int(1e5 / (3 * 2048))] and step_named(result, REFIT).kept
