"""The stages of `quantize`."""

from dataclasses import replace
from typing import Any

from quantkit.calibration.statistics import Statistics
from quantkit.formats.source import Source
from quantkit.pipeline.delivery import deliver
from quantkit.pipeline.reporting import with_reports
from quantkit.pipeline.start import calibrate_task, prepare_task
from quantkit.recipe import Recipe
from quantkit.report.files import Reports
from quantkit.results.model import QuantizedModel, Rescue
from quantkit.runtime.runner import Runner
from quantkit.tuning.rescue import rescue


def quantize(
    source: Source, data: Any, runner: Runner, *, recipe: Recipe, stats: Statistics | None, reports: Reports
) -> QuantizedModel:
    prepared = prepare_task(source, data, recipe, runner, has_statistics=stats is not None)
    calibrated = calibrate_task(prepared, "quantkit quantize", stats)
    candidate = calibrated.quantized(recipe)
    candidate, rescued = rescue(calibrated, candidate)
    result = deliver(prepared, calibrated, candidate)
    if rescued:
        result = _with_rescue(result, rescued)
    return with_reports(result, calibrated, reports)


def _with_rescue(result: QuantizedModel, rescued: Rescue) -> QuantizedModel:
    raised = {at for region in rescued.regions for at in region.at}
    ops = tuple(replace(op, reason="the rescue raised it") if op.at in raised else op for op in result.ops)
    return replace(result, ops=ops, rescue=rescued, warnings=(*result.warnings, *rescued.warnings))
