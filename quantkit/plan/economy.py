"""Rules that keep an op float because integers would make the model slower or larger."""

from collections.abc import Callable, Iterable, Iterator

from quantkit.graph.traversal import closure
from quantkit.ops.table import CASTS, COMPARISONS, CONTROL_FLOW, TABLE, VARIABLE_ACCESS
from quantkit.plan.decisions import Decision, Situation
from quantkit.plan.nodes import Node
from quantkit.plan.reasons import Reason, because
from quantkit.plan.weight_formats import has_narrow_table

# A slow op on a tensor below either of these, in values and as a share of all activations, costs too little time to
# be worth two casts and a model that is no longer all integer.
_MIN_SIZE_FOR_SPEED = 4096
_MIN_SHARE_FOR_SPEED = 0.001


def narrow_tables(situation: Situation) -> Iterator[Decision]:
    """Lookups that can have the fewer bits that were asked for only if their output is float."""
    tables = [node for node in situation.dtypes if has_narrow_table(node, situation.requests[node.op])]
    yield Decision(tables, "float", because(Reason.NARROW_TABLE))


def faster_in_float(situation: Situation) -> Iterator[Decision]:
    """Ops with a slow int8 kernel that are large enough to matter, in a model that has layers to gain from int8."""
    network = situation.network
    if not any(node.layer for node in situation.dtypes):
        return
    all_activations = sum(tensor.size for tensor in network.writer)
    least_size = max(_MIN_SIZE_FOR_SPEED, _MIN_SHARE_FOR_SPEED * all_activations)
    slow = [
        node
        for node, dtype in situation.dtypes.items()
        if dtype == "int8" and node.op.kind in situation.target.faster_in_float and not network.is_free_clamp(node)
        if max(tensor.size for tensor in (*node.activations, *node.writes)) >= least_size
    ]
    yield Decision(slow, "float", because(Reason.FASTER_IN_FLOAT))


def between_floats(situation: Situation) -> Iterator[Decision]:
    """Light ops between float ones. Quantizing those costs casts and accuracy, and saves nothing."""
    network = situation.network
    light = {node for node in situation.dtypes if not node.is_heavy and node.op.kind not in CASTS}

    def light_run(seeds: Iterable[Node], step: Callable[[Node], list[Node]]) -> set[Node]:
        """The light integer nodes that can be reached from the seeds through light integer nodes alone."""
        return closure(light.intersection(seeds), lambda node: light.intersection(step(node)))

    floats = [node for node in network.nodes if node not in situation.dtypes and node.op.kind not in CASTS]
    after_float = light_run((later for node in floats for later in network.after(node)), network.after)
    before_float = light_run((earlier for node in floats for earlier in network.before(node)), network.before)
    # A table that only float ops read is best looked up as float, with a scale for each row.
    sources = [node for node in network.nodes if node.layer and node.layer.is_lookup]
    sinks: list[Node] = []
    if situation.float_io:
        sources += [reader for tensor in network.inputs for reader in network.readers[tensor]]
        sinks += [network.writer[tensor] for tensor in network.outputs if tensor in network.writer]
    candidates = after_float & before_float
    candidates |= after_float & light_run(sinks, network.before)
    candidates |= before_float & light_run(sources, network.after)
    yield Decision(_enclosed(candidates, situation), "float", because(Reason.BETWEEN_FLOATS))


def _enclosed(candidates: set[Node], situation: Situation) -> list[Node]:
    """Those that would have a float input and a float reader even so. State stays integer if any neighbour is."""
    network = situation.network

    def is_float(node: Node) -> bool:
        return node not in situation.dtypes or node in candidates

    def is_enclosed(node: Node) -> bool:
        earlier = network.before(node)
        later = network.after(node)
        if node.op.kind in (*CONTROL_FLOW, *VARIABLE_ACCESS):
            return all(map(is_float, earlier + later))
        reads_from_outside = not earlier or len(earlier) < len(node.activations)
        writes_float_output = situation.float_io and not network.outputs.isdisjoint(node.writes)
        has_float_input = reads_from_outside or any(map(is_float, earlier))
        has_float_reader = writes_float_output or any(map(is_float, later))
        return has_float_input and has_float_reader and node.op.kind in TABLE

    # Dropping a candidate can leave its neighbours without their float side, so those are looked at again.
    pending = list(candidates)
    while pending:
        node = pending.pop()
        if node in candidates and not is_enclosed(node):
            candidates.remove(node)
            pending += network.before(node) + network.after(node)
    return network.in_order(candidates)


def masks_and_casts(situation: Situation) -> Iterator[Decision]:
    """Their integer forms take more ops than the float ones, and a rounded value can land on the other side."""
    comparisons = [node for node in situation.dtypes if node.op.kind in COMPARISONS]
    yield Decision(comparisons, "float", because(Reason.COMPARISON))
    casts = [node for node in situation.dtypes if node.op.kind == "CAST"]
    yield Decision(casts, "float", because(Reason.CAST_TO_FLOAT))
