"""Plots as inline SVG. leather lays them out; the page's style sheet gives them their fonts and colours."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import leather
import numpy as np
from markupsafe import Markup

from quantkit.errors import printable
from quantkit.graph.names import short_name
from quantkit.report.findings import Device
from quantkit.report.tables import MAX_ROWS, listed_layers
from quantkit.report.wording import size_text
from quantkit.results.diagnosis import LayerError
from quantkit.results.tuning import Trial, TunedModel

# Exact layers are at 200 dB, and would squeeze the others into a strip.
_CEILING_DB = 70.0
_FLOOR_DB = -20.0
_WIDE = (1000, 330)
_SMALL = (440, 140)
_MAX_TICKS = 8
_LONG_NUMBER = re.compile(r"\d+\.\d+(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Mark:
    """A series of dots if it has a radius, else a line."""

    style: str
    points: Sequence[tuple[float, float]]
    radius: float = 0
    tips: Sequence[str] = ()


class _Scale(leather.Scale):  # type: ignore[misc]
    """Fits the values closely. leather's own runs on to the next tick, which can leave a third of a plot empty."""

    def __init__(self, values: Sequence[float], least_step: float = 0) -> None:
        low = float(min(values))
        high = float(max(values))
        # Values that are nearly equal still need an axis of some length.
        are_apart = high - low > 1e-3 * max(abs(low), abs(high))
        room = (high - low) / 40 if are_apart else abs(high) / 10 or 1
        self._low = low - room
        self._high = high + room
        # Ticks stand at round steps.
        rough = max((self._high - self._low) / _MAX_TICKS, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        self._step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)

    def contains(self, value: float) -> bool:
        return self._low <= value <= self._high

    def project(self, value: float, start: float, end: float) -> float:
        return start + (end - start) * (value - self._low) / (self._high - self._low)

    def ticks(self) -> list[float]:
        return [n * self._step for n in range(math.ceil(self._low / self._step), int(self._high // self._step) + 1)]

    def format_tick(self, value: float, *_: int) -> str:
        return f"{value:.5g}"


def draw(
    title: str, marks: Sequence[Mark], size: tuple[int, int], axes: tuple[str, str] | None = None, x_step: float = 0
) -> Markup:
    """Without names for the axes, heights go unlabelled."""
    chart = leather.Chart()
    marks = [mark for mark in marks if mark.points]
    for mark in marks:
        shape = leather.Dots("grey", mark.radius) if mark.radius else leather.Line("grey")
        shape.legend_to_svg = lambda *_: []  # The caption has the legend.
        chart.add_series(leather.Series([(float(x), float(y)) for x, y in mark.points]), shape)
    chart.set_x_scale(_Scale([x for mark in marks for x, _ in mark.points], x_step))
    chart.set_y_scale(_Scale([y for mark in marks for _, y in mark.points]))
    if axes:
        chart.add_x_axis(name=axes[0])
        chart.add_y_axis(name=axes[1])
    else:
        chart.add_y_axis(tick_formatter=lambda *_: "")
    # leather leaves a margin of a twentieth of the width all round, which the view cuts down.
    margin = size[0] / 18
    drawing = chart.to_svg_group(size[0] + 2 * margin, size[1] + 2 * margin)
    drawing.remove(drawing[0])  # Its background.
    series = [group for group in drawing.iter("g") if group.get("class", "").startswith("series")]
    for mark, group in zip(marks, series, strict=True):
        group.set("class", f"series {mark.style}")
        for dot, tip in zip(group, mark.tips, strict=False):
            ElementTree.SubElement(dot, "title").text = printable(tip)
    for element in drawing.iter():
        element.attrib = {name: _rounded(value) for name, value in element.items() if value}
    view = f"{margin - 14:.0f} {margin - 6:.0f} {size[0] + 28} {size[1] + 18}"
    svg = ElementTree.Element("svg", {"viewBox": view, "role": "img", "aria-label": title, "class": "plot"})
    svg.append(drawing)
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def _rounded(value: str) -> str:
    """Two decimals are enough for a pixel, and they keep the page small."""
    return _LONG_NUMBER.sub(lambda found: f"{round(float(found[0]), 2):g}", value)


def capped(decibels: float) -> float:
    return min(max(decibels, _FLOOR_DB), _CEILING_DB)


def error_along(layers: Sequence[LayerError]) -> Markup:
    """Each layer's own error, and the error so far."""

    def dots(style: str, radius: float, figure: Callable[[LayerError], float | None]) -> Mark:
        found = [(n, one, db) for n, one in listed_layers(layers).items() if (db := figure(one)) is not None]
        tips = [f"{n}. {one.type} {short_name(one.name, 60)}: {db:.1f} dB" for n, one, db in found]
        return Mark(style, [(n, capped(db)) for n, _, db in found], radius, tips)

    radius = 4.5 if len(layers) < 40 else 3.2 if len(layers) < 200 else 2.2
    marks = [
        dots("own", radius, lambda layer: layer.own_sqnr_db if (layer.own_sqnr_db or 0) < _CEILING_DB else None),
        Mark("total", [(n, capped(layer.sqnr_db)) for n, layer in enumerate(layers, 1)]),
        dots("total", radius / 1.5, lambda layer: layer.sqnr_db),
    ]
    return draw("Error along the layers", marks, _WIDE, ("Layer, in running order", "SQNR (dB)"), x_step=1)


def ram_along(device: Device) -> Markup:
    """The live activations at each op, under lines for the arena and the budget."""
    along = device.footprint._along
    highest_first = sorted(range(len(along)), key=lambda place: -along[place].live_bytes)

    def tip(place: int) -> str:
        op = along[place]
        return f"{place}. {op.type} {short_name(op.name, 60)}: {op.live_bytes} bytes"

    def dots(style: str, radius: float, places: Sequence[int]) -> Mark:
        return Mark(style, [(n, along[n].live_bytes / 1e3) for n in places], radius, list(map(tip, places)))

    def level(style: str, count: int) -> Mark:
        return Mark(style, [(-0.5, count / 1e3), (len(along) - 0.5, count / 1e3)])

    limits = {"arena": device.arena_bytes, "budget": device.max_ram}
    marks = [
        level("floor", 0),  # It is not drawn, and makes the axis start at zero.
        *(level(style, count) for style, count in limits.items() if count),
        Mark("total", [(place, op.live_bytes / 1e3) for place, op in enumerate(along)]),
        dots("total", 3 if len(along) < 200 else 1.5, highest_first[1:MAX_ROWS]),
        dots("own", 6, highest_first[:1]),
    ]
    return draw("RAM along the ops", marks, _WIDE, ("Op, in running order", "RAM (KB)"), x_step=1)


def histogram(layer: LayerError) -> Markup | None:
    """On a logarithmic scale, since the rare values are what set a range."""
    values = layer.histogram
    if not any(values.counts) or not np.isfinite([values.low, values.high, *(layer.range or ())]).all():
        return None
    heights = np.log1p(np.array(values.counts, np.float64))
    edges = np.linspace(values.low, values.high, len(heights) + 1)
    outline = list(zip(np.repeat(edges, 2), [0, *np.repeat(heights / heights.max() * 0.9, 2), 0], strict=True))
    marks = [Mark("values", outline)]
    if layer.range:
        low, high = layer.range
        marks.insert(0, Mark("range", [(low, 0), (low, 1), (high, 1), (high, 0)]))
    return draw("Histogram of the layer's values", marks, _SMALL)


def _style(trial: Trial) -> str:
    if trial.chosen:
        return "chosen"
    return "total" if trial.finished else "proxy"


def tradeoff(tuned: TunedModel) -> Markup:
    """Each model that the search measured, by its cost and its SQNR."""

    def dots(style: str, radius: float) -> Mark:
        trials = [trial for trial in tuned.tradeoff if _style(trial) == style]
        tips = [f"{t.raised_ops} ops raised, {size_text(t.size_bytes)}, {t.sqnr_db:.1f} dB" for t in trials]
        return Mark(style, [(t.cost, capped(t.sqnr_db)) for t in trials], radius, tips)

    costs = [trial.cost for trial in tuned.tradeoff]
    ends = (min(costs) - 0.01, max(costs) + 0.01)
    limits = [check.limit for check in tuned.checks if check.budget == "min_sqnr"]
    budgets = [Mark("budget", [(cost, limit) for cost in ends]) for limit in limits]
    marks = [*budgets, dots("proxy", 4), dots("total", 5), dots("chosen", 8)]
    return draw("Accuracy against cost", marks, _WIDE, ("Cost: size and latency, 1 at the start", "SQNR (dB)"))
