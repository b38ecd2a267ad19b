"""Rules that find small regions whose tensors 8 bits cannot carry.

They are a first guess from the graph and the ranges. With samples, the measured error finds what they miss.
"""

from collections.abc import Iterable, Iterator
from functools import cache

from quantkit.analysis.parts import steps_in_factors
from quantkit.graph.model import Tensor
from quantkit.ops.table import JOINS, moves_values
from quantkit.plan.decisions import Decision, Situation
from quantkit.plan.nodes import Network, Node, spread
from quantkit.plan.reasons import Reason, because

# Beyond this ratio of largest to smallest input, one step changes the smallest values by several percent.
_WIDEST_RATIO = {"LOG": 32, "DIV": 32, "RSQRT": 64}
# Beyond this ratio, the linear layers that compute such a tensor cannot round their inputs either.
_RATIO_OF_A_FRONT_END = 1e5
# A part of a joined output this much narrower than the widest loses three bits.
_UNEVEN_PARTS = 8
# No normalization has more ops than this between its square and its root, or between two uses of its data.
_LONGEST_STEP = 8
# The int8 LOG_SOFTMAX has 256 steps of 1/16 below zero.
_LOWEST_LOG_SOFTMAX = -16
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MEAN", "SUM", "SQRT", "RSQRT", "ABS", "EXP")


def loop_counters(situation: Situation) -> Iterator[Decision]:
    """The float scalars that a loop's condition depends on. In 8 bits, adding a small step can change nothing."""
    network = situation.network

    def is_scalar(node: Node) -> bool:
        return not node.layer and all(tensor.size == 1 for tensor in (*node.activations, *node.writes))

    tests = [node for node in network.nodes if node.op in network.loop_conditions and is_scalar(node)]
    region = spread(tests, lambda node: filter(is_scalar, network.before(node)))
    yield Decision(region, "float", because(Reason.LOOP_COUNTER))


def normalizations(situation: Situation) -> Iterator[Decision]:
    """Layer, instance and RMS norms that are written out as single ops."""
    for region in _normalizations(situation.network):
        yield Decision(region, "float", because(Reason.NORMALIZATION))


def attention(situation: Situation) -> Iterator[Decision]:
    """Two products with a SOFTMAX between them, and the ops that move their operands and results about.

    Only the mixed scheme asks for this. Under int8 the products are float anyway where they are large, for speed.
    """
    network = situation.network

    def is_light(node: Node) -> bool:
        return not node.layer and (moves_values(node.op.kind) or node.op.kind in ("ADD", "MUL", "BATCH_MATMUL"))

    for node in network.nodes if situation.mixes else ():
        if node.op.kind != "SOFTMAX":
            continue
        earlier = spread([node], lambda found: filter(is_light, network.before(found)))
        later = spread([node], lambda found: filter(is_light, network.after(found)))
        if all(any(found.op.kind == "BATCH_MATMUL" for found in side) for side in (earlier, later)):
            products = [found for found in later if found.op.kind == "BATCH_MATMUL"]
            values = spread(products, lambda found: filter(is_light, network.before(found)))
            yield Decision(earlier | later | values, "float", because(Reason.ATTENTION))


def low_logarithms(situation: Situation) -> Iterator[Decision]:
    """A LOG_SOFTMAX whose outputs leave the range that its integer kernel fixes."""
    for node in situation.dtypes:
        values = situation.range_of(node.op.output.key) if node.op.kind == "LOG_SOFTMAX" else None
        if values and values.low < _LOWEST_LOG_SOFTMAX:
            yield Decision([node], "float", because(Reason.LOW_LOGARITHMS, lowest=_LOWEST_LOG_SOFTMAX))


def small_values(situation: Situation) -> Iterator[Decision]:
    """Ops that magnify the smallest of their inputs, with the ops that compute those inputs."""
    network = situation.network
    magnifiers = [node for node in network.nodes if node.op.kind in _WIDEST_RATIO and node.reads]
    in_a_norm = set().union(*_normalizations(network)) if magnifiers else set()
    # The regions so far, by whether they go through layers. No search walks one again, which keeps this linear.
    found: dict[bool, set[Node]] = {False: set(), True: set()}
    for node in magnifiers:
        operand = node.reads[-1].tensor
        values = situation.range_of(operand.key)
        if values is None or node in in_a_norm:
            continue
        smallest = min(abs(values.low), abs(values.high))
        ratio = values.peak / max(smallest, 1e-30)
        if ratio > _WIDEST_RATIO[node.op.kind]:
            through_layers = ratio > _RATIO_OF_A_FRONT_END and node.op.kind == "LOG"
            region = _feeding(operand, network, through_layers, found[through_layers])
            found[through_layers] |= region
            yield Decision({node, *region}, "float", because(Reason.SMALL_VALUES, kind=node.op.kind))


