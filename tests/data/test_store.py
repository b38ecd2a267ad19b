import numpy as np

from quantkit.data.store import Store
from quantkit.runtime.program import Call, Sample


def numbers(samples):
    return [int(sample.calls[0].inputs[0][0]) for sample in samples]


def test_the_samples_held_back_are_the_first_kept_in_any_order_of_arrival():
    found = set()
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(50)
        store = Store(capacity=20, seed=0, new_file=None, hold_back=5)
        passed = numbers(store.passing(Sample((Call(0, (np.array([n]),)),)) for n in order))
        held = numbers(store.held_back())
        assert sorted(passed + held) == list(range(50))
        assert set(held) == set(numbers(store.subset()[:5]))
        found.add(frozenset(held))
    assert len(found) == 1
