"""The stages of `quantize`."""

from dataclasses import replace
from typing import Any

from quantkit.calibration.statistics import Statistics
from quantkit.evaluation.closeness import measure_of
from quantkit.formats.source import Source
from quantkit.pipeline.delivery import deliver
from quantkit.pipeline.reporting import with_reports
from quantkit.pipeline.start import Prepared, calibrate_task, prepare_task
from quantkit.plan.work import arithmetic_share
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.report.files import Reports
from quantkit.results.model import QuantizedModel, Rescue
from quantkit.runtime.runner import Runner
from quantkit.spelling import spelled
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.narrowing import Narrowing, filled, narrowing_of
from quantkit.tuning.rescue import Rescued, obstacle, rescue

_NO_DAMAGE_SEEN = (
    "the samples that it goes by showed no such damage. The ones that were set aside are harder, or leave the "
    "calibrated ranges, so calibrate on more"
)


def quantize(
    source: Source, data: Any, runner: Runner, *, recipe: Recipe, stats: Statistics | None, reports: Reports
) -> QuantizedModel:
    prepared = prepare_task(source, data, recipe, runner, has_statistics=stats is not None)
    calibrated = calibrate_task(prepared, "quantkit quantize", stats)
    return with_reports(finish(prepared, calibrated), calibrated, reports)


def finish(prepared: Prepared, calibrated: Calibrated) -> QuantizedModel:
    """All that follows calibration, for the task's recipe."""
    narrowing = narrowing_of(calibrated, calibrated.quantized(prepared.task.recipe))
    calibrated, start = narrowing.calibrated, narrowing.start
    if rescued := rescue(calibrated, start, narrowing.is_narrower):
        return _deliver_rescued(prepared, narrowing, rescued)
    chosen = filled(calibrated, start) if narrowing.is_narrower else start
    result = deliver(prepared, calibrated, chosen, narrowing.outcome(chosen))
    if result.damaged:
        result = replace(result, rescue_skipped=spelled(obstacle(calibrated, start) or _NO_DAMAGE_SEEN))
    return result


def _deliver_rescued(prepared: Prepared, narrowing: Narrowing, rescued: Rescued) -> QuantizedModel:
    """Both of the rescue's figures come from the samples that were set aside, once it has made its choice."""
    start = narrowing.start
    before = narrowing.calibrated.checking.evaluate(start.quantized).errors
    made_from, chosen = rescued.calibrated, rescued.candidate
    chosen = filled(made_from, chosen) if narrowing.is_narrower else chosen
    prepared = replace(prepared, task=made_from.task, model=made_from.model)
    result = deliver(prepared, made_from, chosen, narrowing.outcome(chosen))
    assert result.comparison
    outcome = Rescue(
        goal_db=rescued.goal_db,
        before_db=before.sqnr_db,
        after_db=result.comparison.sqnr_db,
        before=measure_of(before.by_task, before.by_task.worst_smooth),
        regions=rescued.regions,
        scheme="" if result.recipe.scheme == start.recipe.scheme else result.recipe.scheme,
        integer_work=arithmetic_share(chosen.planner.model, chosen.plan.choices, INTEGER_SCHEMES),
        widened_io=rescued.widened_io,
        limit=rescued.limit,
    )
    raised = {at for region in outcome.regions for at in region.at}
    ops = tuple(replace(op, reason="the rescue raised it") if op.at in raised else op for op in result.ops)
    return replace(result, ops=ops, rescue=outcome, warnings=(*result.warnings, *outcome.warnings))
