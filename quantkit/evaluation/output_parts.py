"""Numbers the parts of all outputs in one series. Errors are kept by that number."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from quantkit.analysis.parts import Tracer
from quantkit.evaluation.detection import splits
from quantkit.evaluation.detection.grids import Declared, find_grid, photo_size
from quantkit.evaluation.detection.lists import DetectionList, find_list, paired
from quantkit.evaluation.matching import holds_reals
from quantkit.evaluation.measures import SIGNAL, Answer
from quantkit.evaluation.parts import WHOLE, Part, grid_parts, joined_parts, list_parts, measured_parts, parts_within
from quantkit.graph.model import Model, Subgraph
from quantkit.kernels import Array
from quantkit.runtime.program import Entry, Program, Sample
from quantkit.runtime.runner import Outputs

_log = logging.getLogger(__name__)

# Of the calls of long sequences, so many are looked at, evenly spaced.
_MAX_CALLS = 128

Key = tuple[int, int]
"""An entry point, and a position among its outputs."""


def is_numeric(value: Array) -> bool:
    return value.dtype.kind in "biuf"


@dataclass(frozen=True)
class Layout:
    """What is known of the outputs of one entry point."""

    parts: Mapping[int, Sequence[Part]] = field(default_factory=dict)
    """By position. An output that is not listed is measured whole."""
    ranks: Mapping[int, int] = field(default_factory=dict)
    """How many axes each output had when it ran."""
    detections: DetectionList | None = None
    declared: Declared = field(default_factory=Declared)


class OutputParts:
    """Figures that are to be added or compared must come from evaluators that share one of these."""

    def __init__(self, entries: Sequence[Entry], layouts: Sequence[Layout] = (), only: Collection[Key] = ()) -> None:
        """Without layouts, each output is one part. With `only`, no other output is judged."""
        self._only = only
        self.answers: Sequence[Answer] = ()
        """What the task reads from the outputs. The parts that none of these judges are plain signals."""
        self.entries = entries
        self.layouts = list(layouts) or [Layout() for _ in entries]
        self.keys: list[Key] = []
        """The output of each part."""
        self._parts: list[Part] = []
        self.of_output: dict[Key, range] = {}
        for number, entry in enumerate(entries):
            for place in range(len(entry.outputs)):
                parts = self.layouts[number].parts.get(place, [WHOLE])
                self.of_output[number, place] = range(len(self.keys), len(self.keys) + len(parts))
                self.keys += [(number, place)] * len(parts)
                self._parts += parts
        self.real: Array = np.array([self._is_real(part) for part in range(len(self))], bool)
        """Whether each holds quantities, and not indices or booleans."""
        # The distance between two indices means little, so those count only in a model that gives nothing else.
        self.judged: Array = self.real if self.real.any() else ~self.real

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: int) -> Part:
        return self._parts[part]

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts)

    def _is_real(self, part: int) -> bool:
        number, place = key = self.keys[part]
        if self._only:
            return key in self._only
        return holds_reals(self.entries[number].outputs[place]) and not self[part].indices

    @property
    def signals(self) -> Array:
        """Which parts are judged by their SQNR, for want of a measure of the task."""
        answered = {part for answer in self.answers for part in answer.parts}
        return self.judged & np.array([part not in answered for part in range(len(self))], bool)

    def answer_of(self, key: Key) -> Answer | None:
        return next((answer for answer in self.answers if answer.entry == key[0] and key[1] in answer.places), None)

    def task_of(self, key: Key) -> str:
        answer = self.answer_of(key)
        return answer.task if answer else SIGNAL

    def name(self, key: Key) -> str:
        """Of an output."""
        entry = self.entries[key[0]]
        prefix = f"{entry.signature}/" if len(self.entries) > 1 else ""
        return prefix + entry.outputs[key[1]].name

    def part_name(self, part: int) -> str:
        """The output's name and the part's index, such as output[..., 4:85]."""
        number, place = self.keys[part]
        return self.name((number, place)) + self[part].index_text(self.layouts[number].ranks.get(place, 0))

    def title(self, part: int) -> str:
        """For a sentence: the part's name, and what it holds."""
        holds = self[part].holds
        return self.part_name(part) + (f" ({holds})" if holds else "")

    def pairs(self, sample: Sample, expected: Outputs, actual: Outputs) -> list[tuple[Key, Array, Array]]:
        """Each numeric output from both models, over all calls, with lists of detections paired by object."""
        calls: dict[int, list[tuple[Sequence[Array], Sequence[Array]]]] = defaultdict(list)
        for call, wanted, got in zip(sample.calls, expected, actual, strict=True):
            detections = self.layouts[call.entry].detections
            calls[call.entry].append(paired(detections, wanted, got) if detections else (wanted, got))
        found = []
        for entry, both in calls.items():
            for place in range(len(self.entries[entry].outputs)):
                firsts = [wanted[place] for wanted, _ in both]
                seconds = [got[place] for _, got in both]
                if is_numeric(firsts[0]) and is_numeric(seconds[0]):
                    key = (entry, place)
                    found += [(key, first, second) for first, second in self._joined(key, firsts, seconds)]
        return found

    def _joined(self, key: Key, firsts: list[Array], seconds: list[Array]) -> Iterable[tuple[Array, Array]]:
        """The calls of a sequence as one batch, which is quicker to measure. Faulty ones stay apart, to be counted."""
        is_batch = len(firsts) > 1 and self[self.of_output[key][0]].axis != 0
        if is_batch and len({value.shape for value in firsts + seconds}) == 1:
            join = np.concatenate if firsts[0].ndim else np.stack
            if np.isfinite(second := join(seconds)).all():
                return [(join(firsts), second)]
        return zip(firsts, seconds, strict=True)


