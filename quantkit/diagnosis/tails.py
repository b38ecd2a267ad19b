"""Runs a float model from cached activations. A rounding changes nothing before it, so that part need not run again."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from quantkit.data.store import Shelf, Subset
from quantkit.diagnosis.fake_quantization import FakeQuantization, Rounding
from quantkit.evaluation.activation_cache import ActivationCache
from quantkit.evaluation.evaluator import Evaluator
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model, Op, reachable
from quantkit.plan.work import op_work
from quantkit.runtime.program import Call, Sample

# Each cut stores the live tensors of every sample. With this many, a run repeats a sixteenth of the model for nothing.
_MAX_CUTS = 8
# A smaller model runs sooner than its activations are stored and sent. In multiply-adds.
_MIN_WORK = 3e7


class Tail(NamedTuple):
    """A model from some op on, and an evaluator whose samples are the tensors that are live there."""

    model: Model
    evaluator: Evaluator


class Tails:
    def __init__(self, evaluator: Evaluator, model: Model) -> None:
        """The model computes what the evaluator's reference does."""
        self._whole = Tail(model, evaluator)
        self._ops = model.subgraphs[0].ops if _can_be_cut(evaluator, model) else []
        self._op_places = {op.key: place for place, op in enumerate(self._ops)}
        self._tensor_places = {tensor.key: place for place, op in enumerate(self._ops) for tensor in op.outputs}
        self._cuts = [0]
        self._tails = [self._whole]

    def place_of(self, changes: Iterable[FakeQuantization]) -> int:
        """Of the first op that they touch."""
        places = (
            self._tensor_places.get(item.tensor, 0) if isinstance(item, Rounding) else self._op_places.get(item.op, 0)
            for item in changes
        )
        return min(places, default=0)

    def cut_for(self, places: Sequence[int]) -> None:
        """Runs the model once, and keeps what is live before the first of the places in each stretch of its work."""
        work = [0, *itertools.accumulate(map(op_work, self._ops))]
        firsts: dict[int, int] = {}
        for place in sorted(places):
            firsts.setdefault(_MAX_CUTS * work[place] // max(work[-1], 1), place)
        cuts = [place for stretch, place in firsts.items() if stretch and not _expands_constant(self._ops[place])]
        if cuts and self._whole.evaluator.cache_reference():
            for place, tail in self._tails_at(cuts):
                self._cuts.append(place)
                self._tails.append(tail)

    def _tails_at(self, cuts: Sequence[int]) -> Iterator[tuple[int, Tail]]:
        model, evaluator = self._whole
        assert isinstance(evaluator.samples, Subset)
        cache = ActivationCache(model.subgraphs[0], evaluator.runner, evaluator.samples, keeps_outputs=True)
        shelf = Shelf(evaluator.runner.scratch_file)
        for place in cuts:
            cache.run_before(self._ops[place])
            rest = cache.rest()
            if all(tensor.is_static and tensor.dtype in ("float32", "int32", "bool") for tensor in rest.inputs):
                rows = zip(*(cache.all_values(tensor) for tensor in rest.inputs), strict=True)
                kept = [shelf.keep(Sample((Call(0, tuple(value.copy() for value in row)),))) for row in rows]
                tail = Model(reachable([rest]))
                yield place, Tail(tail, evaluator.from_inside(Subset(kept), entries_of(tail)))
        cache.close()

    def number_at(self, place: int) -> int:
        """Of the shortest tail that holds this op."""
        return bisect.bisect_right(self._cuts, place) - 1

    def __getitem__(self, number: int) -> Tail:
        return self._tails[number]


def _can_be_cut(evaluator: Evaluator, model: Model) -> bool:
    """State, loops and several entry points tie a model's ops together in ways that its order does not show."""
    samples = evaluator.samples
    if len(model.subgraphs) > 1 or evaluator.reference.is_stateful or not isinstance(samples, Subset):
        return False
    is_large = sum(map(op_work, model.ops())) >= _MIN_WORK
    is_plain = all(tensor.is_static for tensor in model.subgraphs[0].inputs)
    return is_large and is_plain and all(len(item.sample.calls) == 1 for item in samples.items)


def _expands_constant(op: Op) -> bool:
    return op.kind == "DEQUANTIZE" and op.input(0).data is not None
