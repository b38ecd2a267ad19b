"""What there is to go by when an entry point's outputs are recognized."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from quantkit.evaluation.detection.grids import photo_size
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally
from quantkit.evaluation.output_parts import OutputParts
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.runtime.program import Entry, Sample
from quantkit.runtime.runner import Outputs

# These move, pick or convert values, and leave what they mean alone.
_KEEPS_MEANING = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER"),
    *("QUANTIZE", "DEQUANTIZE", "CAST", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
_LINEAR = {"FULLY_CONNECTED", "CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL", "ADD"}


@dataclass
class FloatOutputs:
    """One entry point of the float model, and its outputs on a few samples."""

    parts: OutputParts
    number: int
    graph: Subgraph
    survey: Sequence[tuple[Sample, Outputs]]
    """The samples that call it."""
    is_told: bool
    """Whether the user named the task. Any output that could be of that kind is then taken as such."""
    trusts_labels: bool
    """Labels may help to read a test set. A model's bytes must not depend on them."""
    _taken: set[int] = field(default_factory=set)

    @property
    def entry(self) -> Entry:
        return self.parts.entries[self.number]

    @cached_property
    def calls(self) -> Calls:
        pairs = (pair for sample, outputs in self.survey for pair in zip(sample.calls, outputs, strict=True))
        return [values for call, values in pairs if call.entry == self.number]

    @cached_property
    def photo(self) -> tuple[int, int] | None:
        """The input's width and height, if it is a photo."""
        call = next(call for call in self.survey[0][0].calls if call.entry == self.number)
        return photo_size(self.entry, call.inputs)

    def free(self, kinds: str = "f") -> list[int]:
        """The outputs that no answer has taken, and that always hold values of these NumPy kinds."""
        places = (place for place in self.entry.answers if place not in self._taken)
        return [p for p in places if all(call[p].dtype.kind in kinds and call[p].size for call in self.calls)]

    def values(self, place: int) -> list[Array]:
        return [outputs[place] for outputs in self.calls]

    def flat_width(self, place: int) -> int:
        """The length of an output that is one vector for each item of its batch. It is 0 for any other."""
        shapes = {value.shape[value.ndim > 1 :] for value in self.values(place)}
        sides = [size for size in next(iter(shapes)) if size > 1]
        return max(sides, default=1) if len(shapes) == 1 and len(sides) <= 1 else 0

    def is_named(self, place: int, pattern: str) -> bool:
        """Converters put the names of earlier layers into a tensor's, so only the end of a name counts."""
        port = self.entry.outputs[place]
        return any(re.search(pattern, name.rpartition("/")[2], re.IGNORECASE) for name in (port.name, port.tensor_name))

    @cached_property
    def _producer(self) -> dict[Tensor, Op]:
        return Edges(self.graph).producer

    def last_op(self, place: int) -> Op | None:
        """The one that computes an output's values."""
        op = self._producer.get(self.graph.outputs[place])
        while op and op.kind in _KEEPS_MEANING:
            op = self._producer.get(op.input(0))
        return op

    def is_made_by(self, place: int, *kinds: str) -> bool:
        op = self.last_op(place)
        return op is not None and op.kind in kinds

    def is_linear(self, place: int) -> bool:
        """Whether a layer gives it, with no activation."""
        op = self.last_op(place)
        return op is not None and op.kind in _LINEAR and not op.options.get("fusedActivationFunction")

    def parts_of(self, *places: int) -> list[int]:
        return [part for place in places for part in self.parts.of_output[self.number, place]]

    def take(
        self,
        task: str,
        places: Sequence[int],
        gauges: Sequence[Gauge],
        tally: Callable[[Calls, Calls], Tally],
        parts: Sequence[int] | None = None,
    ) -> Answer:
        """An answer from these outputs. Unless it names its `parts`, it judges all of them."""
        self._taken.update(places)
        return Answer(
            task=task,
            entry=self.number,
            places=tuple(places),
            output=self.parts.name((self.number, places[0])),
            parts=frozenset(self.parts_of(*places) if parts is None else parts),
            gauges=tuple(gauges),
            tally=tally,
        )


def rows_of(values: Sequence[Array], width: int) -> Array:
    """All values as [row, column]."""
    return np.concatenate([value.reshape(-1, width) for value in values])


def comparable(place: int, expected: Calls, actual: Calls) -> list[tuple[Array, Array]]:
    """One output from both models, in the calls where the shapes agree. The SQNR reports the others."""
    pairs = ((first[place], second[place]) for first, second in zip(expected, actual, strict=True))
    return [(wanted, got) for wanted, got in pairs if wanted.shape == got.shape and wanted.size]


def paired_rows(place: int, width: int, expected: Calls, actual: Calls) -> tuple[Array, Array]:
    """The same as [row, column], without the rows that hold a NaN or an infinity other than a masked logit's."""
    pairs = [pair for pair in comparable(place, expected, actual) if pair[0].size % width == 0]
    if not pairs:
        return np.zeros((0, width)), np.zeros((0, width))
    wanted, got = (rows_of(side, width) for side in zip(*pairs, strict=True))
    usable = np.isfinite(wanted.max(axis=1)) & np.isfinite(got.max(axis=1))
    return (wanted, got) if usable.all() else (wanted[usable], got[usable])
