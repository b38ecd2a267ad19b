"""An elementwise function that no builtin computes, held as one op so that nothing inside it is ever rounded.

No runtime has such an op. In float it is written as the ops that it came in. An int8 input has only 256 values, so
then it is a table of their results.
"""

from dataclasses import replace

import numpy as np

from quantkit.graph.codes import TYPE_CODES
from quantkit.graph.model import Model, Op, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine

FUNCTION = "FUNCTION"
_STORED = np.arange(-128, 128)


def results_on_grid(op: Op, grid: Affine) -> Array:
    """For each channel, the function at each of the values that an int8 input can hold."""
    assert op.curve is not None
    inputs = op.curve.inputs
    finite = ((column, np.isfinite(column)) for column in op.curve.results.T)
    return np.array([np.interp(grid.dequantize(_STORED), inputs[known], column[known]) for column, known in finite])


@rule(FUNCTION, scope="function")
def write_function(op: Op, build: Rewrite) -> None:
    if op.output.is_float:
        _as_it_came(op, build)
    else:
        _as_table(op, build)


def _as_it_came(op: Op, build: Rewrite) -> None:
    assert op.curve is not None
    ops = op.curve.ops
    twins: dict[Tensor, Tensor] = {ops[0].computed[0]: op.input(0), ops[-1].output: op.output}
    twins |= {part.output: replace(build.like(op.output), dtype=part.output.dtype) for part in ops[:-1]}
    for part in ops:
        for constant in (tensor for tensor in part.operands if tensor not in twins):
            twins[constant] = build.constant(constant.values.reshape(op.curve.channels if constant.size > 1 else ()))
        inputs: list[Tensor | None] = [twins[tensor] for tensor in part.operands]
        build.add(replace(part, inputs=inputs, outputs=[twins[part.output]], options=dict(part.options)))


def _as_table(op: Op, build: Rewrite) -> None:
    data, result = op.input(0), op.output
    assert op.curve is not None and data.affine and result.affine
    results = results_on_grid(op, data.affine)
    table = build.like(result, [results.size])
    table.data = result.affine.quantize(results.reshape(-1))
    stored, places = (replace(build.like(data), dtype="int32", quantization=None) for _ in range(2))
    starts = np.arange(len(results), dtype=np.int32).reshape(op.curve.channels) * len(_STORED)
    # CAST copies the stored numbers, and ignores their scale.
    build.op("CAST", [data], [stored], inDataType=TYPE_CODES["int8"], outDataType=TYPE_CODES["int32"])
    build.op("ADD", [stored, np.asarray(starts - _STORED[0], np.int32)], [places])
    build.op("GATHER", [table, places], [result])


def with_functions_written(model: Model) -> Model:
    """The model itself, or else a twin that has only ops of the schema."""
    if all(op.kind != FUNCTION for op in model.ops()):
        return model
    twin = model.copy()
    apply_rules(twin, [write_function])
    return twin
