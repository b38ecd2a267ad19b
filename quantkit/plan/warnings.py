"""What the user should know about a plan."""

from collections.abc import Mapping

from quantkit.analysis.parts import output_parts
from quantkit.calibration.statistics import Observed
from quantkit.errors import Finding, Kind, Notice, merged
from quantkit.graph.model import Tensor
from quantkit.graph.names import short_name
from quantkit.plan.advice import FLOAT_PORTS, Adviser, Remedy
from quantkit.plan.decisions import Decision
from quantkit.plan.logits import score_sigmoids
from quantkit.plan.nodes import Network, Node
from quantkit.plan.plan import Plan
from quantkit.plan.precisions import Precisions
from quantkit.plan.reasons import Reason
from quantkit.plan.scales import Scales
from quantkit.targets.catalog import target_of


def plan_warnings(network: Network, precisions: Precisions, scales: Scales, adviser: Adviser) -> list[Notice]:
    notices = [_overruled(decision, network, adviser) for decision in precisions.overruled]
    notices += [_never_ran(node) for node, cause in precisions.causes.items() if cause.reason is Reason.NEVER_RAN]
    notices += [_float_port(tensor, network) for tensor in scales.float_ports]
    return merged(notices)


def no_positive_warnings(network: Network, plan: Plan, observed: Mapping[str, Observed]) -> list[Notice]:
    """The logits get room for a positive, but the layers before them have never seen one."""
    sigmoids = score_sigmoids(network)
    highest = [observed[key].range.high for node in sigmoids if (key := node.op.output.key) in observed]
    if not plan.written or not highest or max(highest) >= 0.5:
        return []
    text = (
        f"The samples had no positive: no score of {_subject(sigmoids[0])} passed {max(highest):.2g}. A real positive "
        "may leave the ranges that they gave, and then score too low. Add samples that the model should report."
    )
    return [Notice(Kind.SAMPLES, text)]


def _subject(node: Node) -> str:
    return f"{node.op.type} {short_name(node.op.name)}"


def _overruled(decision: Decision, network: Network, adviser: Adviser) -> Finding:
    nodes = list(decision.nodes)
    if decision.cause.reason is Reason.UNEVEN_PARTS:
        return _uneven_parts(nodes, network, adviser)
    has_int16 = "int16" in target_of(adviser.recipe).precisions
    remedies: list[Remedy] = [
        {"scheme": "mixed"},
        f"giving that region {'int16' if has_int16 else 'float'} in a recipe",
    ]
    fault = f"{{}} runs in int8 although {decision.cause.message}, so accuracy may suffer."
    return Finding(Kind.PRECISION, fault + adviser.advice(*remedies), _subject(nodes[-1]))


def _uneven_parts(nodes: list[Node], network: Network, adviser: Adviser) -> Finding:
    """The nodes lead from a join to an output."""
    written = {tensor for node in nodes for tensor in node.writes}
    splittable = {entry.outputs[position] for entry in network.entries for position in output_parts(entry)}
    apart: Remedy = {"split_outputs": True}
    if written.isdisjoint(splittable):
        apart = "exporting the parts as separate outputs, or scaled alike"
    fault = "{} joins parts of very different size under one scale, so the small ones lose precision."
    return Finding(Kind.PRECISION, fault + adviser.advice(apart, FLOAT_PORTS), _subject(nodes[0]))


def _never_ran(node: Node) -> Finding:
    return Finding(
        Kind.PRECISION,
        "Some ops stay float because a branch, loop or signature never ran on the samples: {}. "
        "Add samples that reach them.",
        _subject(node),
    )


def _float_port(tensor: Tensor, network: Network) -> Finding:
    if tensor in network.inputs:
        text = "The input {} stays float32, because it becomes an index, which a scale would change."
    else:
        text = "The output {} stays float32, because the type has too few values for its whole numbers."
    return Finding(Kind.INTERFACE, text, tensor.name)
