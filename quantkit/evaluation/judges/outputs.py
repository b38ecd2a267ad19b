"""Judges any model by the measures of its task and the SQNR of its plain signals, and scores it against labels."""

import math

from quantkit.errors import Finding, Kind, Notice, QuantkitError, merged
from quantkit.evaluation import alarms, closeness
from quantkit.evaluation.agreement import Agreement
from quantkit.evaluation.budget import NEEDS_LABELS
from quantkit.evaluation.changes import Changes
from quantkit.evaluation.evaluator import Compared, Evaluator, Watcher, parts_in
from quantkit.evaluation.judges.judge import Evidence, Judge, Question
from quantkit.evaluation.measures import DAMAGED_DB
from quantkit.evaluation.metrics import metric_specs
from quantkit.evaluation.metrics.transcripts import WER
from quantkit.evaluation.observations import Observations, Variety
from quantkit.evaluation.outputs import OutputFigures
from quantkit.evaluation.saturation import Saturation
from quantkit.evaluation.scoring import Scoring, require_values
from quantkit.graph.model import Model
from quantkit.runtime.program import Program

# Some samples may lack a label, but a run that has none should not go through a large test set before it says so.
_SAMPLES_TO_FIND_A_LABEL = 1000
_PAIRED_IN_ORDER = "Neither names nor shapes tell {} apart, so they were paired in order."
_LABELS_ARE_NO_CLASSES = (
    "The labels were not used: they are not one class for each row of scores. Give --metric map for boxes, "
    "iou for masks, or mae or rmse for real values of an output's size."
)
_LABELS_DO_NOT_FIT = "The labels were not used, since they do not fit this metric."


class _Labels:
    """Notes whether any sample has a label."""

    def __init__(self, are_needed: bool) -> None:
        self.found = False
        self._are_needed = are_needed
        self._count = 0

    def add(self, compared: Compared) -> None:
        self.found |= compared.sample.labelled
        self._count += 1
        if self._are_needed and not self.found and self._count == _SAMPLES_TO_FIND_A_LABEL:
            raise QuantkitError(f"The first {self._count} samples have no label. {NEEDS_LABELS}")


def _examine(evaluator: Evaluator, candidate: Model | Program, question: Question) -> Evidence:
    budget = question.budget
    reference = evaluator.reference
    has_transcripts = question.alphabet and any(sample.transcript for sample, _ in evaluator.survey)
    specs = budget.specs or (metric_specs(WER) if has_transcripts else ())
    scoring = Scoring(evaluator, specs, budget.layout, budget.max_drop is not None, question.alphabet)
    outputs = OutputFigures()
    agreement = Agreement(scoring.survey.detector) if scoring.survey.detector else None
    variety = Variety()
    changes = Changes(scoring, agreement)
    labels = _Labels(budget.needs_labels and len(reference.entries) == 1)
    saturation = None
    if question.tested_graph and isinstance(candidate, Program):
        saturation = Saturation(reference, candidate, question.tested_graph)
    watchers: list[Watcher | None] = [outputs, scoring, agreement, variety, changes, labels, saturation]
    evaluation = evaluator.evaluate(candidate, list(filter(None, watchers)), "Comparing")
    errors = evaluation.errors
    require_values(errors)
    scores = scoring.results()
    detections = agreement.result() if agreement else None
    seen = Observations(errors, outputs.results(errors), scores, detections, variety.finding())

    misfits = saturation.warnings() if saturation else []
    damage = list(alarms.damage(seen, evaluation.aligned, bool(misfits), question.adviser))
    doubts = [
        *(closeness.doubts(errors.by_task) if errors.parts.real.any() and not damage else ()),
        *alarms.uncompared(errors, outputs.reached),
        *alarms.no_grounds(seen),
        *(Finding(Kind.NO_GROUNDS, _PAIRED_IN_ORDER, name) for name in evaluation.aligned.guessed),
    ]
    warnings = [*misfits, *merged([*damage, *doubts]), *scores.warnings]
    was_skipped = any(warning.kind is Kind.NOT_CHECKED for warning in scores.warnings)
    if question.tested_graph and labels.found and not scores.against_labels and not was_skipped:
        warnings.append(Notice(Kind.LABELS, _LABELS_DO_NOT_FIT if budget.specs else _LABELS_ARE_NO_CLASSES))
    mark_db = DAMAGED_DB if budget.min_sqnr is None else min(DAMAGED_DB, budget.min_sqnr)
    return Evidence(
        errors=errors,
        size_bytes=evaluation.size_bytes,
        damage=tuple(seen.damage(mark_db)),
        no_grounds=tuple(filter(None, [seen.constant, seen.nothing_detected])),
        room_db=errors.by_task.db - mark_db if errors.parts.real.any() or errors.parts.answers else math.inf,
        scores=scores,
        figures={
            "outputs": seen.outputs,
            "sqnr_db": errors.sqnr_db,
            "worst": errors.parts.title(errors.by_sqnr.worst),
            "float_at_chance": any(metric.float_at_chance for metric in scores.against_labels),
            "metrics": scores.metrics,
            "detections": seen.detections,
            "changed_most": changes.worst(errors, scores.classifier),
            "changed_transcripts": scores.changed,
            **closeness.task_figures(errors.by_task, bool(damage), errors.by_sqnr.low_db),
            **(scores.classifier[1].figures() if scores.classifier else {}),
        },
        warnings=tuple(warnings),
    )


JUDGE = Judge(
    suits=lambda program: True,
    specificity=0,
    parts=parts_in,
    examine=_examine,
    budgets=frozenset(["min_sqnr", "max_drop", "metric", "text_metric"]),
    other_budgets="--max-kl is for a language model with text as --data. Use --min-sqnr.",
)
