"""Notices samples that do not fit the range that a quantized model's inputs were calibrated for."""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.errors import Finding, Kind, Notice, merged
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.matching import align
from quantkit.graph.model import Edges, Model, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.kernels.measures import sum_of_squares
from quantkit.ops.table import RESHAPES
from quantkit.runtime.program import Program

_ONLY_MOVE_VALUES = (*RESHAPES, "TRANSPOSE", "PAD")
# Calibration clips a few values on purpose. Both shares must be passed: of the values, and of their energy.
_MAX_CLIPPED = 0.01
_MAX_ENERGY_CLIPPED = 0.01
# Samples that span less than this share of the range get only 4 of its 8 bits.
_SLIVER = 1 / 16
# A value this many spans below the range is an attention mask, which is meant to saturate.
_MASK_SPANS = 50
_MASK_BELOW = -1e3
_MISFIT = "The input {}. Prepare the samples as the calibration samples were, or calibrate again on ones like these."


@dataclass
class _Input:
    """What the samples put into one input, and how much of that lies outside its range."""

    name: str
    calibrated: Range
    low: float = math.inf
    high: float = -math.inf
    count: int = 0
    outside: int = 0
    energy: float = 0.0
    excess: float = 0.0

    def see(self, value: Array) -> None:
        floor = min(_MASK_BELOW, self.calibrated.low - _MASK_SPANS * self.calibrated.span)
        if value.min(initial=np.inf) < floor:
            value = value[value >= floor]
        low = float(value.min(initial=np.inf))
        high = float(value.max(initial=-np.inf))
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        self.count += value.size
        self.energy += sum_of_squares(value)
        if low < self.calibrated.low or high > self.calibrated.high:
            excess = value - np.clip(value, *self.calibrated)
            self.outside += int(np.count_nonzero(excess))
            self.excess += sum_of_squares(excess)

    def notice(self) -> Finding | None:
        seen = Range(self.low, self.high)
        low, high = self.calibrated
        ranges = (
            f"the samples run from {seen.low:.3g} to {seen.high:.3g}, and it was calibrated for {low:.3g} to {high:.3g}"
        )
        times = seen.span / self.calibrated.span
        if self.outside > _MAX_CLIPPED * self.count and self.excess > _MAX_ENERGY_CLIPPED * self.energy:
            wider = f" (they are {times:.3g} times as wide)" if times >= 1.5 else ""
            share = f"{100 * self.outside / self.count:.3g}% of its values are clipped"
            return Finding(Kind.SAMPLES, _MISFIT, f"{self.name} SATURATES: {share}, since {ranges}{wider}")
        if seen.low < seen.high and times < _SLIVER:
            return Finding(Kind.SAMPLES, _MISFIT, f"{self.name} uses only {100 * times:.2g}% of its range: {ranges}")
        return None


def _calibrated_range(tensor: Tensor, edges: Edges) -> Range | None:
    """Of an integer input, or of the first cast that a float input reaches unchanged."""
    if tensor.affine:
        return tensor.affine.range
    for op in edges.consumers[tensor] if tensor.is_float else ():
        if op.kind in ("QUANTIZE", *_ONLY_MOVE_VALUES) and (found := _calibrated_range(op.output, edges)):
            return found
    return None


class Saturation:
    """Watches every input that has a calibrated range."""

    def __init__(self, reference: Program, quantized: Program, model: Model) -> None:
        """`model` is the graph of `quantized`."""
        self._inputs: dict[tuple[int, int], _Input] = {}
        partners = align(reference, quantized).program.entries
        for number, (entry, partner) in enumerate(zip(reference.entries, partners, strict=True)):
            graph = model.subgraphs[partner.subgraph]
            edges = Edges(graph)
            fed_back = {target for target, _ in entry.takes}
            prefix = f"{entry.signature}/" if len(partners) > 1 else ""
            for tensor, source in zip(graph.inputs, partner.input_sources, strict=True):
                if source not in fed_back and (found := _calibrated_range(tensor, edges)) and found.span > 0:
                    self._inputs[number, source] = _Input(prefix + entry.inputs[source].name, found)

    def add(self, compared: Compared) -> None:
        for call in compared.sample.calls:
            for position, value in enumerate(call.inputs):
                if (watched := self._inputs.get((call.entry, position))) and value.dtype.kind == "f":
                    watched.see(value)

    def warnings(self) -> list[Notice]:
        return merged(notice for watched in self._inputs.values() if watched.count and (notice := watched.notice()))
