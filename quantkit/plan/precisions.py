"""Chooses the integer type of each node, or float with a reason."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from quantkit.graph.model import Op
from quantkit.kernels.affine import Range
from quantkit.ops import recurrent
from quantkit.ops.table import CASTS, CONTROL_FLOW, FASTER_IN_FLOAT, TABLE, VARIABLE_ACCESS
from quantkit.plan.fragile import fragile_regions, uneven_heads
from quantkit.plan.nodes import Network, Node
from quantkit.plan.obstacles import obstacle
from quantkit.plan.requests import Request, io_type
from quantkit.plan.weights import has_narrow_table, stored_weights_obstacle
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.targets.catalog import TARGETS, Target

BETWEEN_FLOATS = "it lies between ops that stay float"
_LEAST_SIZE_FOR_SPEED, _LEAST_SHARE_FOR_SPEED = 4096, 0.001


@dataclass
class Precisions:
    dtypes: dict[Node, str] = field(default_factory=dict)
    """Of the integer nodes."""
    reasons: dict[Node, str] = field(default_factory=dict)
    """For the nodes that did not get the integer type that was asked for."""
    warnings: list[str] = field(default_factory=list)


def choose_precisions(
    network: Network, recipe: Recipe, requests: Mapping[Op, Request], ranges: Mapping[str, Range] | None
) -> Precisions:
    target, result = TARGETS[recipe.target], Precisions()
    insists = recipe.integer_only or target.prefers_integers
    for node in network.nodes:
        _choose(node, _wanted(node, requests), target, ranges, insists, result)

    def keep_float(nodes: Iterable[Node], reason: str) -> None:
        for node in nodes:
            if node in result.dtypes and "precision" not in requests[node.op].by_rule and node.op.kind not in CASTS:
                del result.dtypes[node]
                result.reasons[node] = reason

    places = {node: place for place, node in enumerate(network.nodes)}
    if not insists:
        tables = [node for node in network.nodes if has_narrow_table(node, requests[node.op])]
        keep_float(tables, "only a lookup with float output takes a table of fewer than 8 bits")
    for region, reason in fragile_regions(network, ranges or {}):
        narrow = sorted((node for node in region if result.dtypes.get(node) == "int8"), key=places.__getitem__)
        if not insists:
            keep_float(region, reason)
        elif narrow:
            result.warnings.append(
                f"{narrow[-1].op.type} {narrow[-1].op.name} runs in int8 although {reason}. "
                "If accuracy suffers, give that region int16 in a recipe, or let `quantkit tune` do it."
            )
    for path in uneven_heads(network, ranges or {}):
        if not insists and io_type(recipe) == "float":
            keep_float(path, "it joins output parts of very different size, which keep their own scales this way")
        elif result.dtypes.get(path[0]) == "int8":
            result.warnings.append(
                f"{path[0].op.type} {path[0].op.name} joins parts of very different size under one scale, so the "
                "small ones lose precision. Use --io float without --integer-only, or export the parts as separate "
                "outputs, or scale them alike."
            )
    if not insists and target.xnnpack:
        keep_float(_slow_in_int8(network, result.dtypes), "XNNPACK takes it only in float, which is much faster")
    if not insists:
        keep_float(_islands(network, result.dtypes, io_type(recipe) == "float"), BETWEEN_FLOATS)
    return result


def _wanted(node: Node, requests: Mapping[Op, Request]) -> str | None:
    """The widest precision that any of the node's ops asks for, if that is an integer type."""
    asked = {requests[op].precision for op in node.ops}
    return None if not asked <= set(INTEGER_SCHEMES) else "int16" if "int16" in asked else "int8"