def find_parts(program: Program, graph: Model, survey: Sequence[tuple[Sample, Outputs]]) -> OutputParts:
    """`survey` is a few samples with the float model's outputs, and `program` and `graph` are that model."""
    entries = program.entries
    calls: dict[int, list[list[Array]]] = defaultdict(list)
    sizes: dict[int, tuple[int, int] | None] = {}
    for sample, outputs in survey:
        for call, values in zip(sample.calls, outputs, strict=True):
            calls[call.entry].append(values)
            if call.entry not in sizes:
                sizes[call.entry] = photo_size(entries[call.entry], call.inputs)
    layouts = [
        _layout(entry, subgraph, calls[number], sizes.get(number), Declared.of(program, entry))
        for number, (entry, subgraph) in enumerate(zip(entries, graph.entry_subgraphs(), strict=True))
    ]
    parts = OutputParts(entries, layouts)
    for key, numbers in parts.of_output.items():
        if len(numbers) > 1:
            _log.info("%s is measured in parts: %s", parts.name(key), ", ".join(map(parts.title, numbers)))
    if any(layout.detections for layout in layouts):
        _log.info("The outputs are a list of detections, which is compared as a set")
    return parts


def _layout(
    entry: Entry, graph: Subgraph, calls: list[list[Array]], size: tuple[int, int] | None, declared: Declared
) -> Layout:
    """A signature that the first samples did not call has no values to go by, but it still has its graph."""
    calls = calls[:: len(calls) // _MAX_CALLS + 1]
    detections = find_list(graph, calls)
    tracer = Tracer(graph)
    of_grids = _grid_parts(entry, calls, size, declared) if calls else {}
    parts = {}
    shapes = [value.shape for value in calls[0]] if calls else [port.shape for port in entry.outputs]
    for place, port in enumerate(entry.outputs):
        values = [outputs[place] for outputs in calls]
        if detections and place in (*detections.outputs, detections.count):
            parts[place] = list_parts(detections, place, shapes[place])
        elif place in of_grids:
            parts[place] = of_grids[place]
        elif joined := joined_parts(tracer, graph.outputs[place], values):
            parts[place] = joined
        elif values:
            parts[place] = measured_parts(values, port.shape_signature)
    return Layout(parts, dict(enumerate(map(len, shapes))), detections, declared)


def _grid_parts(
    entry: Entry, calls: list[list[Array]], size: tuple[int, int] | None, declared: Declared
) -> dict[int, list[Part]]:
    """The parts of each output that is a YOLO head's, or a piece that --split-outputs cut from one."""
    found = {}
    for group in splits.output_groups(entry):
        values = [splits.joined(outputs, group) for outputs in calls]
        if (grid := find_grid(values, size, declared)) is None:
            continue
        whole = grid_parts(grid, values[0].shape[grid.axis])
        start = 0
        for place in group:
            width = calls[0][place].shape[grid.axis]
            found[place] = parts_within(whole, start, start + width)
            # Pieces that are cut between rows each have all columns.
            start = (start + width) % values[0].shape[grid.axis]
    return found
