"""A comparison's figures as text, so that the terminal, the report and a notebook say the same."""

from quantkit.kernels.intervals import MIN_SAMPLES_TO_TELL, share_bounds
from quantkit.results.comparison import Comparison, Measure, Metric, OutputError, PartError

OUTPUT_HEADERS = ("Output", "SQNR (dB)", "At least", "Cosine", "Largest error")
FIGURE_HEADERS = ("", "Float", "Quantized", "95% interval")
_TOO_FEW = "too few"


def size_text(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def figure_text(value: float | None, form: str = ".1f", unit: str = "") -> str:
    return "" if value is None else f"{value:{form}}{unit}"


def latency_text(milliseconds: float) -> str:
    """It is empty for a model that was not timed."""
    if not milliseconds:
        return ""
    decimals = 3 if milliseconds < 1 else 2 if milliseconds < 100 else 0
    return f"{milliseconds:.{decimals}f} ms"


def output_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """A row for each output, and under it one for each of its parts."""
    rows: list[tuple[str, ...]] = []
    for output in comparison.outputs:
        if output.holds and not output.judged:
            rows.append((f"{output.name} ({output.holds})", "", "", "", ""))
        else:
            # An embedding's cosine is among the figures, as a mean over its vectors.
            has_own = any(one.name == "cosine" and one.output == output.name for one in comparison.measures)
            cosine = "" if has_own else f"{output.cosine:.5f}"
            rows.append((_output_title(output), *_sqnr_cells(output), cosine, f"{output.max_error:.4g}"))
        rows += [(_part_title(output, part), *_sqnr_cells(part), "", "") for part in output.parts]
    return rows


def _sqnr_cells(figures: OutputError | PartError) -> tuple[str, str]:
    if not figures.judged:
        return "", ""
    return f"{figures.sqnr_db:.1f}", figure_text(figures.sqnr_low_db) or _TOO_FEW


def _output_title(output: OutputError) -> str:
    if output.identical is not None:
        return f"{output.name} ({output.identical:.2f}% identical)"
    return f"{output.name} ({output.holds})" if output.holds else output.name


def _part_title(output: OutputError, part: PartError) -> str:
    index = part.name.removeprefix(output.name)
    notes = [part.holds] if part.holds else []
    if not part.judged:
        notes.append("not judged alone")
    return f"  {index} ({', '.join(notes)})" if notes else f"  {index}"


_Row = tuple[str, str, str, str]


def _pair_rows(comparison: Comparison) -> list[_Row]:
    """The figures that the comparison has, among those that only some models give."""
    speeds = (comparison.float_tokens_per_second, comparison.quantized_tokens_per_second)
    figures = [
        ("Perplexity", ".2f", "", comparison.float_perplexity, comparison.quantized_perplexity),
        ("Tokens a second, 1 thread", ".1f", "", *speeds),
        ("Top-1", ".2f", "%", comparison.float_top1, comparison.quantized_top1),
        ("Top-5", ".2f", "%", comparison.float_top5, comparison.quantized_top5),
    ]
    rows = [
        (title, figure_text(before, form, unit), figure_text(after, form, unit), "")
        for title, form, unit, before, after in figures
        if after is not None
    ]
    if comparison.top1_agreement is not None:
        rows.append(_share_row("Top-1 agreement", comparison.top1_agreement, comparison.samples))
    if comparison.kl_p99 is not None:
        rows.append(("KL divergence, 99th percentile", "", f"{comparison.kl_p99:.3g}", ""))
    if comparison.worst_step_kl is not None:
        title = f"KL divergence at position {comparison.worst_step}, the worst"
        rows.append((title, "", f"{comparison.worst_step_kl:.3g}", ""))
        rows.append(("Texts that stop early or repeat", "", f"{comparison.stopped_early}, {comparison.repeating}", ""))
    if comparison.long_kl is not None:
        rows.append((f"KL divergence after {comparison.long_tokens} tokens", "", f"{comparison.long_kl:.3g}", ""))
    if comparison.same_tokens is not None:
        same = f"{comparison.same_tokens:.0f} of {comparison.answer_tokens:.0f} tokens"
        rows.append(("Own answers stay the same for", "", same, ""))
    if (found := comparison.detections) and found.matched is not None:
        # The detections of one photo share its fate, so they count as no more than one trial.
        rows.append(_share_row("Detections matched", found.matched, min(found.float_detections, comparison.samples)))
    return rows


def _share_row(title: str, percent: float, count: int) -> _Row:
    interval = "{:.2f}% to {:.2f}%".format(*share_bounds(percent, count))
    return title, "", f"{percent:.2f}%", interval if count >= MIN_SAMPLES_TO_TELL else _TOO_FEW


def interval_text(measure: Measure) -> str:
    if measure.low is None or measure.high is None:
        return _TOO_FEW
    return f"{measure.value_text(measure.low)} to {measure.value_text(measure.high)}"


def _measure_row(measure: Measure, names_output: bool) -> _Row:
    title = f"{measure.title}, in {measure.output}" if names_output else measure.title
    return title, "", measure.value_text(measure.value), interval_text(measure)


def _metric_row(metric: Metric, names_output: bool) -> _Row:
    title = f"{metric.title} of {metric.output}" if names_output and metric.output else metric.title
    if metric.output:
        title += f", against {'float' if metric.float_value is None else 'labels'}"
    before = metric.quantized_value - metric.change
    ends = [before + end for end in (metric.low, metric.high)]
    # No error can be negative.
    interval = " to ".join(metric.value_text(end if metric.higher_is_better else max(end, 0)) for end in ends)
    return title, metric.value_text(metric.float_value), metric.value_text(metric.quantized_value), interval


def figure_rows(comparison: Comparison) -> list[_Row]:
    """Each is a title, the float model's figure, the quantized model's, and the interval of that."""
    names_output = len(comparison.outputs) > 1 and not comparison.detections
    asked = {(metric.name, metric.output) for metric in comparison.metrics}
    measures = [measure for measure in comparison.measures if (measure.name, measure.output) not in asked]
    timed = {f"Latency of {one.signature}": (one.float_ms, one.quantized_ms) for one in comparison.latencies}
    timed = timed or {"Latency": (comparison.float_latency_ms, comparison.quantized_latency_ms)}
    return [
        *(_metric_row(metric, names_output) for metric in comparison.metrics),
        *(_measure_row(measure, names_output) for measure in measures),
        *_pair_rows(comparison),
        ("Size", size_text(comparison.float_bytes), size_text(comparison.quantized_bytes), ""),
        *([("Arena", "", size_text(comparison.arena_bytes), "")] if comparison.arena_bytes else []),
        *((f"{title}, 1 thread", latency_text(old), latency_text(new), "") for title, (old, new) in timed.items()),
    ]
