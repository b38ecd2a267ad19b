"""A comparison's figures as text, so that the terminal, the report and a notebook say the same."""

from quantkit.results.comparison import AccuracyChange, Comparison, Metric

OUTPUT_HEADERS = ("Output", "SQNR (dB)", "Cosine", "Largest error")


def size_text(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def latency_text(milliseconds: float) -> str:
    return f"{milliseconds:.{3 if milliseconds < 1 else 2 if milliseconds < 100 else 0}f} ms"


def metric_title(metric: Metric) -> str:
    return "IoU" if metric.name == "iou" else metric.name.upper()


def metric_text(metric: Metric, value: float | None) -> str:
    return "" if value is None else f"{value:.2f}%" if metric.name == "iou" else f"{value:.4g}"


def change_sentence(change: AccuracyChange) -> str:
    verdict = "a real loss" if change.high < 0 else "a real gain" if change.low > 0 else "within chance"
    if not change.points:
        return (
            f"Top-1 is unchanged ({change.lost} lost, {change.gained} gained). "
            f"The 95% interval is {change.low:+.2f} to {change.high:+.2f} points."
        )
    return (
        f"Top-1 changed by {change.points:+.2f} points ({change.lost} lost, {change.gained} gained). "
        f"The 95% interval is {change.low:+.2f} to {change.high:+.2f}, so that is {verdict}."
    )


def output_rows(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    return [
        (
            output.name if output.identical is None else f"{output.name} ({output.identical:.2f}% identical)",
            f"{output.sqnr_db:.1f}",
            f"{output.cosine:.5f}",
            f"{output.max_error:.4g}",
        )
        for output in comparison.outputs
    ]


def figure_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    """Each is a title, the float model's figure and the quantized model's."""
    shares = [
        ("Top-1", comparison.float_top1, comparison.quantized_top1),
        ("Top-5", comparison.float_top5, comparison.quantized_top5),
        ("Top-1 agreement", None, comparison.top1_agreement),
    ]
    rows = [
        (title, "" if before is None else f"{before:.2f}%", f"{after:.2f}%")
        for title, before, after in shares
        if after is not None
    ]
    for metric in comparison.metrics:
        output = f" of {metric.output}" if len(comparison.outputs) > 1 else ""
        title = f"{metric_title(metric)}{output}, against {'float' if metric.float_value is None else 'labels'}"
        rows.append((title, metric_text(metric, metric.float_value), metric_text(metric, metric.quantized_value)))
    return [
        *rows,
        ("Size", size_text(comparison.float_bytes), size_text(comparison.quantized_bytes)),
        ("Latency, 1 thread", latency_text(comparison.float_latency_ms), latency_text(comparison.quantized_latency_ms)),
    ]
