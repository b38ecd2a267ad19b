"""Says why a group of ops loses accuracy, and what would mend it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.diagnosis.traces import Trace
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.plan.advice import TUNE, Adviser, Remedy
from quantkit.spelling import spelled

OUTLIERS = "outliers"
UNEVEN = "uneven channels"
SHARED = "shared scale"
TOO_FEW = "too few samples"
FEW_BITS = "few bits"
WRONG = "wrong weights"
# A cause is named when it wastes more of the range than this: two bits.
_NOTABLE = 4.0
# Clipping this share of the values is more than any way of choosing ranges does on purpose.
_OFTEN_CLIPPED = 0.005
# The size that this percentage of values stay below is their "usual" size. Outliers do not move it.
_USUAL_PERCENTILE = 90
# Bell-shaped values reach about this many times their usual size, with no outlier among them.
_BELL_REACH = 3
# A column counts as having one nonzero value in this many, so that a few stray values do not set its usual size.
_MAX_SPARSITY = 3
# A row of weights is short, so its usual size is taken at a lower percentile, which its outliers do not reach.
_USUAL_WEIGHT_PERCENTILE = 75
# It equalizes channels and compensates for rounding.
_MORE_EFFORT = {"effort": "balanced"}


@dataclass(frozen=True)
class Cause:
    name: str
    explanation: str
    remedies: tuple[Remedy, ...]
    """To try first, if they are open."""
    otherwise: str = ""
    """What always can be done."""

    def fields(self, adviser: Adviser) -> dict[str, str]:
        """By the names of a result's fields."""
        advice = adviser.advice(*self.remedies).strip()
        last = f"Otherwise {self.otherwise}" if advice else self.otherwise[:1].upper() + self.otherwise[1:]
        remedy = f"{advice} {last}".strip() if self.otherwise else advice
        return {"cause": self.name, "explanation": self.explanation, "remedy": spelled(remedy)}


def _rules(ops: Sequence[Op], setting: str) -> str:
    """A line for a recipe. It selects by address, since names may repeat and may hold anything."""
    listed = ", ".join(f'{{at = "{op.key}", {setting}}}' for op in ops)
    return f"add to a recipe: rules = [{listed}]"


