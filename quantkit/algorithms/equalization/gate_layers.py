"""Gives each int8 gate a copy of its input, so that the product's other operand can take a factor for each channel.

    x * gate(x)    becomes    x * gate(line(x))

The line is a depthwise layer. Once x is equalized to s x, its weights are 1 / s.
"""

from collections.abc import Collection
from dataclasses import replace

from quantkit.graph.channelwise import as_rows, can_be_rows, channelwise, reshape
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.ops.layers import layer_of
from quantkit.passes.gates import LINE, as_product

_ELEMENTWISE = ("ADD", "SUB", "MUL", "LOGISTIC", "TANH", "RELU6", "RELU_0_TO_1", "MINIMUM", "MAXIMUM")


def open_gates(subgraph: Subgraph, int8: Collection[str], whole: Collection[str] = ()) -> None:
    """`int8` are the keys of the ops that are planned in int8. The kinds of op in `whole` are not taken apart."""
    edges = Edges(subgraph)
    ops = []
    narrow: set[Op] = set()
    for op in subgraph.ops:
        opens = op.key in int8 and op.kind not in whole and op.inputs and _follows_a_layer(op.input(0), edges)
        parts = as_product(op) if opens else []
        ops += parts or [op]
        narrow.update(parts or [op] if op.key in int8 else [])
    subgraph.ops = ops

    edges = Edges(subgraph)
    replacements: dict[Op, list[Op]] = {}
    for product in (op for op in ops if op.kind == "MUL" and op in narrow):
        for data, gate in (product.operands, product.operands[::-1]):
            chain = _gate_ops(data, gate, product, edges) if _follows_a_layer(data, edges) else []
            if chain and narrow.issuperset(chain):
                replacements |= {op: [] for op in chain} | {product: _opened(data, chain, product)}
                break
    subgraph.replace_ops(replacements)


def _follows_a_layer(tensor: Tensor, edges: Edges) -> bool:
    """Otherwise nothing could give it a factor."""
    writer = edges.producer.get(tensor)
    while writer and writer.kind == "RESHAPE" and writer.input(0).shape[-1:] == tensor.shape[-1:]:
        writer = edges.producer.get(writer.input(0))
    return bool(writer and layer_of(writer) and can_be_rows(tensor) and tensor not in edges.outputs)


def _gate_ops(data: Tensor, gate: Tensor, product: Op, edges: Edges) -> list[Op]:
    """The ops that compute the gate from the data, in order. Empty unless they and the product are all that read it."""
    chain: dict[Op, None] = {}

    def visit(tensor: Tensor) -> bool:
        if tensor is data or (tensor.data is not None and tensor.size == 1):
            return True
        op = edges.producer.get(tensor)
        if op is None or op.kind not in _ELEMENTWISE or tensor.shape != data.shape or tensor in edges.outputs:
            return False
        if op not in chain and all(map(visit, op.operands)):
            chain[op] = None
        return op in chain

    if gate is data or not visit(gate):
        return []
    readers = {reader for tensor in (data, *(op.output for op in chain)) for reader in edges.consumers[tensor]}
    return list(chain) if readers == {*chain, product} else []


def _opened(data: Tensor, chain: list[Op], product: Op) -> list[Op]:
    """The gate and the product. A depthwise layer needs four axes, so all of them work on that shape."""
    head = chain[0]
    result = product.output
    before: list[Op] = []
    after: list[Op] = []
    if len(data.shape) != 4:
        twins = {t: as_rows(t.derive("rows")) for t in (data, result, *(op.output for op in chain))}
        for op in (*chain, product):
            op.inputs = [twins.get(tensor, tensor) for tensor in op.operands]
            op.outputs = [twins[op.output]]
        before = [reshape(data, twins[data])]
        after = [reshape(twins[result], result)]
        data = twins[data]

    key = f"{product.key}/{LINE}"
    number = next((tensor.values.item() for tensor in head.operands if tensor.data is not None), None)
    if head.kind in ("ADD", "MUL") and number is not None and not any(data in op.operands for op in chain[1:]):
        # The line does the work of the first op too, whose clamp then sets the line's range.
        factor, offset = (number, 0.0) if head.kind == "MUL" else (1.0, number)
        line = channelwise(key, data, head.output, factor, offset, fusedActivationFunction=head.activation)
        chain = chain[1:]
    else:
        copy = data.derive(LINE)
        line = channelwise(key, data, copy)
        for op in chain:
            op.inputs = [copy if tensor is data else tensor for tensor in op.inputs]

    def standing_for(op: Op, parts: list[Op]) -> list[Op]:
        return [replace(part, formerly=op.identities) for part in parts]

    return [*standing_for(head, before + line), *chain, product, *standing_for(product, after)]
