"""Nothing unverified is handed back: check the graph, then run the file."""

import logging
from dataclasses import dataclass, replace

from quantkit.errors import Kind, Notice, QuantkitError, RuntimeFailure, listed
from quantkit.graph.model import Model
from quantkit.plan.advice import Adviser
from quantkit.plan.plan import Plan
from quantkit.results.comparison import Comparison
from quantkit.runtime.program import Program
from quantkit.runtime.runner import available_cores
from quantkit.targets.catalog import target_of
from quantkit.targets.deployment import Deployment, TrialRun
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.measuring import measure, on_calibration_samples
from quantkit.tasks.task import Task, Tryout
from quantkit.verify.causes import missing_op, run_on_made_up_samples
from quantkit.verify.invariants import breaches
from quantkit.verify.kernel_sets import verify_without_xnnpack
from quantkit.verify.reference import reference_beside

_log = logging.getLogger(__name__)

# On how many samples the float model must agree between two runtimes. A wrong kernel shows on nearly any.
_AGREEMENT_SAMPLES = 2
_NOT_CHECKED = "Accuracy was NOT CHECKED, because there were no samples. Run `quantkit compare` with some."


@dataclass(frozen=True)
class Verified:
    comparison: Comparison | None
    """None if there were no samples."""
    deployment: Deployment
    warnings: list[Notice]


def check_invariants(model: Model, plan: Plan) -> None:
    """Refuse a graph that breaks what kernels assume without checking, since running it might not show the fault."""
    if faults := list(breaches(model, plan.choices)):
        raise QuantkitError(
            f"The quantized model would give wrong numbers, so nothing was written: {listed(faults, 3)}. "
            "Keep those ops in float with --keep-float, and please report this."
        )


def verify(calibrated: Calibrated, quantized: Program, graph: Model, size_bytes: int, adviser: Adviser) -> Verified:
    """Run the result on its target and on the other kernels that it may meet, and let the target examine it."""
    task = calibrated.task
    held = calibrated.samples.held
    target = target_of(task.recipe)
    located, warnings = target.locate(target, task.runner, task.driven(quantized, graph))
    _log.info("Verifying the result for %s on %s", target.name, located.runtime)
    comparison = None
    if len(held):
        tryout = task.tryout(located, graph, held)
        comparison, notes = _measure(calibrated, tryout, graph, size_bytes, adviser)
    elif len(calibrated.samples.made_up):
        tryout, notes = (
            task.tryout(located, graph, calibrated.samples.made_up),
            [Notice(Kind.NOT_CHECKED, _NOT_CHECKED)],
        )
    else:
        tryout, notes = _run_on_made_up_inputs(task, located)
    findings = target.examine(TrialRun(task.runner, tryout.examined, graph, tryout.sample, task.recipe.max_ram))
    warnings = [*warnings, *notes, *findings.warnings]
    if not tryout.sample:
        return Verified(comparison, findings.deployment, warnings)
    deployment = replace(findings.deployment, verified_on=located.runtime)
    # Micro has only one set of kernels that runs on this computer.
    if target.runtime != "micro":
        # What a GPU does not take falls to the CPU.
        on_cpu = replace(tryout.whole, runtime="litert", python="") if located.runtime == "gpu" else tryout.whole
        found = verify_without_xnnpack(calibrated.evaluator, held, on_cpu, graph, tryout.calls)
        ran = found.deployment
        deployment = replace(deployment, kernel_sets=ran.kernel_sets, xnnpack_only=ran.xnnpack_only)
        warnings += found.warnings
    return Verified(comparison, deployment, warnings)


def _measure(
    calibrated: Calibrated, tryout: Tryout, graph: Model, size_bytes: int, adviser: Adviser
) -> tuple[Comparison, list[Notice]]:
    """Compare with the float model on the samples that were set aside."""
    usual = calibrated.checking
    checked = calibrated.samples.checked
    reference, notes = reference_beside(usual.runner, usual.reference, tryout.judged, checked[:_AGREEMENT_SAMPLES])
    evaluator = usual if reference == usual.reference else usual.on(checked, reference)
    in_sample = calibrated.samples.tuning.checked_on == "calibration"
    try:
        comparison = measure(
            calibrated.task,
            evaluator,
            tryout.whole,
            graph,
            size_bytes,
            adviser,
            calibrated.budget,
            judged=tryout.judged,
            in_sample=in_sample,
        )
    except RuntimeFailure as failure:
        if tryout.whole.runtime == usual.reference.runtime:
            raise
        advice = adviser.advice("changing that op", {"target": "litert"})
        raise QuantkitError(failure, f"Nothing was written.{advice}") from failure
    if not calibrated.samples.held_out and in_sample:
        comparison = on_calibration_samples(comparison)
    return comparison, [*notes, *comparison.warnings]


def _run_on_made_up_inputs(task: Task, quantized: Program) -> tuple[Tryout, list[Notice]]:
    """The tryout has no sample if the result could not run."""
    # One call is all that is made, and nothing is timed, so that call may have every core.
    program = replace(quantized, threads=available_cores())
    try:
        samples = run_on_made_up_samples(task.runner, program, task.program)
    except RuntimeFailure as failure:
        if not (name := missing_op(failure)):
            raise QuantkitError(
                failure, "It was given made-up inputs. If the model needs real ones, add --data."
            ) from failure
        text = f"The result was NOT RUN, because the runtime lacks the custom op {name}. Test it yourself."
        return Tryout(program, program, program, None), [Notice(Kind.NOT_CHECKED, text)]
    return Tryout(program, program, program, samples[0], tuple(samples)), [Notice(Kind.NOT_CHECKED, _NOT_CHECKED)]
