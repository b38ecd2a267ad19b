"""Runs an instrumented model over samples, and merges what the workers saw."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.histogram import Histogram
from quantkit.progress import progress_bar
from quantkit.runtime.program import ProbeOutput, Program, Reduction
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample

OnValues = Callable[[int, int, Array], None]
"""Takes a probe's number, a sample's number, and that probe's values on that sample as [run, value]."""

# How two shards' results for one report become one. Shards merge in order, so sums do not depend on the workers.
MERGE: dict[Reduction, Callable[[Any, Any], Any]] = {
    "max": np.fmax,
    "min": np.fmin,
    "mean": lambda first, second: (first[0] + second[0], first[1] + second[1]),
    "histogram": lambda first, second: list(map(Histogram.merge, first, second)),
}


def run_probes(
    runner: Runner, program: Program, samples: Iterable[Sample], count: int | None, title: str, on_values: OnValues
) -> dict[int, Any]:
    """Each probe's reduction over all samples, by its number. A probe whose entry point never ran has none.

    Probes that keep their values have no reduction. Theirs go to `on_values` as they arrive, so that the caller can
    thin them out before they fill the memory.
    """
    reports = {report.probes[0]: report for entry in program.entries for report in entry.reports}
    totals: dict[ProbeOutput, Any] = {}
    done = 0
    with progress_bar(title, count, runner.progress) as advance:
        for shard, results in runner.run("observe", [program], samples):
            for first_probe, result in results:
                report = reports[first_probe]
                if report.reduction == "values":
                    _pass_values(report, result, done, on_values)
                    continue
                if report.reduction == "histogram":
                    result = [Histogram(*pair) for pair in result]
                totals[report] = MERGE[report.reduction](totals[report], result) if report in totals else result
            done += len(shard)
            advance(len(shard))
    return {
        probe: value
        for report, total in totals.items()
        for probe, value in zip(report.probes, _by_probe(report, total), strict=True)
    }


def _pass_values(report: ProbeOutput, tables: list[tuple[int, Array]], first_sample: int, on_values: OnValues) -> None:
    for place, table in tables:
        for probe, columns in zip(report.probes, _split(report, table), strict=True):
            on_values(probe, first_sample + place, columns)


def _by_probe(report: ProbeOutput, total: Any) -> list[Any]:
    if report.reduction == "histogram":
        return total
    if report.reduction == "mean":
        sums, runs = total
        return _split(report, sums / runs)
    return _split(report, total)


def _split(report: ProbeOutput, joined: Array) -> list[Array]:
    return np.split(joined, np.cumsum(report.widths)[:-1], axis=-1)
