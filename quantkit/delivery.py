"""The end of a run: check the chosen model, write it, run it, and describe it."""

import mmap
from pathlib import Path

from quantkit.algorithms.algorithm import Candidate
from quantkit.formats.programs import export_program
from quantkit.inspection import describe_ops, describe_ports
from quantkit.job import Job
from quantkit.language.tying import untied_warnings
from quantkit.language.window import export_judged, without_window
from quantkit.passes.composites import restore_composites
from quantkit.plan.input_columns import column_warnings
from quantkit.plan.requests import io_type, quantizes_activations
from quantkit.plan.work import int8_work
from quantkit.preparation import runs_composites
from quantkit.results.model import QuantizedModel
from quantkit.targets.catalog import target_of
from quantkit.targets.finishing import finish_for_target
from quantkit.verify.verifier import check_invariants, verify

# A larger result stays in its file.
_IN_MEMORY_BYTES = 32 << 20


def deliver(job: Job, candidate: Candidate) -> QuantizedModel:
    """It changes the candidate's model, by the target's last rewrites."""
    model = without_window(candidate.quantized)
    plan = candidate.plan
    window = export_judged(candidate.quantized, job.runner, "the quantized model") if job.decoding else None
    target_warnings = finish_for_target(model, target_of(job.recipe))
    check_invariants(model, plan)
    ops = describe_ops(model, dict(plan.choices), {op.key: op.name for op in job.model.ops()})
    if quantizes_activations(job.recipe) and runs_composites(job.recipe):
        restore_composites(job.original, job.model, model)
    program = export_program(model, job.runner, "the quantized model", job.recipe.feedback)
    verdict = verify(job, program, model, window)
    warnings = [*job.warnings, *plan.warnings, *verdict.warnings, *target_warnings]
    warnings += column_warnings(program.entries, job.kept, job.adviser)
    warnings += untied_warnings(without_window(job.model), plan) if job.recipe.rules else []
    if all(op.precision == "float" for op in ops):
        warnings.append("Nothing was quantized: the rules keep every op float.")
    if program.metadata and io_type(job.recipe) != "float":
        warnings.append("The model's metadata still describes float inputs and outputs. Apply the scales yourself.")
    content = _content(Path(program.path))
    return QuantizedModel(
        size_bytes=len(content),
        float_bytes=len(job.source.content),
        **describe_ports(program.entries),
        split_outputs=job.splits,
        ops=ops,
        int8_work=int8_work(without_window(candidate.planner.model), plan.choices),
        samples=job.samples_read,
        samples_available=job.samples_available,
        steps=tuple(candidate.steps),
        comparison=verdict.comparison,
        deployment=verdict.deployment,
        warnings=tuple(warnings),
        recipe=job.recipe,
        _content=content,
    )


def _content(path: Path) -> bytes | mmap.mmap:
    if path.stat().st_size <= _IN_MEMORY_BYTES:
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
