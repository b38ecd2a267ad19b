"""From an evaluation to the Comparison that users read."""

import os

from quantkit.calibration.runtime.program import Program
from quantkit.errors import Notice, merged
from quantkit.evaluation import alarms
from quantkit.evaluation.agreement import Agreement
from quantkit.evaluation.changes import Changes
from quantkit.evaluation.evaluator import Evaluator, Watcher
from quantkit.evaluation.matching import align
from quantkit.evaluation.outputs import OutputFigures
from quantkit.evaluation.saturation import Saturation
from quantkit.evaluation.scoring import Scoring, TaskScores, require_values
from quantkit.results.comparison import Comparison

_PAIRED_IN_ORDER = "Neither names nor shapes tell {} apart, so they were paired in order."


def measure(evaluator: Evaluator, quantized: Program, timing: float, held_out: bool = True) -> Comparison:
    """`timing` is how many seconds to spend on latency. `held_out` is false if these samples alone set the ranges."""
    scoring = Scoring(evaluator, (), None)
    return measure_task(evaluator, quantized, timing, scoring, held_out=held_out)[0]


def measure_task(
    evaluator: Evaluator,
    quantized: Program,
    timing: float,
    scoring: Scoring,
    saturation: Saturation | None = None,
    held_out: bool = True,
) -> tuple[Comparison, TaskScores]:
    """As `measure`, with the task's own metrics. `saturation` watches the samples, if they are new to the model."""
    reference = evaluator.reference
    figures = OutputFigures()
    agreement = Agreement(scoring.task.detector) if scoring.task.detector else None
    changes = Changes(scoring, agreement)
    watchers: list[Watcher] = [figures, scoring, *([agreement] if agreement else []), changes]
    errors = evaluator.evaluate(quantized, watchers, "Comparing").errors
    require_values(errors)
    outputs = figures.results(errors)
    scores = scoring.results()
    detections = agreement.result() if agreement else None

    aligned = align(reference, quantized)
    request = {"sample": evaluator.survey[0][0].message, "seconds": timing}
    latencies = evaluator.runner.ask("latency", [reference, aligned.program], request)

    saturates = bool(saturation and saturation.warnings())
    damage = [
        *alarms.far_parts(errors, aligned, saturates),
        *alarms.lost_variation(errors),
        *alarms.changed_answers(outputs, scores, detections),
    ]
    doubts = [
        *alarms.uncompared(errors, figures.reached),
        *alarms.no_grounds(scores, detections, len(errors), held_out),
        *(Notice(_PAIRED_IN_ORDER, name) for name in aligned.guessed),
    ]
    comparison = Comparison(
        samples=len(errors),
        held_out=held_out,
        outputs=outputs,
        sqnr_db=errors.sqnr_db,
        worst=errors.columns.title(errors.worst),
        far=bool(damage),
        **(scores.classifier[1].figures() if scores.classifier else {}),
        float_at_chance=any(metric.float_at_chance for metric in scores.against_labels),
        metrics=scores.metrics,
        detections=detections,
        changed_most=changes.worst(errors, scores.classifier),
        float_bytes=os.path.getsize(reference.path),
        quantized_bytes=os.path.getsize(quantized.path),
        float_latency_ms=1000 * latencies[0],
        quantized_latency_ms=1000 * latencies[1],
        runtime=quantized.runtime,
        warnings=(*merged([*damage, *doubts]), *scores.warnings),
    )
    return comparison, scores
