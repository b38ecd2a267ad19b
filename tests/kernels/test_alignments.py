import itertools
from collections import Counter

import numpy as np
import pytest

from quantkit.kernels.alignments import collapsed, drawn_texts, log_likelihoods


def summed_over_paths(probabilities, blank):
    frames, classes = probabilities.shape
    sums = Counter()
    for path in itertools.product(range(classes), repeat=frames):
        text = tuple(symbol for symbol, _ in itertools.groupby(path) if symbol != blank)
        sums[text] += probabilities[range(frames), path].prod()
    return sums


def test_repeats_merge_unless_a_blank_parts_them():
    assert collapsed(np.array([1, 1, 0, 1, 2, 2, 0]), blank=0).tolist() == [1, 1, 2]


@pytest.mark.parametrize("blank", [0, 2])
def test_a_texts_likelihood_is_the_sum_over_its_alignments(blank):
    models = np.random.default_rng(blank).dirichlet(np.ones(3), size=(2, 5))
    sums = [summed_over_paths(model, blank) for model in models]
    found = log_likelihoods(models, [np.array(text, int) for text in sums[0]], blank)
    np.testing.assert_allclose(np.exp(found), [[one[text] for text in sums[0]] for one in sums], rtol=1e-9)


def test_texts_are_drawn_as_often_as_they_are_likely():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), size=3)
    counts = Counter(tuple(text.tolist()) for text in drawn_texts(probabilities, 0, 4000))
    for text, probability in summed_over_paths(probabilities, 0).items():
        assert counts[text] / 4000 == pytest.approx(probability, abs=0.03)
