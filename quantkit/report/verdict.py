"""The top of a report: one judgement, and the figures behind it."""

from dataclasses import dataclass
from typing import Literal

from quantkit.evaluation.budget import drop_of
from quantkit.language.divergence import CLOSE_KL, FAR_KL
from quantkit.report.findings import Findings
from quantkit.report.wording import labelled_metric, latency_text, size_text, task_sentences
from quantkit.results.comparison import Comparison, Metric
from quantkit.results.tuning import TunedModel

Tone = Literal["good", "fair", "bad"]
# Above this, the noise is a twentieth of the signal, and it seldom shows in the score of a task.
_CLOSE_DB = 25.0
# An interval that allows a larger drop than this, in points, has not shown that accuracy is kept.
_SMALL_DROP = 2.0
# Sizes and times within this factor are called the same.
_ALIKE = 1.05
_AT_CHANCE = "No verdict: the float model is no better than chance"


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    detail: str


@dataclass(frozen=True)
class Card:
    title: str
    value: str
    note: str


def verdict_of(findings: Findings) -> Verdict:
    """It is never good while there is a warning."""
    if findings.comparison is None:
        return Verdict("fair", "Accuracy was not checked", "There were no samples. Run `quantkit compare` with some.")
    verdict = _searched(findings.tuned) if findings.tuned else _measured(findings.comparison)
    if verdict.tone == "good" and findings.warnings:
        return Verdict("fair", f"{verdict.headline}, with warnings", verdict.detail)
    return verdict


def _searched(tuned: TunedModel) -> Verdict:
    if not tuned.met:
        return Verdict("bad", "The budget was missed", tuned.summary)
    if any(check.verdict == "unsure" for check in tuned.checks):
        return Verdict("fair", "Within the budget, but on too few samples to be sure", tuned.summary)
    return Verdict("good", "The budget is met", tuned.summary)


def _measured(comparison: Comparison) -> Verdict:
    if comparison.missed:
        return Verdict("bad", "The budget was missed", " ".join(comparison.missed))
    if comparison.kl is not None:
        return _of_decoder(comparison.kl)
    closeness = f"{comparison.worst} is at {comparison.sqnr_db:.1f} dB against the float model."
    detail = next(iter(task_sentences(comparison)), closeness)
    by_labels = None if comparison.float_at_chance else _by_labels(comparison, detail)
    if by_labels and by_labels.tone == "bad":
        return by_labels
    if comparison.far:
        return Verdict("bad", "The quantized model is far from the float model", "The warnings below give the cause.")
    if not comparison.held_out:
        return Verdict(
            "fair", "No verdict: nothing was held out", "The same few samples set the ranges and the figures."
        )
    if comparison.float_at_chance:
        return Verdict("fair", _AT_CHANCE, closeness)
    if by_labels:
        return by_labels
    if comparison.sqnr_db >= _CLOSE_DB:
        return Verdict("good", "The outputs stay close to the float model's", detail)
    return Verdict("fair", "The outputs follow the float model's, with some noise", detail)


def _by_labels(comparison: Comparison, detail: str) -> Verdict | None:
    if metric := labelled_metric(comparison):
        return _of_drop(metric.title, *_drop_in_points(metric), detail)
    if change := comparison.top1_change:
        return _of_drop("Top-1 accuracy", (-change.points, -change.high, -change.low), "points", detail)
    return None


def _drop_in_points(metric: Metric) -> tuple[tuple[float, float, float], str]:
    """The drop and its interval. A metric with units of its own is judged as a share of the float model's figure."""
    drop, least, most = drop_of(metric)
    if metric.unit == "%":
        return (drop, least, most), "points"
    factor = 100 / (abs(metric.float_value or 0) or abs(metric.quantized_value) or 1)
    return (drop * factor, least * factor, most * factor), "percent"


