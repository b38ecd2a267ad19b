"""Which composites stay composites.

A composite names a function, such as odml.rms_norm, and carries a decomposition into builtin ops. Runtimes have fused
kernels for the functions that they know, and a language model decodes tens of times slower without them.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.graph.model import Edges, Identity, Model, Op, Subgraph, Tensor, reachable
from quantkit.ops.table import weight_spec
from quantkit.passes.inlining import COMPOSITE, DECOMPOSITION


def can_stay(composite: Op) -> bool:
    """Whether its weights can be quantized where they are.

    A weight that is passed in as an operand is no constant inside the decomposition, so only inlining reaches it.
    """
    body = composite.subgraphs[DECOMPOSITION]
    pairs = zip(body.inputs, composite.operands, strict=True)
    constants = {inner for inner, outer in pairs if outer.data is not None}
    for op in body.ops:
        spec = weight_spec(op)
        if spec and not constants.isdisjoint([op.optional(spec.position), op.optional(spec.bias)]):
            return False
        if op.subgraphs and any(tensor in constants and len(tensor.shape) > 1 for tensor in op.operands):
            return False
    return True


def holds_weights(op: Op) -> bool:
    """Whether it is a composite with a matrix of constants somewhere in its decomposition."""
    if op.kind != COMPOSITE:
        return False
    inner_ops = (inner for body in reachable([op.subgraphs[DECOMPOSITION]]) for inner in body.ops)
    operands = (tensor for inner in inner_ops for _, tensor in inner.float_inputs())
    return any(tensor.data is not None and len(tensor.shape) > 1 and tensor.size > 1 for tensor in operands)


def restore_composites(original: Model, prepared: Model, quantized: Model) -> None:
    """Put back, in the quantized model, each inlined composite whose ops all stayed float.

    With integer activations that is known only at the end, and the planner must see the ops inside to find out.
    `prepared` is the float model that the quantized one was made from.
    """
    float_graphs = {subgraph.key: subgraph for subgraph in prepared.subgraphs}
    subgraphs = {subgraph.key: subgraph for subgraph in quantized.subgraphs}
    # The quantized model gets decompositions of its own, since writing it takes it apart.
    for source in original.copy().subgraphs:
        composites = [op for op in source.ops if op.kind == COMPOSITE]
        if composites and source.key in subgraphs:
            _restore_in(subgraphs[source.key], float_graphs[source.key], composites)
    quantized.subgraphs = reachable(quantized.subgraphs)


def _restore_in(subgraph: Subgraph, float_graph: Subgraph, composites: list[Op]) -> None:
    inlined: dict[Identity, dict[str, Op]] = defaultdict(dict)
    for op in float_graph.ops:
        for identity in op.formerly:
            inlined[identity][op.key] = op
    edges = Edges(subgraph)
    for composite in composites:
        before = inlined[composite.identities[0]]
        ops = [op for op in subgraph.ops if op.key in before]
        if ops and len(ops) == len(before) and (restored := _restored(composite, ops, before, edges)):
            _put_in_place(restored, ops, subgraph)


def _restored(composite: Op, ops: list[Op], before: Mapping[str, Op], edges: Edges) -> Op | None:
    """The composite on the tensors that its ops now read and write, if they still compute what they did."""
    operand_keys = {tensor.key for tensor in composite.operands}
    now: dict[str, Tensor] = {}
    for op in ops:
        old = before[op.key]
        if (op.kind, len(op.operands)) != (old.kind, len(old.operands)) or op.subgraphs:
            return None
        for was, tensor in zip((*old.operands, *old.outputs), (*op.operands, *op.outputs), strict=True):
            if tensor.dtype != was.dtype or now.setdefault(was.key, tensor) is not tensor:
                return None
            # An algorithm may have changed an operand, such as a norm's gain, but not a constant of the function.
            is_inner_constant = was.data is not None and was.key not in operand_keys
            if is_inner_constant and (
                tensor.data is None or not np.array_equal(was.values, tensor.data, equal_nan=True)
            ):
                return None
    # A constant operand that no op reads any more was folded into the constants, which are as they were.
    operands = [now.get(t.key, replace(t) if t.data is not None else None) for t in composite.operands]
    written = {tensor for op in ops for tensor in op.outputs}
    outputs = [now[tensor.key] for tensor in composite.outputs if now.get(tensor.key) in written]
    read = {tensor for op in ops for tensor in op.operands if tensor.data is None}
    if None in operands or len(outputs) != len(composite.outputs) or not read <= {*written, *operands}:
        return None
    for inner in written - set(outputs):
        if inner in edges.outputs or not set(edges.consumers[inner]) <= set(ops):
            return None
    return replace(composite, inputs=operands, outputs=outputs)


def _put_in_place(composite: Op, ops: list[Op], subgraph: Subgraph) -> None:
    """It goes where its last op was, unless something before that already needs one of its results."""
    last = subgraph.ops.index(ops[-1])
    earlier = [op for op in subgraph.ops[:last] if op not in ops]
    if all(set(composite.outputs).isdisjoint(op.operands) for op in earlier):
        subgraph.ops = [*earlier, composite, *subgraph.ops[last + 1 :]]
