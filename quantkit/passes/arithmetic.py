"""Arithmetic with constants, such as a batch norm that the converter left in pieces. Each piece rounds again."""

from typing import NamedTuple

import numpy as np

from quantkit.graph.model import Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.kernels import Array
from quantkit.passes.identities import is_unquantized

# A larger constant is a mask, or an offset whose place in the order of the ops matters to float32's precision.
_MAX_CONSTANT = 4096.0


class Line(NamedTuple):
    """gain * source + offset."""

    source: Tensor
    gain: Array
    offset: Array


def line_of(op: Op | None) -> Line | None:
    if op is None or op.kind not in ("ADD", "SUB", "MUL") or not op.output.is_float or not is_unquantized(op):
        return None
    constants = [tensor.data for tensor in op.operands if tensor.data is not None]
    if len(constants) != 1 or op.computed[0].shape != op.output.shape or not np.isfinite(constants[0]).all():
        return None
    (source,) = op.computed
    value = constants[0].astype(np.float64)
    if op.kind == "MUL":
        return Line(source, value, np.zeros(()))
    sign = -1.0 if op.kind == "SUB" else 1.0
    return Line(source, np.ones(()), sign * value) if source is op.input(0) else Line(source, np.array(sign), value)


def _is_ordinary(line: Line) -> bool:
    return all(values.size and np.abs(values).max() < _MAX_CONSTANT for values in (line.gain, line.offset))


@rule("ADD", "SUB", "MUL")
def chain_of_constants(op: Op, build: Rewrite) -> None:
    """Any run of such ops is one MUL and one ADD."""
    line = line_of(op)
    chain = [op]
    while line and build.edges.only_consumer(line.source):
        writer = build.edges.producer.get(line.source)
        earlier = line_of(writer)
        if writer is None or earlier is None or writer.activation or not _is_ordinary(earlier):
            break
        line = Line(earlier.source, line.gain * earlier.gain, line.gain * earlier.offset + line.offset)
        chain.append(writer)
    if line is None or not _is_ordinary(line):
        return
    steps = [("MUL", line.gain)] * bool((line.gain != 1).any()) + [("ADD", line.offset)] * bool(line.offset.any())
    if not 0 < len(steps) < len(chain):
        return
    build.remove(*chain)
    value = line.source
    for kind, constant in steps[:-1]:
        value = build.op(kind, [value, constant.astype(np.float32)], [op.output.derive("scaled")]).output
    kind, constant = steps[-1]
    build.op(kind, [value, constant.astype(np.float32)], op.outputs, fusedActivationFunction=op.activation)
