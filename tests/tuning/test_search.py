import numpy as np
import pytest

import quantkit
from quantkit.tuning import clock
from tests.builder import Net, float_ops, worst_sqnr
from tests.diagnosis import planted

DATA, FRESH = planted.samples(160), planted.samples(100, seed=2)
FAULTY = planted.chain(planted.uneven_channels, at=3, depth=8)


def tuned(model=FAULTY, data=DATA, **options):
    return quantkit.tune(model, data, **{"effort": "fast", **options})


def raised(result):
    return {op.name: op.precision for op in result.model.ops if op.at in result.raised}


def test_only_the_ops_around_the_fault_are_raised():
    result = tuned(min_sqnr=22)
    assert result.met
    assert raised(result).keys() == {"planted", "after"}
    assert len(float_ops(result.to_bytes())) == 2
    assert worst_sqnr(FAULTY, result.to_bytes(), FRESH) >= 22
    start, (chosen,) = result.tradeoff[0], [trial for trial in result.tradeoff if trial.chosen]
    assert (start.cost, start.raised_ops, chosen.raised_ops) == (1, 0, 2)
    assert start.sqnr_db < 15 and chosen.cost > 1 and chosen.size_bytes == len(result.to_bytes())


def test_a_budget_that_int8_meets_changes_nothing():
    result = tuned(planted.chain(depth=3), min_sqnr=20)
    assert (result.raised, len(result.tradeoff), result.checks[0].verdict) == ((), 1, "met")


def test_a_higher_budget_raises_more_and_still_holds():
    lower, higher = tuned(min_sqnr=31), tuned(min_sqnr=45)
    assert len(lower.raised) > 2 and lower.model.size_bytes < higher.model.size_bytes
    assert 31 <= worst_sqnr(FAULTY, lower.to_bytes(), FRESH) < 45 <= worst_sqnr(FAULTY, higher.to_bytes(), FRESH)


def test_raised_dense_layers_are_dynamic_only_where_the_budget_allows():
    model = planted.chain(depth=3)
    loose, tight = (set(raised(tuned(model, min_sqnr=limit)).values()) for limit in (37, 43))
    assert "dynamic" in loose and "weight-only" not in loose
    assert "weight-only" in tight and "dynamic" not in tight


def test_weights_go_to_float_only_where_they_are_the_fault():
    model = planted.chain(planted.weight_outliers, at=2, depth=6)
    result = tuned(model, min_sqnr=27)
    assert raised(result) == {"planted": "float"}
    assert worst_sqnr(model, result.to_bytes(), FRESH) >= 27


@pytest.mark.parametrize("options", [{"integer_only": True}, {"target": "micro"}, {"target": "ethos-u"}])
def test_where_float_is_no_option_it_uses_int16(options):
    result = tuned(min_sqnr=22, **options)
    assert raised(result) == {"planted": "int16", "after": "int16"}
    assert not float_ops(result.to_bytes())
    assert worst_sqnr(FAULTY, result.to_bytes(), FRESH) >= 22


def test_a_budget_out_of_reach_gives_the_closest_model():
    result = tuned(min_sqnr=80, integer_only=True)
    assert not result.met
    reached = worst_sqnr(FAULTY, result.to_bytes(), FRESH)
    assert reached > 33
    assert result.checks[0].value == pytest.approx(reached, abs=1.5)
    assert f"{result.checks[0].value:.1f} dB" in result.summary


def test_the_users_own_rules_are_kept():
    result = tuned(min_sqnr=22, recipe=quantkit.Recipe(rules=(quantkit.Rule(name="planted", precision="int8"),)))
    assert not result.met
    assert {op.name: op.precision for op in result.model.ops}["planted"] == "int8"


def branches():
    """Four layers of one size, added up. The output depends on one of them most."""
    net = Net()
    x = net.dense(net.input([1, 8, 16]), 64, name="stem")
    total = None
    for place, gain in enumerate((1, 1, 12, 1)):
        part = net.dense(x, weights=net.normal(64, 64, scale=gain / 8), name=f"branch{place}")
        total = part if total is None else net("ADD", total, part)
    return net.build(total)


