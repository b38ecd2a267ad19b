"""LiteRT on a CPU, where the XNNPACK delegate runs the ops that it takes and slower builtin kernels run the rest."""

from quantkit.graph.model import Model
from quantkit.ops.table import FASTER_IN_FLOAT
from quantkit.targets.deployment import CpuOp, Deployment, Findings, Trial
from quantkit.targets.pointwise import make_pointwise_dense
from quantkit.targets.target import Target
from quantkit.targets.xnnpack import rewrite_for_xnnpack


def _prepare(model: Model, scheme: str) -> None:
    # XNNPACK takes these ops in float and takes no int16 op, so only int8 gains from the rewrites.
    if scheme == "int8":
        rewrite_for_xnnpack(model)


def _examine(trial: Trial) -> Findings:
    """List the ops of the first subgraph that XNNPACK did not take."""
    positions = trial.facts_from("litert").get("outside_delegate")
    if positions is None:
        return Findings()
    outside = [trial.graph.subgraphs[0].ops[position] for position in positions]
    # CALL_ONCE costs nothing after the first call.
    slow = tuple(CpuOp(op.type, op.name) for op in outside if op.kind != "CALL_ONCE")
    return Findings(Deployment(unaccelerated=slow))


TARGET = Target(
    name="litert",
    runtime="litert",
    faster_in_float=FASTER_IN_FLOAT,
    prepare=_prepare,
    legalize=make_pointwise_dense,
    examine=_examine,
)
