"""What beats what, and what is recommended, on rows whose figures are set by hand."""

from dataclasses import replace
from functools import cache

import pytest

import quantkit
from quantkit.results.budgets import Budgets
from quantkit.results.comparison import Check, Metric
from quantkit.results.sweep import SweepRow
from quantkit.sweeping.processor import describe, this_processor
from quantkit.sweeping.ranking import Ranking
from quantkit.sweeping.timing import Timing, timings_of
from tests.builder import Net, normal


@cache
def any_model():
    net = Net()
    return quantkit.quantize(net.build(net.dense(net.input([1, 8]), 4)), normal(8, 8), effort="fast", jobs=1)


def row(name, size, ms, db=None, *, noise=0.0, check=None, change=None):
    """With no `db`, it is the float model."""
    times = {"latency_ms": ms, "latency_low_ms": ms - noise, "latency_high_ms": ms + noise}
    plain = SweepRow(name=name, size_bytes=size, ram_bytes=size, estimated_time=1, int8_work=None, **times)
    if db is None:
        return plain
    verdict = "damaged" if db < 15 else "noisy" if db < 25 else "close"
    checks = (Check(budget="min_sqnr", limit=20, value=db, margin=1, verdict=check),) if check else ()
    missed = ("Missed it.",) * (check == "missed")
    figures = {"verdict": verdict, "far": db < 15, "_decisive_db": db, "checks": checks, "missed": missed}
    model = replace(any_model(), comparison=replace(any_model().comparison, **figures))
    score = change and Metric("top1", "", 90, 90 + change[0], low=change[1], high=change[2])
    return replace(plain, closeness_db=db, verdict=verdict, model=model, score=score)


def limited(one, max_size):
    size = one.size_bytes
    figures = {"max_ram": None, "ram_bytes": None, "max_size": max_size, "size_bytes": size, "steps": ()}
    budgets = Budgets(met=size <= max_size, limit=f"It has {size} bytes.", **figures)
    return replace(one, model=replace(one.model, budgets=budgets))


def ranked(*rows, max_size=None):
    ranking = Ranking("latency")
    judged = ranking.judged([row("float", 400, 10), *(limited(one, max_size) if max_size else one for one in rows)])
    chosen, summary = ranking.recommend(judged)
    return {one.name for one in judged[1:] if one.unbeaten}, chosen and chosen.name, summary


def test_a_row_is_beaten_only_by_one_that_is_worse_in_nothing():
    rows = row("a", 100, 2, 30), row("slow", 100, 4, 30), row("small", 50, 9, 20), row("exact", 200, 10, 70)
    assert ranked(*rows)[:2] == ({"a", "small", "exact"}, "a")


def test_a_lead_within_the_noise_of_the_timing_decides_nothing():
    assert ranked(row("a", 100, 2, 30, noise=0.3), row("b", 90, 2.2, 30, noise=0.3))[:2] == ({"b"}, "b")
    assert ranked(row("a", 100, 2, 30, noise=0.05), row("b", 90, 2.2, 30, noise=0.05))[:2] == ({"a", "b"}, "a")
    assert ranked(row("a", 100, 2, 30, noise=0.3), row("b", 90, 2.4, 30, noise=0.3))[1] == "a"


def test_a_drift_of_the_computers_speed_hides_no_lead():
    rounds = [{0: 10 * drift, 1: 11 * drift} for drift in (1, 1.4, 0.7, 1.3, 0.8, 1, 1.2)]
    quick, slow = timings_of(rounds)
    assert quick.high < slow.low and round(slow.middle / quick.middle, 6) == 1.1


def test_labels_overrule_closeness_only_when_they_are_sure():
    close = row("close", 100, 2, 35, change=(-1, -2, 0))
    assert ranked(close, row("lucky", 100, 2, 28, change=(1, -1, 3)))[0] == {"close"}
    assert ranked(close, row("better", 100, 2, 28, change=(2, 1, 3)))[0] == {"better"}


def test_a_damaged_row_is_neither_marked_nor_recommended():
    assert ranked(row("ruined", 10, 1, 5), row("sound", 100, 2, 30))[:2] == ({"sound"}, "sound")
    unbeaten, chosen, summary = ranked(row("ruined", 10, 1, 5))
    assert (unbeaten, chosen) == (set(), None) and "Every file is damaged" in summary


def test_with_no_budget_a_noisy_row_is_taken_only_if_no_close_one_fits():
    rows = row("noisy", 50, 1, 20), row("noisier", 40, 0.5, 17), row("close", 100, 2, 30)
    _, chosen, summary = ranked(*rows)
    assert chosen == "close" and "noisier is faster but loses more" in summary
    assert ranked(*rows, max_size=60)[1] == "noisy"
    _, chosen, summary = ranked(*rows, max_size=30)
    assert chosen is None and "The nearest is noisier" in summary and "40 bytes" in summary


def test_the_fastest_within_a_budget_comes_with_the_fastest_that_is_sure():
    rows = row("over", 50, 1, 18, check="missed"), row("near", 90, 2, 20.5, check="unsure")
    _, chosen, summary = ranked(*rows, row("safe", 200, 12, 60, check="met"))
    assert chosen == "near" and "too few" in summary and "sure to meet them is safe" in summary
    assert "float model is faster" in ranked(rows[0], row("safe", 200, 12, 60, check="met"))[2]


def test_among_equally_fast_rows_doubt_counts_before_size():
    small, close = row("small", 50, 2, 21, check="unsure"), row("close", 100, 2, 30, check="unsure")
    assert ranked(small, close)[1] == "close"
    assert ranked(row("sure", 60, 2, 22, check="met"), small, close)[1] == "sure"


def test_one_disturbed_turn_does_not_move_a_timing():
    assert Timing.of([2.0, 2.1, 9.0, 2.2, 1.9]) == (2.1, 2.0, 2.2)


@pytest.mark.parametrize(
    ("detected", "lacks"),
    [
        ({"ASIMD": True, "ASIMDDP": False}, ("integer dot products", "float16 arithmetic")),
        ({"ASIMD": True, "ASIMDDP": True, "ASIMDHP": True}, ()),
        ({"AVX2": True, "AVX512VNNI": True}, ("float16 arithmetic",)),
    ],
)
def test_the_processor_is_held_against_a_phones(detected, lacks):
    processor = describe("cpu", detected)
    assert processor.lacks == lacks and ("lacks" in processor.meaning) == bool(lacks)


def test_numpy_still_tells_the_processors_features():
    assert len(this_processor().has + this_processor().lacks) == 2
    assert "not known" in describe("cpu", {}).meaning
