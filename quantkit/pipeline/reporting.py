"""The last stage of the verbs that write a report: measure the layers, and describe the ops."""

from dataclasses import replace
from typing import TypeVar

from quantkit.data.store import Subset
from quantkit.diagnosis.diagnose import diagnose
from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.formats.importer import import_model
from quantkit.formats.source import Source, open_source
from quantkit.graph.model import Model
from quantkit.ops.table import CASTS
from quantkit.pipeline.inspect import inspect
from quantkit.plan.advice import Adviser
from quantkit.recipe import Recipe
from quantkit.report.files import Reports
from quantkit.report.findings import Findings, findings_of
from quantkit.results.diagnosis import Diagnosis
from quantkit.results.model import OpInfo, QuantizedModel
from quantkit.results.tuning import TunedModel
from quantkit.runtime.runner import Runner
from quantkit.tasks.calibrated import Calibrated

_Made = TypeVar("_Made", QuantizedModel, TunedModel)


def with_reports(result: _Made, calibrated: Calibrated, reports: Reports) -> _Made:
    """Writes the reports of a model that was just made. A failure is only a warning, so that the model is not lost."""
    if not reports.wanted:
        return result
    task = calibrated.task
    held = calibrated.samples.checked
    findings: Findings = findings_of(result)
    problems: list[Notice] = []
    if task.reports_layers and len(held):
        made = result.model if isinstance(result, TunedModel) else result
        graph = import_model(open_source(made._plain or made.to_bytes()))
        diagnosis, problems = try_diagnosis(task.runner, task.model, graph, held, calibrated.adviser(result.recipe))
        findings = replace(findings, diagnosis=diagnosis)
    elif reports.explorer is not None:
        text = "No overlay was written, since that takes long for this model. `quantkit compare` writes it."
        problems.append(Notice(Kind.REPORT, text))
    try:
        reports.write(replace(findings, warnings=(*findings.warnings, *problems)), task.source, task.program)
    except QuantkitError as error:
        problems.append(Notice(Kind.REPORT, str(error)))
    return replace(result, warnings=(*result.warnings, *problems))


def try_diagnosis(
    runner: Runner, model: Model, quantized: Model, samples: Subset, adviser: Adviser
) -> tuple[Diagnosis | None, list[Notice]]:
    """The diagnosis or a warning, since a report without its layers is still worth having."""
    try:
        return diagnose(runner, model, quantized, samples, adviser), []
    except QuantkitError as error:
        text = f"The layers could not be measured, so there is no plot or overlay of them: {error}"
        return None, [Notice(Kind.REPORT, text)]


def ops_in(source: Source) -> tuple[OpInfo, ...]:
    """A file does not say why an op is float, but its graph may."""
    inspection = inspect(source, Recipe())
    reasons = {op.at: op.reason for op in inspection.would_stay_float}
    ops = (op for op in inspection.ops if op.type not in CASTS)
    return tuple(replace(op, reason=reasons.get(op.at, "")) if op.precision == "float" else op for op in ops)
