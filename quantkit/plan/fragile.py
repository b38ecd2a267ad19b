"""Rules that find small regions whose tensors 8 bits cannot carry.

They are a first guess from the graph and the ranges. With samples, the measured error finds what they miss.
"""

from collections.abc import Callable, Iterable, Iterator

from quantkit.analysis.norms import activations, is_plain_math
from quantkit.analysis.parts import steps_in_factors
from quantkit.analysis.streams import sums_before
from quantkit.graph.model import Tensor
from quantkit.graph.traversal import closure
from quantkit.ops.table import JOINS, TABLE, moves_values
from quantkit.plan.decisions import Decision, Situation
from quantkit.plan.ends import light_ends
from quantkit.plan.nodes import Network, Node
from quantkit.plan.reasons import Reason, because

# Beyond this ratio of largest to smallest input, one step changes the smallest values by several percent.
_MAX_RATIO = {"LOG": 32, "DIV": 32, "RSQRT": 64}
# Beyond this ratio, as before the LOG of a spectrogram, the layers that compute the tensor cannot round either.
_SPECTROGRAM_RATIO = 1e5
# A part of a joined output this much narrower than the widest loses three bits.
_MAX_PART_RATIO = 8
# Scores have only 256 steps, and most lie in the lowest few. Where a wider join costs nothing, they give up no bit.
_MAX_SPAN_BESIDE_SCORES = 2
# With a cell beyond this, the TANH's input has lost two bits.
_MAX_CELL = 4 * TABLE["TANH"].visible["int8"].high
# The int8 LOG_SOFTMAX has 256 steps of 1/16 below zero.
_MIN_LOG_SOFTMAX = -16


def loop_counters(situation: Situation) -> Iterator[Decision]:
    """The float scalars that a loop's condition depends on. In 8 bits, adding a small step can change nothing."""
    network = situation.network

    def is_scalar(node: Node) -> bool:
        return not node.layer and all(tensor.size == 1 for tensor in (*node.activations, *node.writes))

    tests = [node for node in network.nodes if node.op in network.loop_conditions and is_scalar(node)]
    region = closure(tests, lambda node: filter(is_scalar, network.before(node)))
    yield Decision(region, "float", because(Reason.LOOP_COUNTER))


def growing_cells(situation: Situation) -> Iterator[Decision]:
    """An LSTM's cell in a loop, if it adds up to far more than the TANH that reads it tells apart."""
    network = situation.network

    def through_light_ops(start: Node, step: Callable[[Node], list[Node]]) -> set[Node]:
        return closure([start], lambda node: (other for other in step(node) if other.op.kind in ("ADD", "MUL")))

    for slot in (node for node in network.nodes if node.op.kind == "WHILE"):
        values = situation.range_of(slot.reads[-1].tensor.key)
        if values is None or values.peak <= _MAX_CELL:
            continue
        cycle = through_light_ops(slot, network.after) & through_light_ops(slot, network.before)
        squashes = {later for node in cycle for later in network.after(node) if later.op.kind == "TANH"}
        if squashes and len(cycle) > 1:
            yield Decision(cycle | squashes, "float", because(Reason.GROWING_CELL))


def normalizations(situation: Situation) -> Iterator[Decision]:
    """Layer, instance and RMS norms that are written out as single ops.

    The gain is included: until it is applied, a few channels can be far larger than the rest.
    """
    for region in _norm_regions(situation.network):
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
        earlier = closure([node], lambda found: filter(is_light, network.before(found)))
        later = closure([node], lambda found: filter(is_light, network.after(found)))
        if all(any(found.op.kind == "BATCH_MATMUL" for found in side) for side in (earlier, later)):
            products = [found for found in later if found.op.kind == "BATCH_MATMUL"]
            values = closure(products, lambda found: filter(is_light, network.before(found)))
            yield Decision(earlier | later | values, "float", because(Reason.ATTENTION))


def decoding(situation: Situation) -> Iterator[Decision]:
    """The light ops after the last layers, if they place boxes or key points by constants such as anchors.

    A step of 8 bits is then a pixel or more. Only the mixed scheme asks for this; under int8 the rescue measures it.
    """
    network = situation.network

    def places(node: Node) -> bool:
        return node.op.kind in ("ADD", "SUB", "MUL") and any(read.tensor.data is not None for read in node.reads)

    for group in light_ends(network.nodes, network.before) if situation.mixes else ():
        if any(places(node) and node.op.key not in situation.gains for node in group):
            yield Decision(group, "float", because(Reason.DECODING))


