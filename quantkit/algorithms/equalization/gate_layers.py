"""Gives each int8 gate a copy of its input, so that the product's other operand can take a factor for each channel.

    x * gate(x)    becomes    x * gate(layer(x))

The layer is depthwise. Once x is equalized to s x, its weights are 1 / s.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from quantkit.analysis.gates import Gate, gate_of
from quantkit.graph.channelwise import as_rows, can_be_rows, channelwise, reshape
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.ops.layers import layer_of
from quantkit.passes.gates import as_product


def add_gate_layers(subgraph: Subgraph, int8: Collection[str], whole: Collection[str] = ()) -> None:
    """`int8` are the keys of the ops that are planned in int8. The kinds of op in `whole` are not taken apart."""
    keys = set(int8)

    @rule("GELU", "HARD_SWISH", when=lambda op: op.key in int8 and op.kind not in whole)
    def gate_after_a_layer(op: Op, build: Rewrite) -> None:
        if _follows_a_layer(op.input(0), build.edges):
            build.add(*as_product(op))
            keys.update(part.key for part in build.ops)

    @rule("MUL", when=lambda op: op.key in keys)
    def gate_layer(product: Op, build: Rewrite) -> None:
        gate = gate_of(product, build.edges)
        needs_layer = gate and not gate.layer and _follows_a_layer(gate.data, build.edges)
        if gate and needs_layer and keys.issuperset(op.key for op in gate.ops):
            _rebuild(gate, build)

    apply_rules(subgraph, [gate_after_a_layer])
    apply_rules(subgraph, [gate_layer])


def _follows_a_layer(tensor: Tensor, edges: Edges) -> bool:
    """Otherwise nothing could give it a factor."""
    writer = edges.producer.get(tensor)
    while writer and writer.kind == "RESHAPE" and writer.input(0).shape[-1:] == tensor.shape[-1:]:
        writer = edges.producer.get(writer.input(0))
    return bool(writer and layer_of(writer) and can_be_rows(tensor) and tensor not in edges.outputs)


def _rebuild(gate: Gate, build: Rewrite) -> None:
    """A depthwise layer needs four axes, so the gate and the product work on that shape."""
    head, *rest = gate.ops
    product = gate.product
    tensors = (gate.data, product.output, *(op.output for op in gate.ops))
    needs_reshape = len(gate.data.shape) != 4
    twins = {tensor: as_rows(tensor.derive("rows")) if needs_reshape else tensor for tensor in tensors}
    data = twins[gate.data]

    def add_copy(op: Op, twin_of: Mapping[Tensor, Tensor]) -> None:
        inputs: list[Tensor | None] = [twin_of.get(tensor, tensor) for tensor in op.operands]
        build.add(replace(op, inputs=inputs, outputs=[twins[op.output]]), standing_for=op)

    build.remove(*gate.ops)
    if needs_reshape:
        build.add(reshape(gate.data, data), standing_for=head)
    key = f"{product.key}/line"
    number = next((tensor.values.item() for tensor in head.operands if tensor.data is not None), None)
    if head.kind in ("ADD", "MUL") and number is not None and not any(gate.data in op.operands for op in rest):
        # The layer does the work of the first op too, whose clamp then sets the layer's range.
        factor, offset = (number, 0.0) if head.kind == "MUL" else (1.0, number)
        copy = twins[head.output]
        layer = channelwise(key, data, copy, factor, offset, fusedActivationFunction=head.activation)
    else:
        copy = data.derive("line")
        layer = channelwise(key, data, copy)
        rest = gate.ops
    build.add(*layer, standing_for=head)
    for op in rest:
        add_copy(op, twins | {gate.data: copy})
    add_copy(product, twins)
    if needs_reshape:
        build.add(reshape(twins[product.output], product.output), standing_for=product)
