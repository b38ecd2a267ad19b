"""Nothing unverified is handed back: check the graph, then run the file."""

import logging
from dataclasses import dataclass, field, replace

from quantkit.errors import QuantkitError, RuntimeFailure, listed
from quantkit.evaluation.matching import with_real_values
from quantkit.evaluation.measure import measure
from quantkit.evaluation.scoring import Scoring
from quantkit.evaluation.tokens import measure_fitted, writer_of
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model, reachable
from quantkit.job import Job
from quantkit.plan.plan import Plan
from quantkit.results.comparison import Comparison
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner, available_cores
from quantkit.runtime.sample import Sample
from quantkit.targets.catalog import target_of
from quantkit.targets.deployment import Deployment, TrialRun
from quantkit.verify.causes import missing_op, run_on_made_up_samples
from quantkit.verify.invariants import breaches
from quantkit.verify.kernel_sets import verify_without_xnnpack
from quantkit.verify.reference import reference_beside
from quantkit.verify.resizing import resizing_warnings

_log = logging.getLogger(__name__)

# How long the two models are timed. It keeps small runs quick, at the price of a rough latency; `compare` takes longer.
_TIMING_SECONDS = 0.02
# On how many samples the float model must agree between two runtimes. A wrong kernel shows on nearly any.
_AGREEMENT_SAMPLES = 2
# How many tokens a decoder reads without XNNPACK. The second is the first to read the caches.
_DECODED_STEPS = 2


@dataclass
class Verdict:
    """What verifying found. There is no comparison if there were no samples."""

    comparison: Comparison | None = None
    deployment: Deployment = field(default_factory=Deployment)
    warnings: list[str] = field(default_factory=list)


def check_invariants(model: Model, plan: Plan) -> None:
    """Refuse a graph that breaks what kernels assume without checking, since running it might not show the fault."""
    if faults := list(breaches(model, plan.choices)):
        raise QuantkitError(
            f"The quantized model would give wrong numbers, so nothing was written: {listed(faults, 3)}. "
            "Keep those ops in float with --keep-float, and please report this."
        )


def verify(job: Job, quantized: Program, graph: Model, window: Program | None = None) -> Verdict:
    """Run the result on its target, and let the target examine it. `graph` is the result's.

    For a decoder with text, `window` is the result's window signature.
    """
    target = target_of(job.recipe)
    located, warnings = target.locate(target, job.runner, quantized)
    _log.info("Verifying the result for %s on %s", target.name, located.runtime)
    verdict = Verdict(warnings=warnings)
    made_up: list[Sample] = []
    if job.decoding and window:
        writer = writer_of(job.decoding, located, graph)
        verdict.comparison = measure_fitted(job.decoding, job.evaluator(), window, writer, job.adviser)
        verdict.warnings += verdict.comparison.warnings
        located = writer.program
        made_up = [Sample(tuple(writer.decoder.steps(job.decoding.windows[0, :_DECODED_STEPS], 0)))]
        examined = _first_signature(graph, located, job.runner)
        sample: Sample | None = Sample(())  # It has run already, and loading it is enough to examine it.
    elif len(job.held):
        examined = located
        sample = _measure(job, located, verdict)
    else:
        # One call is all that is made, and nothing is timed, so that call may have every core.
        examined = located = replace(located, threads=available_cores())
        made_up = _try_out(job, located, verdict)
        sample = made_up[0] if made_up else None
    findings = target.examine(TrialRun(job.runner, examined, graph, sample))
    verdict.deployment = findings.deployment
    verdict.warnings += findings.warnings
    if sample:
        verdict.deployment = replace(verdict.deployment, verified_on=located.runtime)
        _verify_other_kernels(job, located, graph, made_up, verdict)
        verdict.warnings += resizing_warnings(job, quantized)
    return verdict


def _verify_other_kernels(job: Job, program: Program, graph: Model, made_up: list[Sample], verdict: Verdict) -> None:
    """Run the result on the other kernels that it may meet. Micro has only one set that runs on this computer."""
    if target_of(job.recipe).runtime == "micro":
        return
    # What a GPU does not take falls to the CPU.
    on_cpu = replace(program, runtime="litert", python="") if program.runtime == "gpu" else program
    found = verify_without_xnnpack(job, on_cpu, graph, made_up)
    verdict.deployment = replace(verdict.deployment, kernel_sets=found.names, xnnpack_only=found.xnnpack_only)
    verdict.warnings += found.warnings


def _first_signature(graph: Model, whole: Program, runner: Runner) -> Program:
    """It is all that a target examines, and the Interpreter would pack the weights again for every other signature."""
    first = graph.subgraphs[0]
    signatures = [signature for signature in graph.signatures if signature.subgraph is first]
    program = export_program(Model(reachable([first]), signatures), runner, whole.title)
    return replace(program, runtime=whole.runtime, python=whole.python)


def _measure(job: Job, quantized: Program, verdict: Verdict) -> Sample | None:
    """Compare with the float model on the held-out samples. Returns a sample that the result ran on."""
    reference, notes = reference_beside(job.runner, job.reference, quantized, job.held[:_AGREEMENT_SAMPLES])
    try:
        evaluator = job.evaluator(reference)
        scoring = Scoring(evaluator, (), None)
        verdict.comparison, _ = measure(
            evaluator, quantized, _TIMING_SECONDS, scoring, job.adviser, held_out=job.holds_out
        )
    except RuntimeFailure as failure:
        if quantized.runtime == job.reference.runtime:
            raise
        raise QuantkitError(
            failure, "Nothing was written." + job.adviser.advice("changing that op", {"target": "litert"})
        ) from failure
    verdict.warnings += [*notes, *verdict.comparison.warnings]
    first = next(iter(job.held))
    return with_real_values(first, reference.entries)


def _try_out(job: Job, quantized: Program, verdict: Verdict) -> list[Sample]:
    """Without samples, at least run the result on made-up inputs. Returns those, or none if it could not run."""
    try:
        samples = run_on_made_up_samples(job.runner, quantized, job.reference)
    except RuntimeFailure as failure:
        if name := missing_op(failure):
            verdict.warnings.append(
                f"The result was NOT RUN, because the runtime lacks the custom op {name}. Test it yourself."
            )
            return []
        raise QuantkitError(
            failure, "It was given made-up inputs. If the model needs real ones, add --data."
        ) from failure
    verdict.warnings.append(
        "Accuracy was NOT CHECKED, because there were no samples. Run `quantkit compare` with some."
    )
    return samples
