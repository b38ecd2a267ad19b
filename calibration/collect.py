"""The one way to look inside a model: `collect` answers any number of requests in one pass over the samples."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from typing import Any

from quantkit.calibration.instrument import Instrumented, instrument
from quantkit.calibration.probes import run_probes
from quantkit.calibration.request import Request
from quantkit.formats.programs import export_program
from quantkit.graph.interface import state_of
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.runtime.program import Entry, Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample

logger = logging.getLogger(__name__)

Collected = dict[Request, Any]
"""Each observer's result. A request has none if its tensor never ran, or if its observer found nothing usable."""


def collect(
    model: Model,
    requests: Iterable[Request],
    samples: Iterable[Sample],
    runner: Runner,
    entries: Sequence[Entry],
    *,
    count: int | None = None,
    title: str = "Observing",
) -> Collected:
    """`entries` say how the samples call the model. `count` is the length of a stream, for the progress bar.

    A quantized tensor is observed as the real values that it stands for.
    """
    instrumented = instrument(model, requests)
    program = instrumented_program(instrumented, model, runner, entries)
    kept: dict[int, dict[int, Any]] = defaultdict(dict)

    def keep(number: int, sample: int, values: Array) -> None:
        kept[number][sample] = instrumented.probes[number].thin(sample, values)

    count = len(samples) if isinstance(samples, Sized) else count
    logger.info("%s: %d request(s) in one pass over %s samples.", title, len(instrumented.numbers), count or "all")
    totals = run_probes(runner, program, samples, count, title, keep)
    totals |= kept
    runner.discard(program)

    collected = {}
    for request, numbers in instrumented.numbers.items():
        if all(number in totals for number in numbers):
            collected[request] = request.observer.result(*(totals[number] for number in numbers))
    return {request: result for request, result in collected.items() if result is not None}


def instrumented_program(instrumented: Instrumented, model: Model, runner: Runner, entries: Sequence[Entry]) -> Program:
    """The instrumented model as a file that is called just as the plain `model` is."""
    program = export_program(instrumented.model, runner, "the model")
    exported = {entry.signature: entry for entry in program.entries}
    with_reports = []
    for entry in entries:
        # The types and scales are this model's own. Only the way of calling it is taken over.
        own = exported[entry.signature].with_caches([port.name for port in entry.caches])
        reports = instrumented.reports[own.subgraph]
        with_reports.append(replace(own, feedback=entry.feedback, input_sources=entry.input_sources, reports=reports))
    # The probes' own variables are cleared at each call, so they are not state. XNNPACK gets a growing one wrong.
    return replace(program, entries=tuple(with_reports), state=state_of(model), xnnpack=not instrumented.uses_variables)
