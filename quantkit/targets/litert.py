"""LiteRT on a CPU, where the XNNPACK delegate runs the ops that it takes and slower builtin kernels run the rest."""

from quantkit.ops.table import FASTER_IN_FLOAT
from quantkit.targets.deployment import CpuOp, Deployment, Examination, TrialRun
from quantkit.targets.pointwise import is_slow_when_narrow, pointwise_as_dense, slow_convolution_warnings
from quantkit.targets.target import Target
from quantkit.targets.xnnpack import XNNPACK_RULES


def _examine(trial: TrialRun) -> Examination:
    """List the ops of the first subgraph that XNNPACK did not take."""
    positions = trial.facts_from("litert").get("outside_delegate")
    if positions is None or trial.program.stand_in:
        return Examination()
    outside = [trial.graph.subgraphs[0].ops[position] for position in positions]
    # CALL_ONCE costs nothing after the first call.
    slow = tuple(CpuOp(op.type, op.name) for op in outside if op.kind != "CALL_ONCE")
    return Examination(Deployment(unaccelerated=slow))


TARGET = Target(
    name="litert",
    runtime="litert",
    faster_in_float=FASTER_IN_FLOAT,
    slow_when_narrow=is_slow_when_narrow,
    # XNNPACK takes these ops in float and takes no int16 op, so only int8 gains from the rewrites.
    int8_rules=XNNPACK_RULES,
    quantized_rules=(pointwise_as_dense,),
    warnings=slow_convolution_warnings,
    examine=_examine,
)
