"""Writes a norm in the ops that integers carry best.

Two things ruin a norm in integers. A transformer has a few tokens whose variance is thousands of times the others',
and one scale cannot hold both. But a norm's result does not depend on the size of its row, so the rows can first be
brought to about the same size, however roughly:

    norm(x) = norm(x * f),    f = 1 / sqrt(mean(x^2) + floor)

The floor is a step or two of that mean's own scale. The loud rows come out at size 1, and the quiet ones, whose mean
rounds to nothing, are all magnified alike. The norm proper then measures what really came out.

In int8, those tokens' few huge channels also take all of the stream's range. So the statistics are taken from a copy
that a depthwise layer makes, and the stream itself is free to take a factor for each channel.
"""

from typing import Any

import numpy as np

from quantkit.analysis.norm_probe import ProbedNorm
from quantkit.graph.build import Builder
from quantkit.graph.channelwise import as_rows, channelwise, reshape
from quantkit.graph.model import Tensor
from quantkit.kernels.affine import Range

# The largest mean square over the floor. In int8 the floor is one step. LiteRT's int16 RSQRT interpolates in a table
# with a point every 128 steps, and is several times too large below the first one.
_MAX_OVER_FLOOR = {"int8": 254.0, "int16": 128.0}
# With variances this far apart, the rounding of the smallest changes its row by about 1%.
_MAX_VARIANCE_RATIO = 16.0
# Two levellings bring a ratio of a million within that. Beyond it lie only rows of zeros, which need none.
_MAX_LEVELLINGS = 2
# An epsilon below this share of the smallest variance changes no result.
_NEGLIGIBLE_EPSILON = 1e-4
# A gain or an offset that the probe found this near to 1 or 0 is that, but for rounding.
_PROBE_ERROR = 1e-4


def write_norm(build: Builder, norm: ProbedNorm, dtype: str, variances: Range, has_matmul: bool) -> None:
    """Build the ops that replace the norm's. `has_matmul` is whether the target runs BATCH_MATMUL in this type."""
    _NormWriter(build, norm, dtype, has_matmul).write(variances)


class _NormWriter:
    def __init__(self, build: Builder, norm: ProbedNorm, dtype: str, has_matmul: bool) -> None:
        self._build = build
        self._norm = norm
        self._dtype = dtype
        self._has_matmul = has_matmul
        self._width = norm.data.shape[-1]

    def write(self, variances: Range) -> None:
        norm = self._norm
        rows = self._tensor(self._width)
        self._build.ops.append(reshape(norm.data, rows))
        epsilon: Tensor | float = norm.epsilon if norm.epsilon > _NEGLIGIBLE_EPSILON * variances.low else 0.0
        levellings = 0
        while levellings < _MAX_LEVELLINGS and variances.high > _MAX_VARIANCE_RATIO * variances.low:
            floor = variances.high / _MAX_OVER_FLOOR[self._dtype]
            factor = self._op("RSQRT", self._op("ADD", self._mean_square(self._true_values(rows)), floor))
            rows = self._op("MUL", rows, factor)
            if epsilon:
                epsilon = self._op("MUL", self._op("MUL", factor, factor), epsilon)
            variances = Range(*(end / (end + floor) for end in variances))
            levellings += 1
        # Levelled rows have other channels at the top than the stream has, so they get factors of their own.
        result = self._normalized(self._true_values(rows) if levellings else rows, rows, epsilon)
        self._build.ops.append(reshape(self._with_gain(result), norm.result))

    def _normalized(self, rows: Tensor, source: Tensor, epsilon: Tensor | float) -> Tensor:
        """`source` has the same values, and is what the statistics are taken from."""
        measured = self._true_values(source)
        if self._norm.centres:
            mean = self._op("MEAN", measured, [3], width=1, keepDims=True)
            measured = self._op("SUB", measured, mean)
            if self._dtype == "int8":
                # The ones take the channels' factors.
                rows = self._op("SUB", rows, self._op("MUL", mean, np.ones(self._width, np.float32), width=self._width))
            else:
                rows = measured
        variance = self._mean_square(measured)
        # A row of zeros must not give the float model an infinity.
        return self._op("MUL", rows, self._op("RSQRT", self._op("ADD", variance, epsilon or self._norm.epsilon)))

    def _with_gain(self, rows: Tensor) -> Tensor:
        gain = self._norm.gain.astype(np.float32)
        offset = self._norm.offset.astype(np.float32)
        if np.abs(gain - 1).max() > _PROBE_ERROR:
            rows = self._op("MUL", rows, gain)
        return self._op("ADD", rows, offset) if np.abs(offset).max() > _PROBE_ERROR else rows

    def _true_values(self, rows: Tensor) -> Tensor:
        """In 16 bits the stream needs no factors, and so no copy."""
        if self._dtype != "int8":
            return rows
        copy = self._tensor(self._width)
        self._build.ops += channelwise(f"{copy.key}/copy", rows, copy)
        return copy

    def _mean_square(self, rows: Tensor) -> Tensor:
        """A product of matrices sums the squares exactly. A MUL must round each, and the small ones vanish."""
        if not self._has_matmul:
            return self._op("MEAN", self._op("MUL", rows, rows), [3], width=1, keepDims=True)
        return self._op("MUL", self._op("BATCH_MATMUL", rows, rows, width=1, adjY=True), 1 / self._width)

    def _tensor(self, width: int) -> Tensor:
        return as_rows(self._build.like(self._norm.result), width)

    def _op(self, kind: str, first: Tensor, *others: Any, width: int = 0, **options: Any) -> Tensor:
        """By default the result has the first operand's shape."""
        return self._build.op(kind, [first, *others], [self._tensor(width or first.shape[-1])], **options).output
