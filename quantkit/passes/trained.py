"""Ranges that training left in the model."""

import numpy as np

from quantkit.graph.build import new_op
from quantkit.graph.model import Edges, Op, Subgraph
from quantkit.kernels.affine import Affine, Range, covering
from quantkit.passes.settings import Settings


def trained_range(fake_quant: Op) -> Range:
    return Range(fake_quant.options["min"], fake_quant.options["max"])


def cast_affine(op: Op) -> Affine | None:
    """The parameters of the integer side of a QUANTIZE or a DEQUANTIZE. Any other op has none."""
    if op.kind == "QUANTIZE":
        return op.output.affine
    return op.input(0).affine if op.kind == "DEQUANTIZE" else None


def trained_grid(fake_quant: Op) -> Affine:
    """The values that the op can give, stored as unsigned integers counted from the lowest."""
    steps = 2 ** fake_quant.options["numBits"] - 1 - int(fake_quant.options.get("narrowRange", False))
    trained = trained_range(fake_quant)
    scale = float(np.float32(trained.span / steps)) or covering(trained, "int8").scale
    zero_point = int(np.floor(-min(trained.low, 0) / scale + 0.5))
    return Affine("uint8" if steps < 256 else "uint16", scale, zero_point)


def pair_casts(subgraph: Subgraph, settings: Settings) -> None:
    """A QUANTIZE that only DEQUANTIZE ops read says what a FAKE_QUANT says, so it becomes one."""
    if not settings.integers:
        return
    edges = Edges(subgraph)
    subgraph.ops = [_as_fake_quant(op, edges) or op for op in subgraph.ops]
    subgraph.prune(lambda op: op.kind == "QUANTIZE")


def _as_fake_quant(op: Op, edges: Edges) -> Op | None:
    """What replaces the op, if it is the DEQUANTIZE of such a pair."""
    first = edges.producer.get(op.input(0)) if op.kind == "DEQUANTIZE" else None
    if first is None or first.kind != "QUANTIZE" or not first.input(0).is_float:
        return None
    affine = first.output.affine
    if affine is None or any(reader.kind != "DEQUANTIZE" for reader in edges.consumers[first.output]):
        return None
    low, high = affine.range
    bits = np.iinfo(affine.dtype).bits
    return new_op(op.key, "FAKE_QUANT", first.inputs, op.outputs, min=low, max=high, numBits=bits)
