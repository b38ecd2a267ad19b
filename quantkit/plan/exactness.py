"""Rules for floats that stand for whole numbers. Rounding one to a scale gives another number, not a noisy one."""

from collections.abc import Iterator, Mapping

from quantkit.graph.model import Op, Tensor
from quantkit.graph.traversal import closure, walk
from quantkit.kernels.affine import Affine, Range
from quantkit.ops.table import CONTROL_FLOW, moves_values
from quantkit.plan.decisions import Decision, Situation
from quantkit.plan.nodes import Network, Node
from quantkit.plan.reasons import Reason, because

# They take an index even when they give no float.
_TAKES_INDICES = ("GATHER", "GATHER_ND", "ONE_HOT", *CONTROL_FLOW)
# The grids on which whole numbers are exact, from the one that is tried first.
_WHOLE_NUMBER_GRIDS = {
    "int8": (Affine("int8", 1.0, -128), Affine("int8", 1.0, -127), Affine("int8", 1.0, 0)),
    "int16": (Affine("int16", 1.0, 0),),
}


def indices(situation: Situation) -> Iterator[Decision]:
    """The arithmetic that computes an index, a size or a shape, and that which goes on from its values alone.

    The latter holds the fraction x - floor(x) of an interpolation, which must agree with the index.
    """
    network = situation.network
    region = _index_arithmetic(network)
    if not region:
        return
    exact = {tensor for node in region for tensor in (*node.activations, *node.writes)}
    if not situation.insists:
        # The layer that predicts a coordinate would round it before any arithmetic saw it.
        region |= {earlier for node in region for earlier in network.before(node)}
    for node in network.nodes:
        if not node.is_heavy and node.activations and exact.issuperset(node.activations):
            region.add(node)
            exact.update(node.writes)
    yield Decision(region, "float", because(Reason.INDEX))


def index_inputs(network: Network) -> set[Tensor]:
    """The model's float inputs that become indices with no layer in between."""
    return network.inputs & {tensor for node in _index_arithmetic(network) for tensor in node.activations}


def _index_arithmetic(network: Network) -> set[Node]:
    """Each cast to an index, and the ops before it as far back as the nearest layers."""
    casts = [node for node in network.nodes if node.op.kind == "CAST" and _gives_an_index(node.op, network)]
    return closure(casts, lambda node: (earlier for earlier in network.before(node) if not earlier.is_heavy))


def _gives_an_index(cast: Op, network: Network) -> bool:
    """Whether its integers choose or shape other values. Pixels that are only cast and returned do not."""
    readers = network.edges.consumers
    start = [cast.output] if "int" in cast.output.dtype else []
    for tensor in walk(start, lambda found: (t for op in readers[found] for t in op.outputs if not t.is_float)):
        if tensor in network.edges.outputs and tensor not in network.outputs:
            return True  # It leaves a loop body or a branch, and is not followed further.
        if any(op.kind in _TAKES_INDICES or (op.kind != "CAST" and op.float_outputs()) for op in readers[tensor]):
            return True
    return False


def large_ids(situation: Situation) -> Iterator[Decision]:
    """The ops that bring whole numbers to an output, if no integer type that they would get can hold them all."""
    for output, nodes in whole_number_outputs(situation.network).items():
        dtypes = {situation.dtypes[node] for node in nodes if node in situation.dtypes}
        values = situation.range_of(output.key)
        if values and any(whole_number_grid(values, dtype) is None for dtype in dtypes):
            yield Decision(nodes, "float", because(Reason.LARGE_IDS))


def whole_number_outputs(network: Network) -> Mapping[Tensor, set[Node]]:
    """The outputs that are integers cast to float, such as class ids, each with the ops from the cast on."""
    found = {}
    for output in (tensor for entry in network.entries for tensor in entry.outputs if tensor in network.writer):
        nodes = closure([network.writer[output]], lambda node: network.before(node) if _only_moves(node) else ())
        if all(_casts_integers(node) or _moves_computed_values(node, network) for node in nodes):
            found[output] = nodes
    return found


def whole_number_grid(values: Range, dtype: str) -> Affine | None:
    """Parameters with a scale of 1 that hold the range. Ids count up from 0 or -1, so all spare room is above."""
    holding = (grid for grid in _WHOLE_NUMBER_GRIDS[dtype] if grid.range.union(values) == grid.range)
    return next(holding, None)


def _only_moves(node: Node) -> bool:
    return moves_values(node.op.kind) and not node.layer


def _moves_computed_values(node: Node, network: Network) -> bool:
    return _only_moves(node) and bool(node.reads) and all(read.tensor in network.writer for read in node.reads)


def _casts_integers(node: Node) -> bool:
    return node.op.kind == "CAST" and "int" in node.op.input(0).dtype
