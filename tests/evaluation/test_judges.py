"""A file in the folder of judges is all that a new way to judge answers takes."""

import sys

import numpy as np
import pytest

import quantkit
from quantkit.evaluation import judges
from tests.builder import Net, normal, run

BY_ANGLE = """
import numpy as np

from quantkit.evaluation.output_parts import OutputParts
from quantkit.evaluation.judges.judge import Evidence, Judge
from quantkit.kernels.measures import ErrorSums
from quantkit.results.comparison import Card, Closeness


def distance(expected, actual):
    cosine = (expected * actual).sum() / np.linalg.norm(expected) / np.linalg.norm(actual)
    return ErrorSums(1, 1 - float(cosine), 1)


def examine(evaluator, candidate, question):
    evaluation = evaluator.evaluate(candidate)
    errors = evaluation.errors
    closeness = Closeness(True, "The directions are kept", "", Card("Angle", "small", ""))
    figures = {"outputs": (), "sqnr_db": errors.sqnr_db, "_closeness": closeness}
    return Evidence(errors=errors, size_bytes=evaluation.size_bytes, room_db=errors.sqnr_db, figures=figures)


JUDGE = Judge(
    suits=lambda program: program.entries[0].outputs[0].shape == (1, 7),
    specificity=1,
    parts=lambda graph: lambda evaluator: OutputParts(evaluator.reference.entries, losses={(0, 0): distance}),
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
    assert "The directions are kept" in result._repr_html_()
    comparison = quantkit.compare(model, result, data, min_sqnr=90, jobs=1)
    first, second = (run(content, data)[0].reshape(64, 7) for content in (model, result.to_bytes()))
    cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    assert comparison.sqnr_db == pytest.approx(-10 * np.log10((1 - cosines).mean()), abs=0.1)
    assert comparison.missed
    assert quantkit.tune(model, data, min_sqnr=comparison.sqnr_db + 3, effort="fast", jobs=1).raised
    with pytest.raises(quantkit.QuantkitError, match="no classes"):
        quantkit.compare(model, result, data, max_drop=1, jobs=1)
