"""The one way to look inside a model: `collect` answers any number of requests in one pass over the samples."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.calibration.instrument import Instrumented, instrument
from quantkit.calibration.observers import Probe, Request
from quantkit.formats.programs import export_program
from quantkit.graph.interface import state_of
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.histogram import Histogram
from quantkit.progress import progress_bar
from quantkit.runtime.program import Entry, ProbeOutput, Program, Reduction, Sample
from quantkit.runtime.runner import Runner

logger = logging.getLogger(__name__)

Collected = dict[Request, Any]
"""Each observer's result. A request has none if its tensor never ran, or if its observer found nothing usable."""

# How two shards' results for one report become one. Shards merge in order, so sums do not depend on the workers.
MERGE: dict[Reduction, Callable[[Any, Any], Any]] = {
    "max": np.fmax,
    "min": np.fmin,
    "mean": lambda first, second: (first[0] + second[0], first[1] + second[1]),
    "histogram": lambda first, second: list(map(Histogram.merge, first, second)),
}


def collect(
    model: Model,
    requests: Iterable[Request],
    samples: Iterable[Sample],
    runner: Runner,
    entries: Sequence[Entry],
    *,
    count: int | None = None,
    title: str = "Observing",
    xnnpack: bool = True,
) -> Collected:
    """`entries` say how the samples call the model. `count` is the length of a stream, for the progress bar.

    A quantized tensor is observed as the real values that it stands for.
    """
    instrumented = instrument(model, requests)
    program = instrumented_program(instrumented, model, runner, entries)
    program = replace(program, xnnpack=program.xnnpack and xnnpack)
    count = len(samples) if isinstance(samples, Sized) else count
    logger.info("%s: %d request(s) in one pass over %s samples.", title, len(instrumented.numbers), count or "all")
    totals = _totals(instrumented.probes, runner, program, samples, count, title)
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
        sizes = {port.name: port.shape for port in entry.caches}
        own = replace(own, caches=tuple(replace(port, shape=sizes[port.name]) for port in own.caches))
        reports = instrumented.reports[own.subgraph]
        own = replace(own, gives=entry.gives, takes=entry.takes, withheld=entry.withheld)
        with_reports.append(replace(own, input_sources=entry.input_sources, reports=reports))
    # The probes' own variables are cleared at each call, so they are not state. XNNPACK gets a growing one wrong.
    return replace(program, entries=tuple(with_reports), state=state_of(model), xnnpack=not instrumented.uses_variables)


def _totals(
    probes: Sequence[Probe], runner: Runner, program: Program, samples: Iterable[Sample], count: int | None, title: str
) -> dict[int, Any]:
    """Each probe's total over all samples, by its number. A probe whose entry point never ran has none."""
    reports = {report.probes[0]: report for entry in program.entries for report in entry.reports}
    merged: dict[ProbeOutput, Any] = {}
    totals: dict[int, Any] = defaultdict(dict)
    done = 0
    with progress_bar(title, count, runner.progress) as advance:
        for shard, results in runner.run("observe", [program], samples):
            for first_probe, result in results:
                report = reports[first_probe]
                if report.reduction == "values":
                    # They are thinned out as they arrive, before they fill the memory.
                    for place, table in result:
                        for number, values in zip(report.probes, _split(report, table), strict=True):
                            totals[number][done + place] = probes[number].thin(done + place, values)
                    continue
                if report.reduction == "histogram":
                    result = [Histogram(*pair) for pair in result]
                merged[report] = MERGE[report.reduction](merged[report], result) if report in merged else result
            done += len(shard)
            advance(len(shard))
    for report, total in merged.items():
        totals.update(zip(report.probes, _by_probe(report, total), strict=True))
    return totals


def _by_probe(report: ProbeOutput, total: Any) -> list[Any]:
    if report.reduction == "histogram":
        return total
    if report.reduction == "mean":
        sums, runs = total
        return _split(report, sums / runs)
    return _split(report, total)


def _split(report: ProbeOutput, joined: Array) -> list[Array]:
    return np.split(joined, np.cumsum(report.widths)[:-1], axis=-1)
