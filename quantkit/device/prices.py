"""Estimates what running a stretch of ops in stripes takes under every grid, from the stripes' shapes alone."""

from typing import NamedTuple

import numpy as np

from quantkit.device.stripes import Grid, Layout, Step, steps_back
from quantkit.device.windows import Window, sides_of, window_of
from quantkit.graph.memory import Scratch, item_bytes, lifetimes, live_bytes, ram_bytes
from quantkit.graph.model import Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import CONVOLUTIONS, PADS
from quantkit.plan.work import PER_VALUE, multiplications

# Each stripe costs RAM for the records of its ops, so finer grids gain nothing.
_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 16, 24)
_MAX_STRIPES = 36
# Whole rows lie together in memory, so grids with fewer columns come first, and win a tie.
GRIDS = [Grid(rows, columns) for columns in _COUNTS for rows in _COUNTS if 1 < rows * columns <= _MAX_STRIPES]
_LAYOUT = Layout.of(GRIDS)
_STRIPES = np.array([grid.stripes for grid in GRIDS])
_GRID_STARTS = np.cumsum(_STRIPES) - _STRIPES
_IS_NOT_LAST = (_LAYOUT.places + 1 != _LAYOUT.counts).any(axis=1)
# Halos grow with every layer, so a longer stretch would compute most of the image in each stripe.
_MAX_OPS = 48
# Starting an op on a microcontroller, in multiply-adds.
_PER_OP = 2_000
# What Micro keeps for an op and its result on a 64-bit computer, and for each channel of a convolution.
_OP_RECORD_BYTES = 170
_CHANNEL_RECORD_BYTES = 8


def device_work(op: Op, scratch: Scratch) -> int:
    """In multiply-adds, with starting it and with writing its results and its scratch counted as such."""
    return _PER_OP + multiplications(op) + PER_VALUE * sum(tensor.size for tensor in op.outputs) + scratch(op)


def record_bytes(op: Op) -> int:
    return _OP_RECORD_BYTES + (_CHANNEL_RECORD_BYTES * op.output.shape[-1] if op.kind in CONVOLUTIONS else 0)


class Prices(NamedTuple):
    """Of the stretches that end at one op. There is a row for each length, from 1, and a column for each grid."""

    peaks: Array
    """Infinite where the image is too small for the grid."""
    added_work: Array
    added_records: Array


class Pricer:
    def __init__(self, subgraph: Subgraph, scratch: Scratch) -> None:
        self.scratch = scratch
        lives = lifetimes(subgraph)
        self.written_at = {life.tensor: life.first for life in lives}
        self.last_read = {life.tensor: life.last for life in lives} | dict.fromkeys(subgraph.outputs, len(subgraph.ops))
        self._ops = subgraph.ops
        self._windows = [window_of(op) for op in subgraph.ops]
        self._alive = live_bytes(subgraph)

    def ending_at(self, last: int) -> Prices:
        """The stretch grows backwards, since what each op must compute follows from the ops after it."""
        backwards: list[tuple[Op, Window]] = []
        for place in range(last, max(last - _MAX_OPS, -1), -1):
            if not (window := self._windows[place]):
                break
            backwards.append((self._ops[place], window))
        op = self._ops[last]
        freed = sum(ram_bytes(tensor) for tensor in {*op.operands, *op.outputs} if self.last_read.get(tensor) == last)
        stretch = _GrowingStretch(self, last, len(backwards), self._alive[last] - freed)
        steps = steps_back(backwards, _LAYOUT, lambda tensor: self.last_read[tensor] > last)
        rows = np.array([stretch.grown_by(step) for step in steps]).reshape(-1, len(Prices._fields), len(GRIDS))
        return Prices(*rows.transpose(1, 0, 2))