def _of_drop(title: str, drops: tuple[float, float, float], unit: str, detail: str) -> Verdict:
    drop, least, most = drops
    if least > 0:
        way = "fell" if unit == "points" else "got worse"
        return Verdict("bad" if drop > _SMALL_DROP else "fair", f"{title} {way} by {drop:.2f} {unit}", detail)
    if most <= _SMALL_DROP:
        return Verdict("good", "No measurable loss of accuracy", detail)
    return Verdict("fair", f"No clear loss of accuracy, but up to {most:.1f} {unit} is possible", detail)


def _of_decoder(kl: float) -> Verdict:
    detail = f"The KL divergence of the next token is {kl:.3f}."
    if kl > FAR_KL:
        return Verdict("bad", "The quantized model is far from the float model", detail)
    if kl <= CLOSE_KL:
        return Verdict("good", "The next token stays close to the float model's", detail)
    return Verdict("fair", "The next token follows the float model's, with some loss", detail)


def _times(before: float, after: float, less: str, more: str) -> str:
    ratio = before / after if before and after else 1.0
    if 1 / _ALIKE < ratio < _ALIKE:
        return "about the same as"
    return f"{max(ratio, 1 / ratio):.1f}\N{MULTIPLICATION SIGN} {less if ratio > 1 else more} than"


def _size_card(before: int, after: int) -> Card:
    return Card("Size", size_text(after), f"{_times(before, after, 'smaller', 'larger')} {size_text(before)}")


def _latency_card(before: float, after: float) -> Card:
    return Card("Latency", latency_text(after), f"{_times(before, after, 'faster', 'slower')} {latency_text(before)}")


def cards_of(findings: Findings) -> list[Card]:
    """The few figures that stand under the verdict."""
    comparison = findings.comparison
    if comparison is None:
        return [_size_card(findings.model.float_bytes, findings.model.size_bytes)] if findings.model else []
    size = _size_card(comparison.float_bytes, comparison.quantized_bytes)
    if comparison.kl is not None:
        return [
            Card("KL divergence", f"{comparison.kl:.3f}", "of the next token"),
            Card("Perplexity", f"{comparison.quantized_perplexity:.2f}", f"float: {comparison.float_perplexity:.2f}"),
            size,
            Card("Tokens a second", f"{comparison.quantized_tokens_per_second:.1f}", "on one thread"),
        ]
    title = "Signal to noise"
    if any(output.parts for output in comparison.outputs):
        title += ", worst part"
    elif len(comparison.outputs) > 1:
        title += ", worst output"
    checks = findings.tuned.checks if findings.tuned else ()
    searched = [_metric_card(check.metric) for check in checks if check.metric]
    return [
        *(searched or _task_cards(comparison))[:1],
        Card(title, f"{comparison.sqnr_db:.1f} dB", "6 dB is one bit"),
        size,
        _latency_card(comparison.float_latency_ms, comparison.quantized_latency_ms),
    ]


def _metric_card(metric: Metric) -> Card:
    note = "against float" if metric.float_value is None else f"float: {metric.value_text(metric.float_value)}"
    return Card(metric.title, metric.value_text(metric.quantized_value), note)


def _task_cards(comparison: Comparison) -> list[Card]:
    """The most telling first."""
    cards = [_metric_card(metric) for metric in comparison.metrics if metric.float_value is not None]
    if comparison.quantized_top1 is not None:
        cards.append(Card("Top-1", f"{comparison.quantized_top1:.2f}%", f"float: {comparison.float_top1:.2f}%"))
    cards += [_metric_card(metric) for metric in comparison.metrics if metric.float_value is None]
    if (found := comparison.detections) and found.matched is not None:
        cards.append(
            Card("Detections matched", f"{found.matched:.1f}%", f"of the float model's {found.float_detections}")
        )
    if comparison.top1_agreement is not None:
        cards.append(Card("Top-1 agreement", f"{comparison.top1_agreement:.2f}%", "same class as the float model"))
    return cards
