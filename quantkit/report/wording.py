"""A comparison's figures as text, so that the terminal, the report and a notebook say the same."""

from quantkit.results.comparison import Comparison, Metric, OutputError, PartError

OUTPUT_HEADERS = ("Output", "SQNR (dB)", "Cosine", "Largest error")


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


def output_rows(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """A row for each output, and under it one for each of its parts."""
    rows = []
    for output in comparison.outputs:
        if output.holds and not output.judged:
            rows.append((f"{output.name} ({output.holds})", "", "", ""))
        else:
            rows.append(
                (_output_title(output), f"{output.sqnr_db:.1f}", f"{output.cosine:.5f}", f"{output.max_error:.4g}")
            )
        rows += [
            (_part_title(output, part), f"{part.sqnr_db:.1f}" if part.judged else "", "", "") for part in output.parts
        ]
    return rows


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


def _pair_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """The figures that the comparison has, among those that only some models give."""
    figures = [
        (f"KL divergence, {comparison.tokens} tokens", ".4f", "", None, comparison.kl),
        ("Perplexity", ".2f", "", comparison.float_perplexity, comparison.quantized_perplexity),
        (
            "Tokens a second, 1 thread",
            ".1f",
            "",
            comparison.float_tokens_per_second,
            comparison.quantized_tokens_per_second,
        ),
        ("Top-1", ".2f", "%", comparison.float_top1, comparison.quantized_top1),
        ("Top-5", ".2f", "%", comparison.float_top5, comparison.quantized_top5),
        ("Top-1 agreement", ".2f", "%", None, comparison.top1_agreement),
        ("Detections matched", ".2f", "%", None, comparison.detections.matched if comparison.detections else None),
    ]
    return [
        (title, figure_text(before, form, unit), figure_text(after, form, unit))
        for title, form, unit, before, after in figures
        if after is not None
    ]


def _metric_row(metric: Metric, names_output: bool) -> tuple[str, str, str]:
    title = f"{metric.title} of {metric.output}" if names_output and metric.output else metric.title
    if metric.output:
        title += f", against {'float' if metric.float_value is None else 'labels'}"
    return title, metric.value_text(metric.float_value), metric.value_text(metric.quantized_value)


def figure_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """Each is a title, the float model's figure and the quantized model's."""
    names_output = len(comparison.outputs) > 1 and not comparison.detections
    return [
        *(_metric_row(metric, names_output) for metric in comparison.metrics),
        *_pair_rows(comparison),
        ("Size", size_text(comparison.float_bytes), size_text(comparison.quantized_bytes)),
        ("Latency, 1 thread", latency_text(comparison.float_latency_ms), latency_text(comparison.quantized_latency_ms)),
    ]
