"""From a started job to a verified model: plan and improve, rescue if need be, and deliver."""

from dataclasses import replace

from quantkit.algorithms.improve import improve
from quantkit.delivery import deliver
from quantkit.job import Job
from quantkit.results.model import QuantizedModel
from quantkit.tuning.rescue import rescue


def quantize_job(job: Job) -> QuantizedModel:
    candidate = improve(job)
    job, candidate, rescued = rescue(job, candidate)
    result = deliver(job, candidate)
    if rescued is None:
        return result
    raised = {at for region in rescued.regions for at in region.at}
    ops = tuple(replace(op, reason="the rescue raised it") if op.at in raised else op for op in result.ops)
    return replace(result, ops=ops, rescue=rescued, warnings=(*result.warnings, *rescued.warnings))