def uneven_parts(situation: Situation) -> Iterator[Decision]:
    """Each op that gives an output parts of very different size, with the ops from it to that output."""
    network = situation.network
    pending = [network.writer[t] for subgraph in network.entries for t in subgraph.outputs if t in network.writer]
    movers: set[Node] = set()
    joins = []
    while pending:
        node = pending.pop()
        if node in movers:
            continue
        if node.op.kind == "MUL" and any(steps_in_factors(node.op, axis) for axis in range(len(node.op.output.shape))):
            movers.add(node)
            joins.append(node)
        if not moves_values(node.op.kind):
            continue
        movers.add(node)
        if node.op.kind in JOINS and _is_uneven(node, situation):
            joins.append(node)
        pending += network.before(node)
    for join in joins:
        region = spread([join], lambda node: movers.intersection(network.after(node)))
        movers.difference_update(region)
        yield Decision(region, "float", because(Reason.UNEVEN_PARTS))


def _is_uneven(join: Node, situation: Situation) -> bool:
    ranges = (situation.range_of(tensor.key) for tensor in join.activations)
    spans = [values.span for values in ranges if values and values.span]
    return bool(spans) and max(spans) > _UNEVEN_PARTS * min(spans)


def _is_arithmetic(node: Node) -> bool:
    return node.op.kind in _ARITHMETIC or _is_square(node) or (moves_values(node.op.kind) and not node.layer)


def _is_square(node: Node) -> bool:
    is_own_product = node.op.kind in ("MUL", "BATCH_MATMUL") and len(set(node.op.operands)) == 1
    return is_own_product or node.op.kind == "SQUARED_DIFFERENCE"


def _normalizations(network: Network) -> list[set[Node]]:
    roots = (node for node in network.nodes if node.op.kind in ("RSQRT", "SQRT"))
    return [region for root in roots if (region := _normalization(root, network))]


def variance_chain(root: Node, network: Network) -> list[Node]:
    """From a root back to the square of the values whose variance it reads. Empty if it reads none."""
    chain = [root]
    while not _is_square(chain[-1]):
        earlier = [node for node in network.before(chain[-1]) if _is_arithmetic(node)]
        if not earlier or len(chain) > _LONGEST_STEP:
            return []
        chain.append(earlier[0])
    return chain if root.op.output.size < _squared_size(chain[-1]) else []


def _squared_size(square: Node) -> int:
    return max(tensor.size for tensor in square.op.operands)


def _normalization(root: Node, network: Network) -> set[Node]:
    """From the tensor whose spread is measured, to the last op that reads a statistic of it. Empty if it is no norm."""
    if not (chain := variance_chain(root, network)):
        return set()
    full_size = _squared_size(chain[-1])

    @cache
    def is_statistic(tensor: Tensor, depth: int = 0) -> bool:
        """A statistic is smaller than the data, unless a constant has broadcast it, as Keras's gain and offset do."""
        if tensor.size < full_size:
            return True
        writer = network.writer.get(tensor)
        if writer is None or depth > _LONGEST_STEP or writer.op.kind not in ("ADD", "SUB", "MUL"):
            return False
        return bool(writer.activations) and all(is_statistic(source, depth + 1) for source in writer.activations)

    def sharing_a_statistic(node: Node) -> Iterator[Node]:
        for tensor in filter(is_statistic, node.writes):
            yield from filter(_is_arithmetic, network.readers[tensor])
        for earlier in filter(_is_arithmetic, network.before(node)):
            if any(map(is_statistic, earlier.writes)):
                yield earlier

    region = spread(chain, sharing_a_statistic)
    if not any(node.op.kind in ("RSQRT", "DIV") for node in region):
        return set()
    region = spread(region, lambda node: _gain_and_offset(node, network))
    return spread(region, lambda node: _residual_sums(node, network))


def _gain_and_offset(node: Node, network: Network) -> list[Node]:
    """The ops that finish a norm. Until its gain is applied, a few channels can be far larger than the rest."""
    later = (other for other in network.after(node) if other.op.kind in ("ADD", "MUL", "RESHAPE"))
    return [other for other in later if len(other.activations) == 1 and not _is_square(other)]


def _residual_sums(node: Node, network: Network) -> list[Node]:
    """The sums that feed a norm. That stream gathers outliers, and the norm magnifies its nearly constant rows."""
    return [other for other in network.before(node) if other.op.kind in ("ADD", "RESHAPE") and not other.op.activation]


def _feeding(operand: Tensor, network: Network, through_layers: bool, known: set[Node]) -> set[Node]:
    """The ops that compute a tensor, back to the last point where values were of ordinary size, less the known."""

    def belongs(node: Node) -> bool:
        if node in known:
            return False
        if node.multiplies:
            return through_layers and not node.op.activation
        return _is_arithmetic(node) or node.op.kind in ("SOFTMAX", "LOGISTIC")

    def step(node: Node) -> Iterable[Node]:
        # These make tiny outputs from ordinary inputs, so the region starts with them.
        if node.op.kind in ("SOFTMAX", "LOGISTIC", "EXP"):
            return ()
        return filter(belongs, network.before(node))

    first = network.writer.get(operand)
    return spread([first], step) if first and belongs(first) else set()
