"""From an evaluation to the Comparison that users read."""

import os

from quantkit.errors import Notice, merged
from quantkit.evaluation import alarms
from quantkit.evaluation.changes import Changes
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.evidence import Observations, Witnesses
from quantkit.evaluation.matching import align
from quantkit.evaluation.saturation import Saturation
from quantkit.evaluation.scoring import Scoring
from quantkit.plan.advice import Adviser
from quantkit.results.comparison import Comparison
from quantkit.runtime.program import Program

_PAIRED_IN_ORDER = "Neither names nor shapes tell {} apart, so they were paired in order."


def measure(
    evaluator: Evaluator,
    quantized: Program,
    timing: float,
    scoring: Scoring,
    adviser: Adviser,
    saturation: Saturation | None = None,
    held_out: bool = True,
) -> tuple[Comparison, Observations]:
    """`timing` is how many seconds to spend on latency. `held_out` is false if these samples alone set the ranges.

    `saturation` watches the samples, if they are new to the model.
    """
    reference = evaluator.reference
    witnesses = Witnesses(scoring)
    changes = Changes(scoring, witnesses.agreement)
    errors = evaluator.evaluate(quantized, [witnesses, changes], "Comparing").errors
    seen = witnesses.observations(errors)
    scores = seen.scores

    aligned = align(reference, quantized)
    request = {"sample": evaluator.survey[0][0].message, "seconds": timing}
    latencies = evaluator.runner.ask("latency", [reference, aligned.program], request)

    saturates = bool(saturation and saturation.warnings())
    damage = list(alarms.damage(seen, aligned, saturates, adviser))
    doubts = [
        *alarms.uncompared(errors, witnesses.figures.reached),
        *alarms.no_grounds(seen, held_out),
        *(Notice(_PAIRED_IN_ORDER, name) for name in aligned.guessed),
    ]
    comparison = Comparison(
        samples=len(errors),
        held_out=held_out,
        outputs=seen.outputs,
        sqnr_db=errors.sqnr_db,
        worst=errors.columns.title(errors.worst),
        far=bool(damage),
        **(scores.classifier[1].figures() if scores.classifier else {}),
        float_at_chance=any(metric.float_at_chance for metric in scores.against_labels),
        metrics=scores.metrics,
        detections=seen.detections,
        changed_most=changes.worst(errors, scores.classifier),
        float_bytes=os.path.getsize(reference.path),
        quantized_bytes=os.path.getsize(quantized.path),
        float_latency_ms=1000 * latencies[0],
        quantized_latency_ms=1000 * latencies[1],
        runtime=quantized.runtime,
        warnings=(*merged([*damage, *doubts]), *scores.warnings),
    )
    return comparison, seen