def _choose(
    node: Node,
    wanted: str | None,
    target: Target,
    ranges: Mapping[str, Range] | None,
    insists: bool,
    result: Precisions,
) -> None:
    op, runtime = node.op, target.runtime
    if wanted is None:
        return
    if op.kind in CASTS:
        affine = op.output.affine if op.kind == "QUANTIZE" else op.input(0).affine
        if affine and affine.dtype in INTEGER_SCHEMES:
            result.dtypes[node] = affine.dtype
        return

    def blocked(dtype: str) -> str:
        if (op.kind, dtype) in target.uncompilable:
            return f"the target's compiler fails on its {dtype} form"
        return obstacle(node, dtype, runtime, ranges) or stored_weights_obstacle(node, dtype, runtime, ranges)

    if not (reason := blocked(wanted)):
        result.dtypes[node] = wanted
        return
    result.reasons[node] = reason
    other = "int8" if wanted == "int16" else "int16"
    if insists and not blocked(other):
        result.dtypes[node] = other


def _slow_in_int8(network: Network, dtypes: Mapping[Node, str]) -> list[Node]:
    """Those large enough to matter, in a model that has layers to gain from int8."""
    if not any(node.layer for node in dtypes):
        return []
    least = max(_LEAST_SIZE_FOR_SPEED, _LEAST_SHARE_FOR_SPEED * sum(t.size for t in network.writer))
    return [
        node
        for node, dtype in dtypes.items()
        if dtype == "int8" and node.op.kind in FASTER_IN_FLOAT and not network.is_free_clamp(node)
        if max(tensor.size for tensor in (*node.activations, *node.writes)) >= least
    ]


def _islands(network: Network, dtypes: Mapping[Node, str], float_io: bool) -> list[Node]:
    """Light ops between float ones. Quantizing those costs casts and accuracy, and saves nothing."""

    def is_light(node: Node) -> bool:
        heavy = node.op.kind in ("BATCH_MATMUL", *recurrent.FUSED, *CASTS) or (node.layer and not node.layer.is_lookup)
        return node in dtypes and not heavy

    def reached(seeds: Iterable[Node], step: Callable[[Node], list[Node]]) -> set[Node]:
        found = {node for node in seeds if is_light(node)}
        pending = list(found)
        while pending:
            fresh = {node for node in step(pending.pop()) if is_light(node)} - found
            found |= fresh
            pending += fresh
        return found

    floats = [node for node in network.nodes if node not in dtypes and node.op.kind not in CASTS]
    after_float = reached((later for node in floats for later in network.after(node)), network.after)
    before_float = reached((earlier for node in floats for earlier in network.before(node)), network.before)
    # A table that only float ops read is best looked up as float, with a scale for each row.
    sources = [node for node in network.nodes if node.layer and node.layer.is_lookup]
    sinks: list[Node] = []
    if float_io:
        sources += [reader for tensor in network.inputs for reader in network.readers[tensor]]
        sinks += [network.writer[tensor] for tensor in network.outputs if tensor in network.writer]
    candidates = (after_float & (before_float | reached(sinks, network.before))) | (
        before_float & reached(sources, network.after)
    )
    return _enclosed(candidates, network, dtypes, float_io)


def _enclosed(candidates: set[Node], network: Network, dtypes: Mapping[Node, str], float_io: bool) -> list[Node]:
    """Those that would have a float input and a float reader even so. State stays integer if any neighbour is."""

    def is_float(node: Node) -> bool:
        return node not in dtypes or node in candidates

    def belongs(node: Node) -> bool:
        earlier, later = network.before(node), network.after(node)
        if node.op.kind in (*CONTROL_FLOW, *VARIABLE_ACCESS):
            return all(map(is_float, earlier + later))
        has_float_input = any(map(is_float, earlier)) or len(earlier) < len(node.activations) or not earlier
        has_float_reader = any(map(is_float, later)) or (float_io and not network.outputs.isdisjoint(node.writes))
        return has_float_input and has_float_reader and node.op.kind in TABLE

    pending = list(candidates)
    while pending:
        node = pending.pop()
        if node in candidates and not belongs(node):
            candidates.remove(node)
            pending += network.before(node) + network.after(node)
    return [node for node in network.nodes if node in candidates]
