"""The one loop that fits weights. A source gives each weight its data in turn, and a solver fits it to that."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TypeVar

from quantkit.algorithms.algorithm import Candidate, Context
from quantkit.algorithms.fitting.shared import Skips, Weight, weights_of
from quantkit.graph.model import Model, Subgraph, reachable
from quantkit.graph.pages import Spill
from quantkit.progress import progress_bar

_Data = TypeVar("_Data")
Turns = Generator[tuple[Weight, _Data], None, None]
"""Each turn's data is taken once the turns before it are solved, so a layer sees what those now give."""


@dataclass(frozen=True)
class Fitting:
    """One pass over a model's weights."""

    context: Context
    model: Model
    """The float one."""
    quantized: Model
    """A copy, whose layers the solver changes in place."""
    view: Model
    """Of that copy."""
    skips: Skips
    spill: Spill

    @property
    def stateless(self) -> list[Subgraph]:
        """The float model's entry points in which a layer's input is settled once the layers before it are."""
        are_chained = any(len(item.sample.calls) > 1 for item in self.context.samples.fit.items)
        return [] if are_chained or self.context.evaluator.reference.is_stateful else self.model.entry_subgraphs()


def fit_model(
    source: Callable[[Fitting, Sequence[Weight]], Turns[_Data]],
    solve: Callable[[Fitting, Weight, _Data], None],
    context: Context,
    current: Candidate,
    wanted: Callable[[Fitting, Weight], bool] = lambda fitting, weight: True,
) -> Candidate | None:
    """Given a source and a solver, it is an algorithm's `propose`. It returns None if no weight is wanted."""
    quantized = current.quantized.copy()
    view = context.evaluator.view(quantized)
    called = {call.entry for item in context.fitting_samples.items for call in item.sample.calls}
    reached = {op.key for graph in reachable([view.entry_subgraphs()[entry] for entry in called]) for op in graph.ops}
    with closing(Spill()) as spill:
        fitting = Fitting(context, current.planner.model, quantized, view, Skips(), spill)
        found = weights_of(fitting.model, quantized, current.plan, fitting.skips, reached)
        weights = [weight for weight in found if wanted(fitting, weight)]
        if not weights:
            return None
        count = sum(len(weight.users) for weight in weights)
        bar = progress_bar("Fitting", count, context.runner.progress, "layers")
        with bar as advance, closing(source(fitting, weights)) as turns:
            for weight, data in turns:
                solve(fitting, weight, data)
                advance(1)
    return replace(current, quantized=quantized, skipped=fitting.skips.listed())
