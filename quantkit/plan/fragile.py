"""Finds the small regions whose tensors 8 bits cannot carry."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from quantkit.graph.model import Tensor
from quantkit.kernels.affine import Range
from quantkit.ops.table import moves_values
from quantkit.plan.nodes import Network, Node

# Beyond this ratio of largest to smallest input, one step changes the smallest values by several percent.
_WIDEST_RATIO = {"LOG": 32, "DIV": 32, "RSQRT": 64}
# Beyond this ratio, the linear layers that compute such a tensor cannot round their inputs either.
_RATIO_OF_A_FRONT_END = 1e5
# A part of a joined output this much narrower than the widest loses three bits.
_UNEVEN_HEADS = 8
# No normalization has more ops than this between its square and its root, or between two uses of its data.
_LONGEST_STEP = 8
_LOWEST_LOG_SOFTMAX = -16
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MEAN", "SUM", "SQRT", "RSQRT", "ABS", "EXP")


def fragile_regions(network: Network, ranges: Mapping[str, Range]) -> Iterator[tuple[Iterable[Node], str]]:
    if deciding := _loop_counters(network):
        yield deciding, "it decides when a loop ends, which rounding could change or prevent"
    in_a_norm: set[Node] = set()
    feeding: dict[bool, set[Node]] = {False: set(), True: set()}
    for node in network.nodes:
        if node.op.kind in ("RSQRT", "SQRT") and (region := _normalization(node, network)):
            in_a_norm |= region
            yield region, "it is part of a normalization, whose variance 8 bits cannot carry"
    for node in network.nodes:
        if node.op.kind == "LOG_SOFTMAX" and ranges.get(node.op.output.key, Range(0, 0)).low < _LOWEST_LOG_SOFTMAX:
            yield [node], f"its outputs go below {_LOWEST_LOG_SOFTMAX}, where the integer kernel stops"
        if node.op.kind in _WIDEST_RATIO and node not in in_a_norm and node.reads:
            operand = node.reads[-1].tensor
            values = ranges.get(operand.key)
            ratio = values.peak / max(min(map(abs, values)), 1e-30) if values else 0
            if ratio > _WIDEST_RATIO[node.op.kind]:
                through_layers = ratio > _RATIO_OF_A_FRONT_END and node.op.kind == "LOG"
                region = _feeding(operand, network, through_layers, feeding[through_layers])
                feeding[through_layers] |= region
                yield {node, *region}, f"{node.op.kind} needs small values that 8 bits would round away"


def uneven_heads(network: Network, ranges: Mapping[str, Range]) -> Iterator[list[Node]]:
    """Each op that joins parts of very different size into an output, with the ops from it to that output."""
    pending = [network.writer[t] for subgraph in network.entries for t in subgraph.outputs if t in network.writer]
    seen: set[Node] = set()
    heads = []
    while pending:
        node = pending.pop()
        if node in seen or not moves_values(node.op.kind):
            continue
        seen.add(node)
        spans = [ranges[t.key].span for t in node.activations if t.key in ranges and ranges[t.key].span]
        if node.op.kind in ("CONCATENATION", "PACK") and spans and max(spans) > _UNEVEN_HEADS * min(spans):
            heads.append(node)
        pending += network.before(node)
    for head in heads:
        later = _spread([head], lambda node: seen.intersection(network.after(node)))
        seen.difference_update(later)
        yield [head, *(later - {head})]


def _is_arithmetic(node: Node) -> bool:
    return node.op.kind in _ARITHMETIC or (moves_values(node.op.kind) and not node.layer)


def _is_square(node: Node) -> bool:
    return node.op.kind == "SQUARED_DIFFERENCE" or (node.op.kind == "MUL" and len(set(node.op.operands)) == 1)


def _spread(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(start)
    pending = list(found)
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _loop_counters(network: Network) -> set[Node]:
    """The float scalars that a loop's condition depends on. In 8 bits, adding a small step can change nothing."""

    def is_scalar(node: Node) -> bool:
        return not node.layer and all(tensor.size == 1 for tensor in (*node.activations, *node.writes))

    loops = [op for subgraph in network.subgraphs for op in subgraph.ops if op.kind == "WHILE"]
    tests = {op for loop in loops for op in loop.subgraphs["condSubgraphIndex"].ops}
    start = [node for node in network.nodes if node.op in tests and is_scalar(node)]
    return _spread(start, lambda node: filter(is_scalar, network.before(node)))


def _normalization(root: Node, network: Network) -> set[Node]:
    """From the tensor whose spread is measured, to the last op that reads a statistic of it."""
    chain = [root]
    while not _is_square(chain[-1]):
        earlier = [node for node in network.before(chain[-1]) if _is_arithmetic(node)]
        if not earlier or len(chain) > _LONGEST_STEP:
            return set()
        chain.append(earlier[0])
    full_size = chain[-1].op.output.size
    if root.op.output.size >= full_size:
        return set()

    @cache
    def is_statistic(tensor: Tensor, depth: int = 0) -> bool:
        """Also when a constant has broadcast it to full size, as Keras's gain and offset do."""
        if tensor.size < full_size:
            return True
        writer = network.writer.get(tensor)
        if writer is None or depth > _LONGEST_STEP or writer.op.kind not in ("ADD", "SUB", "MUL"):
            return False
        return bool(writer.activations) and all(is_statistic(source, depth + 1) for source in writer.activations)

    def neighbours(node: Node) -> Iterator[Node]:
        for tensor in filter(is_statistic, node.writes):
            yield from filter(_is_arithmetic, network.readers[tensor])
        for earlier in filter(_is_arithmetic, network.before(node)):
            if any(map(is_statistic, earlier.writes)):
                yield earlier

    region = _spread(chain, neighbours)
    divides = any(node.op.kind in ("RSQRT", "DIV") for node in region)
    return _spread(region, lambda node: _residual_sums(node, network)) if divides else set()


def _residual_sums(node: Node, network: Network) -> Iterator[Node]:
    """The stream that a layer norm reads gathers outliers, and its nearly constant rows get magnified."""
    return (n for n in network.before(node) if n.op.kind in ("ADD", "RESHAPE") and not n.op.activation)


def _feeding(operand: Tensor, network: Network, through_layers: bool, known: set[Node]) -> set[Node]:
    """The ops that compute a tensor, back to the last point where values were of ordinary size, less the known."""

    def joins(node: Node) -> bool:
        if node in known:
            return False
        if node.layer and not node.layer.is_lookup:
            return through_layers and not node.op.activation
        return _is_arithmetic(node) or node.op.kind in ("SOFTMAX", "LOGISTIC")

    def step(node: Node) -> Iterable[Node]:
        restores_size = node.op.kind in ("SOFTMAX", "LOGISTIC", "EXP")
        return () if restores_size else filter(joins, network.before(node))

    first = network.writer.get(operand)
    return _spread([first] if first and joins(first) else [], step)
