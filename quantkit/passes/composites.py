"""Which composites stay composites.

A composite names a function, such as odml.rms_norm, and carries a decomposition into builtin ops. Runtimes have fused
kernels for the functions that they know, and a language model decodes tens of times slower without them.
"""

from quantkit.graph.model import Op, reachable
from quantkit.ops.table import TABLE
from quantkit.passes.inlining import COMPOSITE, DECOMPOSITION


def can_stay(composite: Op) -> bool:
    """Whether its weights can be quantized where they are.

    A weight that is passed in as an operand is no constant inside the decomposition, so only inlining reaches it.
    """
    body = composite.subgraphs[DECOMPOSITION]
    pairs = zip(body.inputs, composite.operands, strict=True)
    constants = {inner for inner, outer in pairs if outer.data is not None}
    for op in body.ops:
        spec = TABLE[op.kind].weights if op.kind in TABLE else None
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
