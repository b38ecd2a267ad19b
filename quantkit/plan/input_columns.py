"""Finds the columns of an integer input that its one scale rounds away."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from quantkit.errors import Kind, Notice, listed
from quantkit.kernels import Array
from quantkit.plan.advice import Adviser
from quantkit.runtime.program import Entry, Port, Sample

# A column whose values all lie within this many steps keeps under 2 of its 8 bits.
_MIN_STEPS = 4
# Enough to see how each column varies, and few enough to cost nothing.
_MAX_SAMPLES = 32
_MAX_ROWS_OF_A_SAMPLE = 256
_MIN_ROWS = 4


def column_warnings(entries: Sequence[Entry], samples: Iterable[Sample], adviser: Adviser) -> list[Notice]:
    """`entries` are the quantized model's, and the samples hold real values. A column is a place on the last axis."""
    if not any(port.scale for entry in entries for port in entry.inputs):
        return []
    rows: dict[Port, list[Array]] = {}
    for sample in itertools.islice(samples, _MAX_SAMPLES):
        for call in sample.calls:
            for port, values in zip(entries[call.entry].inputs, call.inputs, strict=True):
                if port.scale and values.size and values.dtype.kind == "f" and port.shape_signature[-1:] > (1,):
                    table = values.reshape(-1, values.shape[-1])
                    stride = -(-len(table) // _MAX_ROWS_OF_A_SAMPLE)
                    rows.setdefault(port, []).append(table[::stride])
    lost = {port: _lost_columns(np.concatenate(tables), port.scale) for port, tables in rows.items()}
    advice = adviser.advice({"io": "float", "input_range": None}, "normalizing each column before it enters the model")
    return [Notice(Kind.PRECISION, _warning(port, columns) + advice) for port, columns in lost.items() if columns]


def _lost_columns(table: Array, scale: float) -> list[int]:
    if len(table) < _MIN_ROWS:
        return []
    low, lower_quartile, upper_quartile, high = np.quantile(table, [0, 0.25, 0.75, 1], axis=0)
    # A column that is nearly always the same, as the border of a flattened image is, has nothing to lose.
    varies = upper_quartile > lower_quartile
    return np.flatnonzero(varies & (high - low < _MIN_STEPS * scale)).tolist()


def _warning(port: Port, columns: list[int]) -> str:
    return (
        f"The columns of the input {port.name} differ too much in size for one {port.dtype} scale: column(s) "
        f"{listed(columns)} (counted from 0) vary by fewer than {_MIN_STEPS} steps of {port.scale:.3g}, so the model "
        "hardly sees them."
    )
