"""One score and one measure for all rows, out of the many figures of their comparisons."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from quantkit.evaluation.scoring import TOP1
from quantkit.results.comparison import Comparison, Measure, Metric


def score_of(comparison: Comparison) -> Metric | None:
    """What `--max-drop` is about: the first metric that has labels, or else top-1, or else any that was asked for."""
    checked = [check.metric for check in comparison.checks if check.metric]
    labelled = [metric for metric in comparison.metrics if metric.float_value is not None]
    return next(iter([*checked, *labelled, *_top1(comparison), *comparison.metrics]), None)


def _top1(comparison: Comparison) -> list[Metric]:
    change = comparison.top1_change
    if change is None or comparison.quantized_top1 is None:
        return []
    metric = Metric(TOP1, "", comparison.float_top1, comparison.quantized_top1, "Top-1", "%")
    figures = replace(metric, change=change.points, low=change.low, high=change.high, samples=comparison.samples)
    return [replace(figures, float_at_chance=comparison.float_at_chance)]


def unchanged(score: Metric) -> Metric | None:
    """The float model's own row. Without labels it has no score."""
    if score.float_value is None:
        return None
    return replace(score, quantized_value=score.float_value, change=0.0, low=0.0, high=0.0)


def common_measures(comparisons: Sequence[Comparison]) -> list[Measure]:
    """Each one's figure by the measure that decides most of their verdicts, so that a column holds one thing."""
    by_name = [{(one.name, one.output): one for one in (*each.measures, each._decisive)} for each in comparisons]
    votes = Counter((each._decisive.name, each._decisive.output) for each in comparisons)
    others = (key for own in by_name for key in own)
    for key in (*(key for key, _ in votes.most_common()), *others):
        if all(key in own for own in by_name):
            return [own[key] for own in by_name]
    # Plain signals have only the SQNR of their worst output.
    return [each._decisive for each in comparisons]
