"""Ranking from cached activations gives what running the whole model does."""

from functools import partial

import numpy as np
import pytest

from quantkit.diagnosis import attribution, tails
from quantkit.diagnosis.fake_quantization import Rounding
from quantkit.runtime.runner import Runner
from tests import stages
from tests.builder import Net, normal


def test_with_a_skip_connection_and_an_output_from_the_middle(monkeypatch):
    net = Net()
    chain = [net.dense(net.input([1, 16]), 16)]
    for _ in range(10):
        chain.append(net.dense(chain[-1], 16))
    model = net.build(chain[3], net("ADD", chain[-1], chain[0]))
    made = []
    from_inside = attribution.Evaluator.from_inside
    monkeypatch.setattr(attribution.Evaluator, "from_inside", lambda *given: made.append(1) or from_inside(*given))
    with Runner(jobs=1) as runner:
        start = stages.calibrated(model, normal(48, 16), runner)
        grids = stages.rounded_to_nearest(start).plan.written
        sources = [partial(list, [Rounding(key, grid)]) for key, grid in grids.items()]

        def effects():
            return np.array([one.ratios for one in attribution.attribute(start.evaluator, start.model, sources, 100)])

        whole = effects()
        assert not made
        monkeypatch.setattr(tails, "_MIN_WORK", 0)
        assert effects() == pytest.approx(whole, rel=0.01, abs=1e-12) and len(made) >= 5
    assert (whole > 1e-6).sum() > 10
