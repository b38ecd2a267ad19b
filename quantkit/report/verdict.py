"""The top of a report: one judgement, and the figures behind it."""

from dataclasses import dataclass
from typing import Literal

from quantkit.evaluation.measure import is_far
from quantkit.report.findings import Findings
from quantkit.report.wording import change_sentence, latency_text, metric_text, metric_title, size_text
from quantkit.results.comparison import Comparison
from quantkit.results.tuning import TunedModel

Tone = Literal["good", "fair", "bad"]
_CLOSE_DB = 25.0
# An interval that allows a larger drop than this, in points, has not shown that accuracy is kept.
_SMALL_DROP = 2.0
_ALIKE = 1.05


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
    change = comparison.top1_change
    worst = "The worst output" if len(comparison.outputs) > 1 else "The output"
    detail = (
        change_sentence(change) if change else f"{worst} is at {comparison.sqnr_db:.1f} dB against the float model."
    )
    if comparison.missed:
        return Verdict("bad", "The budget was missed", " ".join(comparison.missed))
    if change and change.high < 0:
        tone: Tone = "bad" if -change.points > _SMALL_DROP else "fair"
        return Verdict(tone, f"Top-1 accuracy fell by {-change.points:.2f} points", detail)
    if any(map(is_far, comparison.outputs)):
        return Verdict("bad", "The quantized model is far from the float model", detail)
    if change and -change.low <= _SMALL_DROP:
        return Verdict("good", "No measurable loss of accuracy", detail)
    if change:
        return Verdict("fair", f"No clear loss of accuracy, but up to {-change.low:.1f} points is possible", detail)
    if comparison.sqnr_db >= _CLOSE_DB:
        return Verdict("good", "The outputs stay close to the float model's", detail)
    return Verdict("fair", "The outputs follow the float model's, with some noise", detail)


def _times(before: float, after: float, less: str, more: str) -> str:
    ratio = before / after if before and after else 1.0
    if 1 / _ALIKE < ratio < _ALIKE:
        return "about the same as"
    return f"{max(ratio, 1 / ratio):.1f}\N{MULTIPLICATION SIGN} {less if ratio > 1 else more} than"


def _size_card(before: int, after: int) -> Card:
    return Card("Size", size_text(after), f"{_times(before, after, 'smaller', 'larger')} {size_text(before)}")


def cards_of(findings: Findings) -> list[Card]:
    comparison, model = findings.comparison, findings.model
    if comparison is None:
        return [_size_card(model.float_bytes, model.size_bytes)] if model else []
    before, after = comparison.float_latency_ms, comparison.quantized_latency_ms
    worst = ", worst output" if len(comparison.outputs) > 1 else ""
    return [
        *_task_cards(comparison)[:1],
        Card(f"Signal to noise{worst}", f"{comparison.sqnr_db:.1f} dB", "6 dB is one bit"),
        _size_card(comparison.float_bytes, comparison.quantized_bytes),
        Card("Latency", latency_text(after), f"{_times(before, after, 'faster', 'slower')} {latency_text(before)}"),
    ]


def _task_cards(comparison: Comparison) -> list[Card]:
    """The most telling first."""
    cards = []
    if comparison.quantized_top1 is not None:
        cards.append(Card("Top-1", f"{comparison.quantized_top1:.2f}%", f"float: {comparison.float_top1:.2f}%"))
    for metric in sorted(comparison.metrics, key=lambda metric: metric.float_value is None):
        note = "against float" if metric.float_value is None else f"float: {metric_text(metric, metric.float_value)}"
        cards.append(Card(metric_title(metric), metric_text(metric, metric.quantized_value), note))
    if comparison.top1_agreement is not None:
        cards.append(Card("Top-1 agreement", f"{comparison.top1_agreement:.2f}%", "same class as the float model"))
    return cards
