import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quantkit.data.splits import KEPT, MAX_ASIDE, MAX_HELD, Splits, split_for_search
from quantkit.data.store import Store
from quantkit.runtime.program import Call, Sample

# Drawn from few values, so that samples repeat within a set and across the sets.
VALUES = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 400)), min_size=1, max_size=600)


def stored(values, capacity, seed):
    store = Store(capacity, seed, new_file=None)
    list(store.passing(Sample((Call(entry, (np.float32([value]),)),)) for entry, value in values))
    return store


def split(values, effort, seed=0):
    return Splits.from_store(stored(values, KEPT[effort] + MAX_ASIDE, seed), effort)


def contents(samples):
    return {(sample.entry, float(sample.calls[0].inputs[0][0])) for sample in samples}


@given(VALUES, st.sampled_from(list(KEPT)), st.integers(0, 9))
def test_no_sample_has_two_uses(values, effort, seed):
    splits = split(values, effort, seed)
    items = [*splits.aside.items, *splits.held.items, *splits.fit.items]
    assert len(set(items)) == len(items)
    assert (
        {sample.entry for sample in splits.kept} == {sample.entry for sample in splits.checked} == dict(values).keys()
    )
    assert 0 < len(splits.held) <= 2 * MAX_HELD


@given(VALUES, st.integers(0, 9))
def test_the_best_effort_holds_the_default_efforts_splits(values, seed):
    default, best = (split(values, effort, seed) for effort in ("balanced", "best"))
    assert contents(best.aside) == contents(default.aside)
    assert contents(best.held) == contents(default.held)
    assert contents(best.at_effort("balanced").fit) == contents(default.fit)


@given(VALUES, VALUES, st.none() | VALUES, st.sampled_from(list(KEPT)), st.sampled_from([None, 200]))
def test_the_final_check_has_no_sample_that_anything_else_has_seen(calibrated, spare, given, effort, max_search):
    splits = split(calibrated, effort)
    sets = (stored(values, 2000, 0).subset() if values else None for values in (calibrated, calibrated + spare, given))
    tuning = split_for_search(splits, *sets, max_search).tuning
    aside = contents(splits.aside) - contents(splits.kept)
    fresh = (set(spare) - set(calibrated)) | aside if given is None else set(given) - set(calibrated)
    assert (tuning.checked_on == "calibration") == (not fresh)
    if fresh:
        assert contents(tuning.check) <= fresh
        assert contents(tuning.check).isdisjoint(contents(tuning.search))
    assert set(tuning.check.items).isdisjoint(splits.fit.items)
