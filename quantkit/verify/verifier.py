"""Nothing unverified is handed back: check the graph, then run the file."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.sample import Sample
from quantkit.errors import QuantkitError, RuntimeFailure, listed
from quantkit.evaluation.matching import with_real_values
from quantkit.evaluation.measure import measure
from quantkit.graph.model import Model
from quantkit.job import Job
from quantkit.plan.plan import Plan
from quantkit.results.comparison import Comparison
from quantkit.targets import vela
from quantkit.targets.catalog import TARGETS
from quantkit.targets.deployment import CpuOp, Deployment
from quantkit.targets.runtimes import find_runtime, install_hint
from quantkit.verify.causes import made_up_samples, missing_op
from quantkit.verify.invariants import breaches
from quantkit.verify.reference import reference_beside

_TIMING_SECONDS = 0.02


@dataclass
class Verdict:
    comparison: Comparison | None = None
    deployment: Deployment = field(default_factory=Deployment)
    warnings: list[str] = field(default_factory=list)


def check_invariants(model: Model, plan: Plan) -> None:
    if faults := list(breaches(model, plan.choices)):
        raise QuantkitError(
            f"The quantized model would give wrong numbers, so nothing was written: {listed(faults, 3)}. "
            "Keep those ops in float with --keep-float, and please report this."
        )


def verify(job: Job, quantized: Program, graph: Model) -> Verdict:
    """`graph` is that of the quantized model, and needs no constants."""
    target, verdict = TARGETS[job.recipe.target], Verdict()
    if (python := find_runtime(target.runtime, job.runner.runtime_python)) is not None:
        quantized = replace(quantized, runtime=target.runtime, python=python)
    else:
        verdict.warnings.append(
            f"The result was run on litert, NOT ON {target.runtime}, which is not installed. "
            + install_hint(job.recipe.target)
        )
    if target.ops is not None and not target.npu_ops:
        verdict.deployment = Deployment(ops_to_register=_op_types(graph))
    if sample := (_measure if len(job.held) else _try_out)(job, quantized, verdict):
        verdict.deployment = replace(verdict.deployment, verified_on=quantized.runtime)
        if quantized.runtime == target.runtime and not target.npu_ops and (target.xnnpack or target.ops):
            facts = job.runner.ask("describe", [quantized], sample.message)
            slow = _ops_at(graph, facts.get("outside_delegate"))
            verdict.deployment = replace(verdict.deployment, unaccelerated=slow, arena_bytes=facts.get("arena_bytes"))
    if target.npu_ops:
        _place_on_npu(job, quantized, verdict)
    return verdict


def _op_types(model: Model) -> tuple[str, ...]:
    return tuple(sorted({op.type for op in model.ops()}))


def _ops_at(model: Model, positions: list[int] | None) -> tuple[CpuOp, ...] | None:
    if positions is None:
        return None
    ops = (model.subgraphs[0].ops[position] for position in positions)
    return tuple(CpuOp(op.type, op.name) for op in ops if op.kind != "CALL_ONCE")  # That costs nothing after one call.


def _measure(job: Job, quantized: Program, verdict: Verdict) -> Sample | None:
    """Returns a sample that the result ran on."""
    reference, notes = reference_beside(job.runner, job.reference, quantized)
    try:
        verdict.comparison = measure(job.runner, reference, quantized, job.held, len(job.held), _TIMING_SECONDS)
    except RuntimeFailure as failure:
        if quantized.runtime == job.reference.runtime:
            raise
        raise QuantkitError(f"{failure}\nNothing was written. Change that op, or use --target litert.") from failure
    verdict.warnings += [*notes, *verdict.comparison.warnings]
    first = next(iter(job.held))
    return with_real_values(first, reference.entries)


def _try_out(job: Job, quantized: Program, verdict: Verdict) -> Sample | None:
    samples = made_up_samples(job.reference)
    try:
        list(job.runner.predict([quantized], samples))
    except RuntimeFailure as failure:
        if name := missing_op(failure):
            verdict.warnings.append(
                f"The result was NOT RUN, because the runtime lacks the custom op {name}. Test it yourself."
            )
            return None
        raise QuantkitError(
            f"{failure}\nIt was given made-up inputs. If the model needs real ones, add --data."
        ) from failure
    verdict.warnings.append(
        "Accuracy was NOT CHECKED, because there were no samples. Run `quantkit compare` with some."
    )
    return samples[0]


def _place_on_npu(job: Job, quantized: Program, verdict: Verdict) -> None:
    if not vela.is_installed():
        verdict.warnings.append(
            f"Vela is not installed, so which ops the NPU takes was NOT CHECKED. {install_hint(job.recipe.target)}"
        )
        return
    compiled, on_cpu = vela.compile_for_npu(Path(quantized.path), job.runner.scratch_file())
    verdict.deployment = replace(verdict.deployment, unaccelerated=on_cpu, ops_to_register=_op_types(compiled))
    if vela.NPU_OP not in _op_types(compiled):
        verdict.warnings.append("Vela places NO OP on the NPU.")
