"""A sweep's rows as text, so that the terminal, the report and a notebook say the same."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from quantkit.errors import listed
from quantkit.report.wording import figure_text, interval_text, latency_text, size_text
from quantkit.results.sweep import Sweep, SweepRow
from quantkit.spelling import spelled

RECOMMENDED_MARK, UNBEATEN_MARK = ">", "*"
_RAM = {
    "arena": "RAM is the arena, measured on TFLite Micro.",
    "tensors": "RAM is an estimate: the weights as kernels hold them, plus the activations at their peak.",
    "activations": "RAM is only the activations at their peak. The arena, which was not measured, is larger.",
}
_SAYS_LITTLE = "This computer's latency says little of the device, so speeds are compared by"
_SPEED = {
    "latency": "Latency is on one thread of this computer; \N{PLUS-MINUS SIGN} is its standard error over the turns.",
    "cycles": f"{_SAYS_LITTLE} Vela's cycles. Sizes are of the files that Vela compiles.",
    "estimate": f"{_SAYS_LITTLE} an estimate from the arithmetic, as a share of the float model's time.",
}
_SAMPLES = {
    "validation": "validation samples",
    "held-out": "samples that were set aside",
    "calibration": "calibration samples, since none could be set aside",
}
# With fewer, the interval of a score is wider than most rows differ.
_FEW_SAMPLES = 500
_HOW_TO_TIME = {
    "litert": "run LiteRT's `benchmark_model --graph=FILE --num_threads=1` on the device",
    "gpu": "run LiteRT's `benchmark_model --graph=FILE --use_gpu=true` on the device",
    "micro": "build each into your firmware, and read a cycle counter around Invoke()",
    "ethos-u": "compile each with Vela, build it into your firmware, and read a cycle counter around Invoke()",
    "vendor": "compile each with the vendor's tools, and run their benchmark on the device",
}


class Column(NamedTuple):
    header: str
    cells: list[str]
    is_numeric: bool = True


class Columns(NamedTuple):
    """Those that any row has a figure for."""

    names: Column
    costs: list[Column]
    accuracy: list[Column]


def columns(sweep: Sweep) -> Columns:

    def column(header: str, cell: Callable[[SweepRow], str], is_numeric: bool = True) -> Column:
        return Column(header, [cell(row) for row in sweep.rows], is_numeric)

    score = next((row.score for row in sweep.rows if row.score), None)
    measure = next(row.measure for row in sweep.rows if row.measure)
    estimates = sweep.speed_by == "estimate"
    names = column("", lambda row: f"{_mark(sweep, row) or ' '} {row.name}", is_numeric=False)
    costs = [
        column("Size", lambda row: size_text(row.size_bytes)),
        column("RAM", lambda row: size_text(row.ram_bytes) if row.ram_bytes else ""),
        column("Cycles", lambda row: figure_text(row.cycles, ",")),
        column("Est. time", lambda row: f"{100 * row.estimated_time:.3g}%" if estimates else ""),
        column("Latency" if sweep.speed_by == "latency" else "Latency here", _latency),
        column("In int8", lambda row: figure_text(row.int8_work, ".0f", "%")),
    ]
    accuracy = [
        column(score.title if score else "", _score),
        column("Change, 95%", lambda row: row.score.interval_text() if row.score and row.model else ""),
        column(measure.title, lambda row: row.measure.value_text(row.measure.value) if row.measure else ""),
        column("95% interval", lambda row: interval_text(row.measure) if row.measure and not score else ""),
        column("Verdict", _verdict, is_numeric=False),
    ]
    return Columns(names, *([one for one in group if any(one.cells)] for group in (costs, accuracy)))


def _mark(sweep: Sweep, row: SweepRow) -> str:
    return RECOMMENDED_MARK if row.name == sweep.recommended else UNBEATEN_MARK * row.unbeaten


def _latency(row: SweepRow) -> str:
    if not (row.latency_ms and row.latency_low_ms and row.latency_high_ms):
        return ""
    spread = 50 * (row.latency_high_ms - row.latency_low_ms) / row.latency_ms
    # Rows that take microseconds must still show their differences.
    text = latency_text(row.latency_ms) if row.latency_ms >= 0.1 else f"{row.latency_ms:#.3g} ms"
    return text + f" \N{PLUS-MINUS SIGN}{spread:.0f}%" * bool(spread)


def _score(row: SweepRow) -> str:
    return row.score.value_text(row.score.quantized_value) if row.score else ""


def _verdict(row: SweepRow) -> str:
    """With the budgets that it misses. A damaged file misses them all."""
    return row.verdict + ", over budget" * (row.budgets == "missed" and row.verdict != "damaged")


def explanations(sweep: Sweep) -> Iterator[str]:
    """How to read the table."""
    more = " --validation takes more, which narrows the intervals." * (sweep.checked_samples < _FEW_SAMPLES)
    yield spelled(f"Measured on {sweep.checked_samples} {_SAMPLES[sweep.checked_on]}.{more}")
    yield _RAM[sweep.ram_by]
    yield _SPEED[sweep.speed_by]
    if sweep.speed_by == "latency":
        yield sweep.processor.meaning
    yield from sweep.notes


def missing_groups(sweep: Sweep) -> list[tuple[str, str]]:
    """The forms that were not made, by their reason."""
    names: dict[str, list[str]] = {}
    for row in sweep.missing:
        names.setdefault("FAILED: " * row.failed + row.reason, []).append(row.name)
    return [(listed(own, len(own)), reason) for reason, own in names.items()]


def how_to_time(sweep: Sweep) -> str:
    usual = _HOW_TO_TIME["litert" if sweep.speed_by == "latency" else "vendor"]
    return f"To time the files where they will run, {_HOW_TO_TIME.get(sweep.target, usual)}."