def _usual_sizes(values: Array) -> Array:
    """The size that nine in ten nonzero values stay below, for each column that is not nearly always zero."""
    sizes = np.sort(np.nan_to_num(np.abs(values)), axis=0)
    live = np.maximum((sizes > 0).sum(axis=0), len(sizes) // _MAX_SPARSITY)
    places = len(sizes) - 1 - live * (100 - _USUAL_PERCENTILE) // 100
    usual = sizes[places, np.arange(sizes.shape[1])]
    return usual[usual > 0]


def activation_cause(traces: Mapping[Tensor, Trace], ops: Sequence[Op], fixed: bool) -> Cause:
    """`ops` are those that write or read the group's tensors. `fixed` says that a kernel dictates their scale."""
    wider = _rules(ops, 'precision = "float"') + " (int16 where float is not an option)"
    rounded = {tensor: trace for tensor, trace in traces.items() if trace.grid}
    if not rounded:
        in_float = "to compute in float, " + _rules(ops, 'precision = "weight-only"')
        fact = "Its input needs more than the 8 bits that a dynamic-range kernel gives it."
        return Cause(FEW_BITS, fact, (), in_float)
    if finding := _clipping(rounded, wider) or _sharing(rounded, wider):
        return finding
    tensor, trace = max(rounded.items(), key=lambda item: _waste(item[1]))
    assert trace.grid is not None
    sizes = _usual_sizes(trace.values)
    peak = trace.grid.range.peak
    if len(sizes) and not fixed:
        by_outliers = peak / (_BELL_REACH * sizes.max())
        by_channels = sizes.max() / np.median(sizes)
        if by_channels > max(by_outliers, _NOTABLE):
            return Cause(
                UNEVEN,
                f"The widest channel of {tensor.name} is {by_channels:.0f} times the typical one, under one scale.",
                (_MORE_EFFORT,),
                wider,
            )
        if by_outliers > _NOTABLE:
            return Cause(
                OUTLIERS,
                f"Rare values stretch the range of {tensor.name} to {peak:.3g}; most stay below {sizes.max():.3g}.",
                ("removing any faulty samples", {"ranges": "percentile"}),
                wider,
            )
    bits = np.iinfo(trace.grid.dtype).bits
    fact = f"{next(iter(rounded)).name} " + ("has the scale that its kernel demands" if fixed else "fills its range")
    return Cause(FEW_BITS, f"{fact}, but the outputs depend on it more finely than {bits} bits allow.", (TUNE,), wider)


def _waste(trace: Trace) -> float:
    """The step, over the usual size of a typical channel."""
    sizes = _usual_sizes(trace.values)
    return trace.grid.scale / float(np.median(sizes)) if trace.grid and len(sizes) else 0.0


def _clipping(traces: Mapping[Tensor, Trace], wider: str) -> Cause | None:
    """Values that leave the range, if they do far more harm than rounding does."""

    def over_rounding(trace: Trace) -> float:
        """The error from clipping, over that from rounding."""
        assert trace.grid is not None
        return float(np.square(trace.beyond()).mean()) / (trace.grid.scale**2 / 12)

    tensor, trace = max(traces.items(), key=lambda item: over_rounding(item[1]))
    if over_rounding(trace) < _NOTABLE or trace.grid is None:
        return None
    share = float((trace.beyond() > 0).mean())
    fact = (
        f"{100 * share:.2g}% of the values of {tensor.name} are clipped: its range is {_text(trace.grid.range)}, "
        f"and these samples reach from {_text(trace.extremes)}."
    )
    if share < _OFTEN_CLIPPED:
        return Cause(OUTLIERS, fact, ({"ranges": "minmax"},), wider)
    return Cause(TOO_FEW, fact, ({"samples": 0},), "calibrate on more samples like these.")


def _sharing(traces: Mapping[Tensor, Trace], wider: str) -> Cause | None:
    """Parts of unlike size that meet under one scale."""
    spans = {tensor: trace.extremes.span for tensor, trace in traces.items() if trace.extremes.span}
    if len(spans) < 2:
        return None
    narrow = min(spans, key=spans.__getitem__)
    wide = max(spans, key=spans.__getitem__)
    ratio = spans[wide] / spans[narrow]
    sizes = _usual_sizes(traces[wide].values)
    by_outliers = traces[wide].extremes.peak / (_BELL_REACH * sizes.max()) if len(sizes) else 0.0
    if ratio < max(_NOTABLE, by_outliers):
        return None
    return Cause(
        SHARED,
        f"{narrow.name} spans {_text(traces[narrow].extremes)}, but must share a scale with {wide.name}, "
        f"which is {ratio:.0f} times as wide.",
        ("scaling the parts alike in the float model",),
        wider,
    )


def _text(values: Range) -> str:
    return f"{values.low:.3g} to {values.high:.3g}"


def wrong_weights(sqnr_db: float) -> Cause:
    return Cause(
        WRONG,
        f"Its stored weights match the float ones to only {sqnr_db:.0f} dB, far worse than rounding explains.",
        (),
        "check that the quantized file was made from this float model, and quantize it again.",
    )


def weight_cause(op: Op, rows: Array, columns: int, stored: Tensor, bits: int) -> Cause:
    """`rows` are the float weights as the quantizer saw them, by output channel; `columns` counts input channels."""
    in_float = _rules([op], 'precision = "float"')
    wider = _rules([op], "weight_bits = 8") if bits < 8 else in_float
    sizes = np.abs(rows[rows.any(axis=1)]) if rows.any() else np.ones((1, rows.shape[1]))
    peaks = sizes.max(axis=1)
    one_scale = stored.quantization is not None and len(stored.quantization.scales) == 1 < len(rows)
    typical = np.percentile(sizes, _USUAL_PERCENTILE, axis=1)
    by_rows = typical.max() / max(np.median(typical), 1e-30)
    if one_scale and by_rows > _NOTABLE:
        return Cause(
            UNEVEN,
            f"The widest output channel of its weights is {by_rows:.0f} times the typical one, and all have one scale.",
            ({"per_tensor": False},),
            _rules([op], "per_tensor = false"),
        )
    relative = sizes / (peaks.max() if one_scale else peaks[:, None])
    by_column = np.median(relative.reshape(-1, columns), axis=0)
    by_columns = by_column.max() / max(np.median(by_column), 1e-30)
    if len(sizes) >= _NOTABLE and by_column.max() > 1 / _NOTABLE and by_columns > 2 * _NOTABLE:
        return Cause(
            UNEVEN,
            "Its weights are far larger for some input channels than for the rest, which get few levels.",
            (_MORE_EFFORT,),
            in_float,
        )
    usual = np.array([np.percentile(row[row > 0], _USUAL_WEIGHT_PERCENTILE) for row in sizes])
    by_outliers = float(np.percentile((peaks.max() if one_scale else peaks) / usual, _USUAL_PERCENTILE))
    if by_outliers > _BELL_REACH * _NOTABLE:
        return Cause(
            OUTLIERS,
            f"A few of its weights are {by_outliers:.0f} times the usual size, and they set the scale for the rest.",
            (TUNE,),
            wider,
        )
    return Cause(
        FEW_BITS,
        f"Its weights fill their range, but the outputs depend on them more finely than {bits} bits allow.",
        (TUNE,),
        wider,
    )
