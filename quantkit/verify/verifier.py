"""Nothing unverified is handed back: check the graph, then run the file."""

from dataclasses import dataclass, field

from quantkit.calibration.errors import QuantkitError, RuntimeFailure, listed
from quantkit.calibration.running.program import Program
from quantkit.comparison.measure import measure
from quantkit.comparison.result import Comparison
from quantkit.graph.model import Model
from quantkit.job import Job
from quantkit.plan.plan import Plan
from quantkit.verify.causes import made_up_samples, missing_op
from quantkit.verify.invariants import breaches

_TIMING_SECONDS = 0.05


@dataclass
class Verdict:
    comparison: Comparison | None = None
    warnings: list[str] = field(default_factory=list)


def check_invariants(model: Model, plan: Plan) -> None:
    if faults := list(breaches(model, plan.choices)):
        raise QuantkitError(
            f"The quantized model would give wrong numbers, so nothing was written: {listed(faults, 3)}. "
            "Keep those ops in float with --keep-float, and please report this."
        )


def verify(job: Job, quantized: Program) -> Verdict:
    if len(job.held):
        comparison = measure(job.runner, job.reference, quantized, job.held, len(job.held), _TIMING_SECONDS)
        return Verdict(comparison, list(comparison.warnings))
    samples = made_up_samples(job.reference)
    try:
        list(job.runner.predict([quantized], samples))
    except RuntimeFailure as failure:
        if name := missing_op(failure):
            return Verdict(
                None, [f"The result was NOT RUN, because the runtime lacks the custom op {name}. Test it yourself."]
            )
        raise QuantkitError(
            f"{failure}\nIt was given made-up inputs. If the model needs real ones, add --data."
        ) from failure
    return Verdict(None, ["Accuracy was NOT CHECKED, because there were no samples. Run `quantkit compare` with some."])
