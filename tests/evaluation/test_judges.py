"""A file in the folder of judges is all that a new way to judge answers takes."""

import sys

import numpy as np
import pytest

import quantkit
from quantkit.evaluation import judges
from tests.builder import Net, normal, run

BY_ANGLE = """
import numpy as np

from quantkit.evaluation.closeness import task_figures
from quantkit.evaluation.judges.judge import Evidence, Judge
from quantkit.evaluation.measures import Answer, Gauge
from quantkit.evaluation.output_parts import OutputParts

ANGLE = Gauge(name="angle", title="Loss of direction", damaged=0.01)


def tally(expected, actual):
    ((wanted,),), ((got,),) = expected, actual
    return [(1 - float((wanted * got).sum() / np.linalg.norm(wanted) / np.linalg.norm(got)), 1)]


def directions(evaluator):
    parts = OutputParts(evaluator.reference.entries)
    own = Answer(task="angles", entry=0, places=(0,), output="y", parts=frozenset([0]), gauges=(ANGLE,), tally=tally)
    parts.answers = [own]
    return parts


def examine(evaluator, candidate, question):
    evaluation = evaluator.evaluate(candidate)
    errors = evaluation.errors
    figures = {"outputs": (), "sqnr_db": errors.sqnr_db, **task_figures(errors.by_task, False, errors.by_sqnr.low_db)}
    return Evidence(errors=errors, size_bytes=evaluation.size_bytes, room_db=errors.by_task.db, figures=figures)


JUDGE = Judge(
    suits=lambda program: program.entries[0].outputs[0].shape == (1, 7),
    specificity=1,
    parts=lambda graph, task, trusts_labels: directions,
    examine=examine,
    budgets=frozenset(["min_sqnr"]),
    other_budgets="Directions have no classes.",
)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "by_angle.py").write_text(BY_ANGLE)
    monkeypatch.setattr(judges, "__path__", [*judges.__path__, str(tmp_path)])
    net = Net()
    yield net.build(net.dense(net.input([1, 16]), 7))
    del sys.modules[f"{judges.__name__}.by_angle"]


def test_every_verb_and_the_report_go_by_it(model):
    data = normal(64, 16)
    result = quantkit.quantize(model, data, jobs=1)
    assert "Loss of direction" in result._repr_html_()
    comparison = quantkit.compare(model, result, data, min_sqnr=90, jobs=1)
    first, second = (run(content, data)[0].reshape(64, 7) for content in (model, result.to_bytes()))
    cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    assert comparison.measures[0].value == pytest.approx((1 - cosines).mean(), rel=0.02)
    assert comparison.missed
    assert quantkit.tune(model, data, min_sqnr=comparison.sqnr_db + 3, effort="fast", jobs=1).raised
    with pytest.raises(quantkit.QuantkitError, match="no classes"):
        quantkit.compare(model, result, data, max_drop=1, jobs=1)
