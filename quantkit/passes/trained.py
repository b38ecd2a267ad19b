"""Ranges that training left in the model."""

import numpy as np

from quantkit.graph.build import new_op
from quantkit.graph.model import Edges, Op, Subgraph
from quantkit.kernels.affine import Affine, Range, covering
from quantkit.passes.settings import Settings


def trained_range(fake_quant: Op) -> Range:
    return Range(fake_quant.options["min"], fake_quant.options["max"])


def trained_grid(fake_quant: Op) -> Affine:
    """The values that the op can give, stored as unsigned integers counted from the lowest."""
    steps = 2 ** fake_quant.options["numBits"] - 1 - int(fake_quant.options.get("narrowRange", False))
    trained = trained_range(fake_quant)
    scale = float(np.float32(trained.span / steps)) or covering(trained, "int8").scale
    return Affine("uint8" if steps < 256 else "uint16", scale, int(np.floor(-min(trained.low, 0) / scale + 0.5)))


def pair_casts(subgraph: Subgraph, settings: Settings) -> None:
    """A QUANTIZE that only DEQUANTIZE ops read says what a FAKE_QUANT says, so it becomes one."""
    if not settings.integers:
        return
    edges = Edges(subgraph)
    ops = []
    for op in subgraph.ops:
        first = edges.producer.get(op.input(0)) if op.kind == "DEQUANTIZE" else None
        affine = first.output.affine if first and first.kind == "QUANTIZE" and first.input(0).is_float else None
        if first and affine and all(reader.kind == "DEQUANTIZE" for reader in edges.consumers[first.output]):
            low, high = affine.range
            bits = np.iinfo(affine.dtype).bits
            op = new_op(op.key, "FAKE_QUANT", first.inputs, op.outputs, min=low, max=high, numBits=bits)
        ops.append(op)
    subgraph.ops = ops
    subgraph.prune(lambda op: op.kind == "QUANTIZE")