def bits(result):
    return {op.name: op.weight_bits for op in result.model.ops if op.name.startswith("branch")}


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_each_layer_gets_4_or_8_bits_to_meet_a_budget(scheme):
    result = tuned(branches(), min_sqnr=27, weight_bits=4, scheme=scheme)
    assert bits(result) == {"branch0": 4, "branch1": 4, "branch2": 8, "branch3": 4}
    assert not any(op.precision in ("float", "weight-only") for op in result.model.ops if op.weight_bits)
    assert worst_sqnr(branches(), result.to_bytes(), FRESH) >= 27


def test_a_size_limit_is_spent_where_it_helps_most():
    smallest = quantkit.quantize(branches(), DATA, weight_bits=4, effort="fast").size_bytes
    result = tuned(branches(), max_size=smallest + 3000, weight_bits=4)
    assert result.met and len(result.to_bytes()) <= smallest + 3000
    assert bits(result) == {"branch0": 4, "branch1": 4, "branch2": 8, "branch3": 4}
    too_small = tuned(branches(), max_size=smallest - 100, weight_bits=4)
    assert not too_small.met and f"{too_small.model.size_bytes} bytes" in too_small.summary
    assert set(bits(too_small).values()) == {4}
    both = tuned(branches(), max_size=smallest + 3000, min_sqnr=60, weight_bits=4)
    assert [check.verdict for check in both.checks] == ["missed", "met"]


def test_a_fault_inside_a_loop_is_mended():
    net = Net()

    def healthy(x):
        """Enough layers that a model wholly in float is no bargain."""
        for _ in range(4):
            x = planted.layer(net, x, planted.rotation(net.random), "healthy")
        return x

    (looped,) = net.loop(2, [healthy(net.input([1, 8, 16]))], lambda body, x: [planted.uneven_channels(body, x)])
    model = net.build(healthy(looped))
    result = tuned(model, min_sqnr=25)
    assert raised(result).keys() == {"planted", "after"}
    assert worst_sqnr(model, result.to_bytes(), FRESH) >= 25


def test_every_output_must_meet_the_budget():
    net = Net()
    x = net.input([1, 8, 16])
    quiet = planted.layer(net, planted.uneven_channels(net, x), np.eye(16) / 1000, "quiet")
    model = net.build(net.dense(x, 16), quiet)
    assert worst_sqnr(model, tuned(model, min_sqnr=25).to_bytes(), FRESH) >= 25


def test_when_time_is_up_it_settles_for_the_best_so_far(monkeypatch):
    ticks = iter(range(0, 10**6, 100))
    monkeypatch.setattr(clock, "monotonic", lambda: next(ticks))
    result = tuned(min_sqnr=22, time_limit=150)
    assert (result.met, len(result.tradeoff)) == (False, 1)
    assert any("time limit" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no budget"),
        ({"min_sqnr": float("nan")}, "finite"),
        ({"max_drop": -1}, "negative"),
        ({"max_drop": 1}, "no labels"),
        ({"min_sqnr": 20, "time_limit": 0}, "`time_limit=...`"),
        ({"min_sqnr": 20, "metric": len}, "max_drop"),
        ({"max_drop": 1, "metric": lambda outputs, labels: outputs}, "one number"),
        ({"max_drop": 1, "metric": lambda outputs, labels: float("nan")}, "nan for the float model"),
        ({"min_sqnr": 20, "data": None}, "needs samples"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        tuned(planted.chain(depth=1), **{"data": DATA[:8], **options})


def test_a_search_that_leaves_every_op_float_says_so_and_does_not_blame_rules():
    result = tuned(planted.chain(depth=2), min_sqnr=100)
    assert {op.precision for op in result.model.ops} == {"float"}
    (warning,) = (text for text in result.warnings if text.startswith("Nothing was quantized"))
    assert "had to be float" in warning and 'scheme="dynamic"' in warning
