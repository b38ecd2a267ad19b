"""Ranges that training left in the model."""

import numpy as np

from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.kernels.affine import Affine, Range, covering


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


@rule("DEQUANTIZE")
def casts_as_fake_quant(op: Op, build: Rewrite) -> None:
    """A QUANTIZE that only DEQUANTIZE ops read says what a FAKE_QUANT says, so it becomes one."""
    first = build.edges.producer.get(op.input(0))
    if first is None or first.kind != "QUANTIZE" or not first.input(0).is_float:
        return
    affine = first.output.affine
    if affine and all(reader.kind == "DEQUANTIZE" for reader in build.edges.consumers[first.output]):
        low, high = affine.range
        build.op("FAKE_QUANT", first.inputs, op.outputs, min=low, max=high, numBits=np.iinfo(affine.dtype).bits)