def low_logarithms(situation: Situation) -> Iterator[Decision]:
    """A LOG_SOFTMAX whose outputs leave the range that its integer kernel fixes."""
    for node in situation.dtypes:
        values = situation.range_of(node.op.output.key) if node.op.kind == "LOG_SOFTMAX" else None
        if values and values.low < _MIN_LOG_SOFTMAX:
            yield Decision([node], "float", because(Reason.LOW_LOGARITHMS, lowest=_MIN_LOG_SOFTMAX))


def small_values(situation: Situation) -> Iterator[Decision]:
    """Ops that magnify the smallest of their inputs, with the ops that compute those inputs."""
    network = situation.network
    magnifiers = [node for node in network.nodes if node.op.kind in _MAX_RATIO and node.reads]
    in_a_norm = set().union(*_norm_regions(network)) if magnifiers else set()
    # The regions so far, by whether they go through layers. No search walks one again, which keeps this linear.
    found: dict[bool, set[Node]] = {False: set(), True: set()}
    for node in magnifiers:
        operand = node.reads[-1].tensor
        values = situation.range_of(operand.key)
        if values is None or node in in_a_norm:
            continue
        smallest = min(abs(values.low), abs(values.high))
        ratio = values.peak / max(smallest, 1e-30)
        if ratio > _MAX_RATIO[node.op.kind]:
            through_layers = ratio > _SPECTROGRAM_RATIO and node.op.kind == "LOG"
            region = _feeding(operand, network, through_layers, found[through_layers])
            found[through_layers] |= region
            yield Decision({node, *region}, "float", because(Reason.SMALL_VALUES, kind=node.op.kind))


def uneven_parts(situation: Situation) -> Iterator[Decision]:
    """Each op that gives an output parts of very different size, with the ops from it to that output."""
    network = situation.network
    answers = (tensor for subgraph in network.entries for tensor in subgraph.outputs if tensor not in network.buffers)
    pending = [network.writer[tensor] for tensor in answers if tensor in network.writer]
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
        region = closure([join], lambda node: movers.intersection(network.after(node)))
        movers.difference_update(region)
        yield Decision(region, "float", because(Reason.UNEVEN_PARTS))


def _is_uneven(join: Node, situation: Situation) -> bool:
    ranges = (situation.range_of(tensor.key) for tensor in join.activations)
    spans = [values.span for values in ranges if values and values.span]
    if not spans:
        return False
    is_free = situation.float_io and (situation.mixes or not situation.insists)
    if is_free and max(spans) > _MAX_SPAN_BESIDE_SCORES and _holds_scores(join, situation.network):
        return True
    return max(spans) > _MAX_PART_RATIO * min(spans)


def _holds_scores(join: Node, network: Network) -> bool:
    sources = closure([join], lambda node: network.before(node) if moves_values(node.op.kind) else ())
    return any(node.op.kind == "LOGISTIC" for node in sources)


def _norm_regions(network: Network) -> Iterator[set[Node]]:
    """Each norm with the sums that feed it, since a stream gathers outliers and a norm magnifies its quiet rows."""
    for norm in network.norms:
        inputs = (tensor for op in norm.ops for tensor in activations(op))
        sums = sums_before(inputs, network.edges, lambda op: op.kind == "ADD" and not op.activation)
        yield network.nodes_of(norm.ops | sums)


def _feeding(operand: Tensor, network: Network, through_layers: bool, known: set[Node]) -> set[Node]:
    """The ops that compute a tensor, back to the last point where values were of ordinary size, less the known."""

    def belongs(node: Node) -> bool:
        if node in known:
            return False
        if node.multiplies:
            return through_layers and not node.op.activation
        return is_plain_math(node.op, network.edges) or node.op.kind in ("SOFTMAX", "LOGISTIC")

    def step(node: Node) -> Iterable[Node]:
        # These make tiny outputs from ordinary inputs, so the region starts with them.
        if node.op.kind in ("SOFTMAX", "LOGISTIC", "EXP"):
            return ()
        return filter(belongs, network.before(node))

    first = network.writer.get(operand)
    return closure([first], step) if first and belongs(first) else set()
