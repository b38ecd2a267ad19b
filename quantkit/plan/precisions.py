"""Chooses the integer type of each node, or float with a reason.

Every node starts at the type that the recipe asks for. Each rule of `RULES` then names the nodes that should be wider.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Op
from quantkit.kernels.affine import Range
from quantkit.ops.table import CASTS
from quantkit.passes.trained import cast_affine
from quantkit.plan import decoders, economy, exactness, fragile, obstacles
from quantkit.plan.decisions import Decision, Situation, WideningRule
from quantkit.plan.nodes import Network, Node
from quantkit.plan.reasons import Cause, Ground, Reason, because
from quantkit.plan.requests import OpRequest, io_type
from quantkit.recipe import INTEGER_SCHEMES, Recipe

_log = logging.getLogger(__name__)


def equalizer_gains(situation: Situation) -> Iterator[Decision]:
    """Such an op exists to rescale channels before they are rounded, so it must not round them itself."""
    for node in situation.network.nodes:
        if precision := situation.gains.get(node.op.key):
            yield Decision([node], precision, because(Reason.EQUALIZER))


# A node keeps the reason of the first rule that makes it float, so the firmest grounds come first.
RULES: tuple[WideningRule, ...] = (
    equalizer_gains,
    decoders.embeddings_and_positions,
    decoders.half_ports,
    decoders.decoding_half,
    exactness.indices,
    obstacles.missing_kernels,
    exactness.large_ids,
    economy.masks_and_casts,
    economy.narrow_tables,
    decoders.masked_softmax,
    decoders.loud_activations,
    fragile.loop_counters,
    fragile.growing_cells,
    fragile.normalizations,
    fragile.attention,
    fragile.decoding,
    fragile.low_logarithms,
    fragile.small_values,
    fragile.uneven_parts,
    economy.faster_in_float,
    economy.between_floats,  # Last, since it fills the gaps between all that the others made float.
)


@dataclass
class Precisions:
    dtypes: dict[Node, str] = field(default_factory=dict)
    """Of the integer nodes."""
    causes: dict[Node, Cause] = field(default_factory=dict)
    """For the nodes that did not get the integer type that was asked for."""
    overruled: list[Decision] = field(default_factory=list)
    """The decisions for accuracy that gave way, each with its int8 nodes in running order."""


def choose_precisions(
    network: Network,
    recipe: Recipe,
    requests: Mapping[Op, OpRequest],
    ranges: Mapping[str, Range] | None,
    observed: Mapping[str, Observed],
    gains: Mapping[str, str],
) -> Precisions:
    """Apply the rules in order. Without ranges, only the graph is judged."""
    result = Precisions({node: dtype for node in network.nodes if (dtype := _asked_type(node, requests))})
    situation = Situation(network, recipe, requests, ranges, observed, gains, result.dtypes)
    for rule in RULES:
        for decision in list(rule(situation)):
            _apply(decision, situation, result)
        if not result.dtypes:
            break
    if situation.mixes:
        _replace_float_with_int16(situation, result)
    for node, dtype in decoders.cache_updates(network, recipe).items():
        result.dtypes[node] = dtype
        result.causes.pop(node, None)
        if dtype != requests[node.op].precision and not recipe.cache:
            result.causes[node] = because(Reason.CACHE)
    # A later rule may have widened the nodes of a decision that gave way.
    narrowed = (_still_int8(decision, result) for decision in result.overruled)
    result.overruled = [decision for decision in narrowed if decision.nodes]
    return result


def _still_int8(decision: Decision, result: Precisions) -> Decision:
    if decision.cause.reason is Reason.UNEVEN_PARTS:  # That concerns the output's scale, whatever the ops are.
        return decision
    return decision._replace(nodes=[node for node in decision.nodes if result.dtypes.get(node) == "int8"])


def _replace_float_with_int16(situation: Situation, result: Precisions) -> None:
    """A node stays int8 if the target lacks its int16 form, or would run that off its accelerator."""
    for node, cause in list(result.causes.items()):
        if node in result.dtypes or cause.reason.ground not in (Ground.ACCURACY, Ground.ECONOMY):
            continue
        runs_natively = partial(situation.target.runs_natively, node.op.kind)
        if not obstacles.obstacle(node, "int16", situation) and (runs_natively("int16") or not runs_natively("int8")):
            result.dtypes[node] = "int16"
        else:
            result.dtypes[node] = "int8"
            del result.causes[node]


def _asked_type(node: Node, requests: Mapping[Op, OpRequest]) -> str | None:
    """The widest precision that any of the node's ops asks for, if that is an integer type."""
    asked = {requests[op].precision for op in node.ops}
    if not asked <= set(INTEGER_SCHEMES):
        return None
    if node.op.kind in CASTS:  # The source file's own cast keeps the type that it has.
        affine = cast_affine(node.op)
        return affine.dtype if affine and affine.dtype in INTEGER_SCHEMES else None
    return "int16" if "int16" in asked else "int8"


def _apply(decision: Decision, situation: Situation, result: Precisions) -> None:
    nodes = [node for node in decision.nodes if node in result.dtypes and node.op.kind not in CASTS]
    reason = decision.cause.reason
    if reason.ground is Ground.GIVEN:  # It holds for the weights too, so under a scheme with float activations as well.
        result.causes |= dict.fromkeys(decision.nodes, decision.cause)
    if reason is Reason.UNEVEN_PARTS and not situation.float_io:
        # An integer output has one scale, at whatever precision its parts were joined.
        if io_type(situation.recipe) != "int16":
            result.overruled.append(decision._replace(nodes=situation.network.in_order(decision.nodes)))
        return
    takes_int16 = situation.mixes and reason.ground is Ground.ACCURACY
    # Between ops that have to be wide, integers would add casts and rounding, and spare the target no float op.
    is_enclosed = reason is Reason.BETWEEN_FLOATS and (situation.mixes or not situation.recipe.integer_only)
    if situation.insists and not (takes_int16 or is_enclosed) and reason.ground in (Ground.ACCURACY, Ground.ECONOMY):
        narrow = [node for node in nodes if result.dtypes[node] == "int8"]
        if narrow and reason.ground is Ground.ACCURACY:
            result.overruled.append(decision._replace(nodes=situation.network.in_order(narrow)))
        return
    if reason.ground in (Ground.EXACTNESS, Ground.ACCURACY, Ground.ECONOMY):
        nodes = [node for node in nodes if "precision" not in situation.requests[node.op].by_rule]
    for node in nodes:
        result.causes[node] = decision.cause
        if decision.precision == "float":
            del result.dtypes[node]
        else:
            result.dtypes[node] = decision.precision
    if nodes:
        _log.debug("%d node(s) run in %s: %s", len(nodes), decision.precision, decision.cause.message)
