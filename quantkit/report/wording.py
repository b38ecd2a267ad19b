"""A comparison's figures as text, so that the terminal, the report and a notebook say the same."""

from quantkit.results.comparison import AccuracyChange, Comparison, DetectionAgreement, Metric, OutputError, PartError

OUTPUT_HEADERS = ("Output", "SQNR (dB)", "Cosine", "Largest error")


def size_text(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def latency_text(milliseconds: float) -> str:
    """It is empty for a model that was not timed."""
    if not milliseconds:
        return ""
    decimals = 3 if milliseconds < 1 else 2 if milliseconds < 100 else 0
    return f"{milliseconds:.{decimals}f} ms"


def change_sentence(change: AccuracyChange) -> str:
    """What happened to top-1, and whether chance explains it."""
    if not change.points:
        return (
            f"Top-1 is unchanged ({change.lost} lost, {change.gained} gained). "
            f"The 95% interval is {change.low:+.2f} to {change.high:+.2f} points."
        )
    return (
        f"Top-1 changed by {change.points:+.2f} points ({change.lost} lost, {change.gained} gained). "
        f"The 95% interval is {change.low:+.2f} to {change.high:+.2f}, so that is {_reading(change.low, change.high)}."
    )


def _reading(least_gain: float, most_gain: float) -> str:
    return "a real loss" if most_gain < 0 else "a real gain" if least_gain > 0 else "within chance"


def metric_sentence(metric: Metric) -> str:
    """The same for a metric that was scored against labels."""
    gains = (metric.low, metric.high) if metric.higher_is_better else (-metric.high, -metric.low)
    left_out = f" {metric.left_out} sample(s) without a label were left out." if metric.left_out else ""
    return (
        f"{metric.title} changed by {metric.amount_text(metric.change, signed=True)} on {metric.samples} samples. "
        f"The 95% interval is {metric.interval_text()}, so that is {_reading(*gains)}.{left_out}"
    )


def detections_sentence(found: DetectionAgreement) -> str:
    layout = f"The outputs were read as `--box-layout {found.layout}`."
    if found.matched is None:
        return layout
    kept = found.float_detections - found.lost
    return (
        f"The quantized model finds {kept} of the float model's {found.float_detections} detections, "
        f"and {found.gained} other(s). {layout}"
    )


def labelled_metric(comparison: Comparison) -> Metric | None:
    """The first that was scored against labels."""
    return next((metric for metric in comparison.metrics if metric.float_value is not None), None)


def task_sentences(comparison: Comparison) -> list[str]:
    """What the figures say in the task's own terms."""
    sentences = [metric_sentence(metric) for metric in comparison.metrics if metric.float_value is not None]
    if comparison.top1_change:
        sentences.append(change_sentence(comparison.top1_change))
    if comparison.detections:
        sentences.append(detections_sentence(comparison.detections))
    return sentences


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


def _language_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    if comparison.kl is None:
        return []
    speeds = (comparison.float_tokens_per_second, comparison.quantized_tokens_per_second)
    float_speed, quantized_speed = ("" if speed is None else f"{speed:.1f}" for speed in speeds)
    return [
        (f"KL divergence, {comparison.tokens} tokens", "", f"{comparison.kl:.4f}"),
        ("Perplexity", f"{comparison.float_perplexity:.2f}", f"{comparison.quantized_perplexity:.2f}"),
        ("Tokens a second, 1 thread", float_speed, quantized_speed),
    ]


def _share_rows(comparison: Comparison) -> list[tuple[str, str, str]]:
    shares = [
        ("Top-1", comparison.float_top1, comparison.quantized_top1),
        ("Top-5", comparison.float_top5, comparison.quantized_top5),
        ("Top-1 agreement", None, comparison.top1_agreement),
        ("Detections matched", None, comparison.detections.matched if comparison.detections else None),
    ]
    return [
        (title, "" if before is None else f"{before:.2f}%", f"{after:.2f}%")
        for title, before, after in shares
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
        *_language_rows(comparison),
        *(_metric_row(metric, names_output) for metric in comparison.metrics),
        *_share_rows(comparison),
        ("Size", size_text(comparison.float_bytes), size_text(comparison.quantized_bytes)),
        ("Latency, 1 thread", latency_text(comparison.float_latency_ms), latency_text(comparison.quantized_latency_ms)),
    ]
