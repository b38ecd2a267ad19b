"""The few figures that stand under a report's verdict."""

from typing import NamedTuple

from quantkit.evaluation.measures import SIGNAL
from quantkit.report.findings import Device, Findings
from quantkit.report.wording import interval_text, latency_text, size_text
from quantkit.results.comparison import Comparison, Measure, Metric

# Sizes and times within this factor are called the same.
_ALIKE = 1.05


class Card(NamedTuple):
    title: str
    value: str
    note: str


def _times(before: float, after: float, less: str, more: str) -> str:
    ratio = before / after if before and after else 1.0
    if 1 / _ALIKE < ratio < _ALIKE:
        return "about the same as"
    return f"{max(ratio, 1 / ratio):.1f}\N{MULTIPLICATION SIGN} {less if ratio > 1 else more} than"


def _size_card(before: int, after: int) -> Card:
    return Card("Size", size_text(after), f"{_times(before, after, 'smaller', 'larger')} {size_text(before)}")


def _speed_card(comparison: Comparison) -> Card:
    if speed := comparison.quantized_tokens_per_second:
        return Card("Tokens a second", f"{speed:.1f}", "on one thread")
    before, after = comparison.float_latency_ms, comparison.quantized_latency_ms
    return Card("Latency", latency_text(after), f"{_times(before, after, 'faster', 'slower')} {latency_text(before)}")


def cards_of(findings: Findings) -> list[Card]:
    comparison = findings.comparison
    if findings.device:
        before = findings.model.float_bytes if findings.model else comparison.float_bytes if comparison else 0
        return [*_device_cards(findings.device, before), *(_accuracy_cards(findings, comparison) if comparison else [])]
    if comparison is None:
        return [_size_card(findings.model.float_bytes, findings.model.size_bytes)] if findings.model else []
    size = _size_card(comparison.float_bytes, comparison.quantized_bytes)
    return [*_accuracy_cards(findings, comparison), size, _speed_card(comparison)]


def _device_cards(device: Device, float_bytes: int) -> list[Card]:
    """This computer's latency says nothing of a microcontroller, so the only time is Vela's."""
    if device.arena_bytes:
        kind = "Micro's arena, partly estimated" if device.arena_estimated else "Micro's arena"
        ram = Card("RAM", size_text(device.arena_bytes), _against(device.arena_bytes, device.max_ram) or kind)
    else:
        live = device.footprint.peak.live_bytes if device.footprint.peak else 0
        ram = Card("RAM, activations alone", size_text(live), "the arena was not measured")
    size = _size_card(float_bytes, device.file_bytes)
    title = "Flash, after Vela" if device.vela else "Flash"
    cards = [ram, Card(title, size.value, _against(device.file_bytes, device.max_size) or size.note)]
    if device.vela and device.vela.cycles:
        note = f"Vela's estimate, at {device.vela.clock_mhz:g} MHz"
        cards.append(Card("Time on the NPU", latency_text(device.vela.milliseconds), note))
    return cards


def _against(count: int, budget: int | None) -> str:
    return f"{'within' if count <= budget else 'OVER'} the budget of {size_text(budget)}" if budget else ""


def _accuracy_cards(findings: Findings, comparison: Comparison) -> list[Card]:
    checks = findings.tuned.checks if findings.tuned else ()
    searched = [_metric_card(check.metric) for check in checks if check.metric]
    return [*(searched or _task_cards(comparison))[:1], _measure_card(comparison._decisive, comparison)]


def _measure_card(measure: Measure, comparison: Comparison) -> Card:
    """The figure that the verdict went by."""
    title = measure.title
    if measure.task == SIGNAL:
        has_parts = any(output.parts for output in comparison.outputs)
        title = "Signal to noise" + (", worst part" if has_parts else ", worst output" * (len(comparison.outputs) > 1))
    note = "too few samples for an interval" if measure.low is None else f"95%: {interval_text(measure)}"
    return Card(title, measure.value_text(measure.value), note)


def _metric_card(metric: Metric) -> Card:
    note = "against float" if metric.float_value is None else f"float: {metric.value_text(metric.float_value)}"
    return Card(metric.title, metric.value_text(metric.quantized_value), note)


def _task_cards(comparison: Comparison) -> list[Card]:
    """The most telling first."""
    cards = [_metric_card(metric) for metric in comparison.metrics if metric.float_value is not None]
    if comparison.quantized_perplexity is not None:
        before, after = comparison.float_perplexity, comparison.quantized_perplexity
        cards.append(Card("Perplexity", f"{after:.2f}", f"float: {before:.2f}"))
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
