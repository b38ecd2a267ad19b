"""A sweep's report and its notebook cell."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from markupsafe import Markup

from quantkit.errors import Kind, Notice, QuantkitError, without_samples
from quantkit.evaluation.check import Verdict
from quantkit.evaluation.measures import CLOSE_DB, DAMAGED_DB
from quantkit.files import PathLike, replacing
from quantkit.formats.source import ModelLike
from quantkit.report import sweep_table
from quantkit.report.rendering import templates
from quantkit.report.wording import size_text
from quantkit.results.sweep import Sweep, SweepRow

_PLOT_SIZE = (480, 340)
_ACCURACY_AXIS = "Closeness to float (dB)"
# In the plot's units.
_LETTER_WIDTH, _LINE_HEIGHT, _AXIS_WIDTH = 6.2, 13, 30


def with_report(sweep: Sweep, path: PathLike, model: ModelLike) -> Sweep:
    """Writes the page. A failure is only a warning, so that the models are not lost."""
    name = Path(model).name if isinstance(model, str | os.PathLike) else ""
    text = _fill("sweep.html", sweep, float_name=name, plots=_plots(sweep))
    try:
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))
    except QuantkitError as error:
        return replace(sweep, warnings=(*sweep.warnings, Notice(Kind.REPORT, str(error))))
    return sweep


def notebook_cell(sweep: Sweep) -> str:
    return _fill("sweep_cell.html", sweep)


def _fill(template: str, sweep: Sweep, **more: Any) -> str:
    warnings = [without_samples(warning) for warning in sweep.warnings]
    values = {"sweep": sweep, "table": sweep_table, "verdict": _verdict(sweep), "warnings": warnings}
    return templates().get_template(template).render(**values, **more)


def _verdict(sweep: Sweep) -> Verdict:
    if sweep.recommended is None:
        return Verdict("bad", "No file can be recommended", sweep.summary)
    row = sweep.row(sweep.recommended)
    is_sure = row.budgets == "met" and row.verdict == "close" and not sweep.warnings
    return Verdict("good" if is_sure else "fair", f"Recommended: {row.name}", sweep.summary)


def _plots(sweep: Sweep) -> list[Markup]:
    """Each has gains along its axes, so the best rows are at the top right and a slow one takes no room."""
    baseline, *made = sweep.rows
    if sweep.speed_by == "cycles":
        speed = _plot(sweep, "Calls for a billion cycles", lambda row: 1e9 / (row.cycles or 1))
    elif sweep.speed_by == "latency" and (before := baseline.latency_ms) and all(row.latency_ms for row in made):
        speed = _plot(sweep, "Times as fast as float, on this computer", lambda row: before / (row.latency_ms or 1))
    else:
        speed = _plot(sweep, "Times as fast as float, estimated", lambda row: 1 / row.estimated_time)
    return [speed, _plot(sweep, "Times as small as float", lambda row: baseline.size_bytes / row.size_bytes)]


def _style(sweep: Sweep, row: SweepRow) -> str:
    return "chosen" if row.name == sweep.recommended else "total" if row.unbeaten else "proxy"


def _plot(sweep: Sweep, axis: str, gain: Callable[[SweepRow], float]) -> Markup:
    from quantkit.report.plots import Mark, capped, draw  # A notebook cell does without them.

    made = sweep.rows[1:]
    ends = (0, 1.05 * max(map(gain, made)))
    marks = [Mark(style, [(end, db) for end in ends]) for style, db in (("budget", DAMAGED_DB), ("close", CLOSE_DB))]
    names = []
    for style, radius in (("proxy", 4), ("total", 5), ("chosen", 7)):
        rows = [row for row in made if _style(sweep, row) == style]
        tips = [f"{row.name}: {size_text(row.size_bytes)}, {row.closeness_db:.1f} dB" for row in rows]
        marks.append(Mark(style, [(gain(row), capped(row.closeness_db or 0)) for row in rows], radius, tips))
        names += [row.name for row in rows]
    return _labelled(draw(f"{_ACCURACY_AXIS} against: {axis}", marks, _PLOT_SIZE, (axis, _ACCURACY_AXIS)), names)


class _Box(NamedTuple):
    """By its centre, and half its width and height."""

    x: float
    y: float
    across: float
    down: float

    def overlaps(self, other: "_Box") -> bool:
        return abs(self.x - other.x) < self.across + other.across and abs(self.y - other.y) < self.down + other.down


def _labelled(plot: Markup, names: list[str]) -> Markup:
    """Writes the names beside the dots, from the last on. One that finds no room is left to the dot's tip."""
    svg = ElementTree.fromstring(plot)
    dots = [(group, dot.attrib) for group in svg.iter("g") for dot in group.findall("circle")]
    taken = [_Box(*(float(dot[key]) for key in ("cx", "cy", "r", "r"))) for _, dot in dots]
    for (group, _), dot, name in reversed(list(zip(dots, taken, names, strict=True))):
        across, down = _LETTER_WIDTH * len(name) / 2, _LINE_HEIGHT / 2
        beside, above = dot.across + across + 3, dot.down + down + 1
        steps = [(beside, 0), (-beside, 0), (0, -above), (0, above)]
        places = (_Box(dot.x + right, dot.y + lower, across, down) for right, lower in steps)
        inside = (box for box in places if across <= box.x <= _PLOT_SIZE[0] - _AXIS_WIDTH - across)
        if box := next((box for box in inside if not any(map(box.overlaps, taken))), None):
            taken.append(box)
            place = {"x": f"{box.x:.1f}", "y": f"{box.y + 4:.1f}", "text-anchor": "middle"}
            ElementTree.SubElement(group, "text", place).text = name
    return Markup(ElementTree.tostring(svg, encoding="unicode"))