class _GrowingStretch:
    """Its arrays have a place for each stripe of each grid."""

    def __init__(self, pricer: Pricer, last: int, length: int, alive_after: int) -> None:
        self._pricer = pricer
        self._last = last
        self._place = last + 1
        self._live = np.zeros((length, len(_LAYOUT.places)))
        """The bytes that are alive at each op, with the last op in the first row."""
        self._passing = alive_after
        """The bytes of what is there before the stretch, and still needed after it."""
        self._joined: list[int] = []
        self._inputs: set[Tensor] = set()
        self._work, self._records = np.zeros((2, len(_LAYOUT.places)))
        self._whole_work = self._whole_records = 0
        self._is_empty = np.zeros(len(_LAYOUT.places), bool)

    def grown_by(self, step: Step) -> tuple[Array, Array, Array]:
        """Take in the op before its first. Returns a row of each of the prices."""
        self._place -= 1
        for tensor in step.op.outputs:
            self._write(tensor, step)
        for tensor in step.op.computed:
            if tensor not in self._inputs and self._pricer.last_read[tensor] <= self._last:
                self._inputs.add(tensor)
                self._hold(tensor, ram_bytes(tensor))
        self._run(step)
        self._copy_inputs(step)

        # Since the stretch starts here, it slices what this op reads.
        row = self._last - self._place
        sliced = sum(step.read.areas * _pixel_bytes(image) for image in step.window.images)
        highest = np.maximum(self._live[: row + 1].max(axis=0), self._live[row] + sliced)
        joining = sum(self._joined) + max(self._joined, default=0)
        peaks = np.maximum(np.maximum.reduceat(highest, _GRID_STARTS), joining) + self._passing
        work = self._work + _copying(step.read.areas, step.window.images[0])
        return (
            np.where(np.logical_or.reduceat(self._is_empty, _GRID_STARTS), np.inf, peaks),
            np.maximum(np.add.reduceat(work, _GRID_STARTS) - self._whole_work, _PER_OP),
            np.add.reduceat(self._records + _OP_RECORD_BYTES, _GRID_STARTS) - self._whole_records,
        )

    def _hold(self, tensor: Tensor, size: int) -> None:
        """An input of the stretch stays whole until the last stripe has read it."""
        row = self._last - self._pricer.last_read[tensor]
        self._live[row:] += size
        self._live[:row] += size * _IS_NOT_LAST

    def _write(self, tensor: Tensor, step: Step) -> None:
        last_read = self._pricer.last_read[tensor]
        if tensor in self._inputs:
            self._hold(tensor, -ram_bytes(tensor))
        rows = slice(max(self._last - last_read, 0), self._last - self._place + 1)
        self._live[rows] += step.results.areas * _pixel_bytes(tensor)
        if last_read <= self._last:
            return
        # Later ops read it, so the parts of the stripes that are done wait to be joined.
        shares = _LAYOUT.shares(tensor)
        self._passing -= ram_bytes(tensor)
        self._joined.append(ram_bytes(tensor))
        self._live += _before_each(shares.areas) * _pixel_bytes(tensor)
        self._work += _copying(shares.areas, tensor) * (1 + (_LAYOUT.counts > 1).all(axis=1))
        self._is_empty |= (shares.lengths <= 0).any(axis=1)

    def _run(self, step: Step) -> None:
        scratch = self._pricer.scratch
        whole = device_work(step.op, scratch)
        fixed = _PER_OP + scratch(step.op)
        self._work += fixed + (whole - fixed) * step.results.areas / sides_of(step.op.output).prod()
        self._whole_work += whole
        self._records += record_bytes(step.op)
        self._whole_records += record_bytes(step.op)
        self._live[self._last - self._place] += scratch(step.op)
        self._is_empty |= ((step.read.lengths <= 0) | (step.results.lengths <= 0)).any(axis=1)

    def _copy_inputs(self, step: Step) -> None:
        """Cropping and padding what the op reads."""
        is_padded = (step.reach.areas > step.read.areas) & (step.op.kind not in PADS)
        for image in step.window.images:
            read, padded = (boxes.areas * _pixel_bytes(image) for boxes in (step.read, step.reach))
            # With ops between its writer and this one, another reader has most likely asked for a larger part.
            is_cropped = self._pricer.written_at.get(image, -2) < self._place - 1
            if self._pricer.last_read.get(image) == self._place:
                # The part is freed once it is padded, and so before the result is written.
                padded -= np.minimum(read, step.results.areas * _pixel_bytes(step.op.output))
            self._live[self._last - self._place] += is_cropped * read + is_padded * padded
            self._work += is_cropped * _copying(step.read.areas, image) + is_padded * _copying(step.reach.areas, image)
            self._records += _OP_RECORD_BYTES * (int(is_cropped) + is_padded)


def _pixel_bytes(image: Tensor) -> int:
    return image.shape[0] * image.shape[-1] * item_bytes(image)


def _copying(areas: Array, image: Tensor) -> Array:
    return _PER_OP + PER_VALUE * areas * image.shape[0] * image.shape[-1]


def _before_each(values: Array) -> Array:
    """For each stripe, the sum over the stripes before it in its grid."""
    sums = np.cumsum(values) - values
    return sums - np.repeat(sums[_GRID_STARTS], _STRIPES)
