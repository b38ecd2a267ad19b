"""The one check: whether a model meets its budgets, and what the verdict on it is. Every verb and the report ask it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from quantkit.errors import Notice, QuantkitError, listed
from quantkit.evaluation.budget import DEVICE_LIMITS, NEEDS_LABELS, Budget, room_of
from quantkit.evaluation.judges.judge import Evidence
from quantkit.evaluation.sentences import closeness_sentence, task_sentences
from quantkit.kernels.intervals import MIN_SAMPLES_TO_TELL
from quantkit.results.comparison import Check, Comparison, Metric
from quantkit.spelling import spelled

# An interval that allows a larger drop than this, in points, has not shown that accuracy is kept.
_SMALL_DROP = 2.0
_FAR = "The quantized model is far from the float model"
_HEADLINES = {
    "close": "The answers stay close to the float model's",
    "noisy": "The answers follow the float model's, with some noise",
    "unsure": "No verdict: the samples are too few to rule out damage",
}


def check_budgets(budget: Budget, evidence: Evidence, in_sample: bool = False) -> tuple[Check, ...]:
    """One for each budget. Figures are `in_sample` if the model was calibrated on the samples, and never sure then."""
    checks = []
    for check in _figures(budget, evidence):
        enough = _has_interval(check, evidence) and not in_sample
        is_sure = check.budget in DEVICE_LIMITS or (enough and room_of(check) >= check.margin)
        objection = _objection(check, evidence)
        verdict = "missed" if objection or room_of(check) < 0 else "met" if is_sure else "unsure"
        checks.append(replace(check, verdict=verdict, objection=objection))
    return tuple(checks)


def _has_interval(check: Check, evidence: Evidence) -> bool:
    if check.metric:
        return check.metric.samples >= MIN_SAMPLES_TO_TELL
    losses = evidence.errors.by_sqnr if check.budget == "min_sqnr" else evidence.errors.by_task
    return losses.low_db is not None


def _figures(budget: Budget, evidence: Evidence) -> Iterator[Check]:
    """Each budget's value and margin, with no verdict yet."""
    errors = evidence.errors
    if budget.min_sqnr is not None:
        worst = errors.parts.title(errors.by_sqnr.worst)
        yield replace(_unjudged("min_sqnr", budget.min_sqnr, errors.sqnr_db, errors.by_sqnr.margin_db), worst=worst)
    if budget.max_kl is not None:
        losses = errors.by_task
        divergence, most = (float(means[losses.worst]) for means in (losses.means, losses.bounds[1]))
        yield _unjudged("max_kl", budget.max_kl, divergence, most - divergence)
    if budget.max_drop is not None:
        metric = evidence.scores.main if evidence.scores else None
        if metric is None:
            raise QuantkitError(NEEDS_LABELS)
        drop, _, most = drop_of(metric)
        yield replace(_unjudged("max_drop", budget.max_drop, drop, most - drop), metric=metric)
    if budget.max_ram is not None and evidence.ram_bytes is not None:
        yield Check(budget="max_ram", limit=budget.max_ram, value=evidence.ram_bytes, margin=0, verdict="")
    if budget.max_size is not None:
        yield Check(budget="max_size", limit=budget.max_size, value=evidence.size_bytes, margin=0, verdict="")


def _unjudged(budget: str, limit: float, value: float, margin: float) -> Check:
    return Check(budget=budget, limit=float(limit), value=value, margin=margin, verdict="")


def _objection(check: Check, evidence: Evidence) -> str:
    """Whatever its figure, no budget is met by a damaged model, or on figures that prove nothing."""
    if evidence.damage:
        return f"The model is damaged, since {listed(evidence.damage, 3)}."
    # A size is a fact, whatever the samples.
    no_grounds = [] if check.budget in DEVICE_LIMITS else list(evidence.no_grounds)
    if check.metric and check.metric.float_at_chance:
        no_grounds.append("the float model is no better than chance on the labels")
    return f"The figures prove nothing, since {listed(no_grounds)}." if no_grounds else ""


def drop_of(metric: Metric) -> tuple[float, float, float]:
    """The change for the worse in the metric's own units, and the least and the most that its interval allows."""
    if metric.higher_is_better:
        return 0.0 - metric.change, -metric.high, -metric.low
    return metric.change, metric.low, metric.high


@dataclass(frozen=True)
class Verdict:
    tone: Literal["good", "fair", "bad"]
    headline: str
    detail: str


def verdict_of(
    comparison: Comparison | None, warnings: Sequence[Notice], checks: Sequence[Check] = (), summary: str = ""
) -> Verdict:
    """`checks` and `summary` are a search's, which decide if there was one. With a warning it is never good."""
    if comparison is None:
        return Verdict(
            "fair", "Accuracy was not checked", spelled("There were no samples. Run `quantkit compare` with some.")
        )
    verdicts = {check.verdict for check in checks}
    if "missed" in verdicts or comparison.missed:
        headline = _FAR if comparison._fails_without_budget and not checks else "The budget was missed"
        return Verdict("bad", headline, summary or " ".join(comparison.missed))
    if "unsure" in verdicts:
        return Verdict("fair", "Within the budget, but on too few samples to be sure", summary)
    verdict = Verdict("good", "The budget is met", summary) if checks else _by_figures(comparison)
    if verdict.tone == "good" and warnings:
        return Verdict("fair", f"{verdict.headline}, with warnings", verdict.detail)
    return verdict


def _by_figures(comparison: Comparison) -> Verdict:
    closeness = closeness_sentence(comparison)
    detail = next(iter(task_sentences(comparison)), closeness)
    by_labels = None if comparison.float_at_chance else _by_labels(comparison, detail)
    if by_labels and by_labels.tone == "bad":
        return by_labels
    if comparison.far:
        return Verdict("bad", _FAR, "The warnings below give the cause.")
    if not comparison.held_out:
        reason = "The same samples set the ranges and the figures."
        return Verdict("fair", "No verdict: nothing was held out", reason)
    if comparison.float_at_chance:
        return Verdict("fair", "No verdict: the float model is no better than chance", closeness)
    if by_labels and comparison.samples >= MIN_SAMPLES_TO_TELL:
        return by_labels
    return Verdict("good" if comparison.verdict == "close" else "fair", _HEADLINES[comparison.verdict], detail)


def _by_labels(comparison: Comparison, detail: str) -> Verdict | None:
    if metric := next((metric for metric in comparison.metrics if metric.float_value is not None), None):
        if metric.unit == "%":
            return _of_drop(metric.title, drop_of(metric), "points", detail, metric.higher_is_better)
        # A metric with units of its own is judged as a share of the float model's figure.
        percent = 100 / (abs(metric.float_value or 0) or abs(metric.quantized_value) or 1)
        return _of_drop(metric.title, [percent * amount for amount in drop_of(metric)], "percent", detail, False)
    if change := comparison.top1_change:
        return _of_drop("Top-1 accuracy", (-change.points, -change.high, -change.low), "points", detail, True)
    return None


def _of_drop(title: str, drops: Sequence[float], unit: str, detail: str, falls: bool) -> Verdict:
    drop, least, most = drops
    if least > 0:
        way = "fell" if falls else "got worse"
        return Verdict("bad" if drop > _SMALL_DROP else "fair", f"{title} {way} by {drop:.2f} {unit}", detail)
    if most <= _SMALL_DROP:
        return Verdict("good", "No measurable loss of accuracy", detail)
    return Verdict("fair", f"No clear loss of accuracy, but up to {most:.1f} {unit} is possible", detail)
