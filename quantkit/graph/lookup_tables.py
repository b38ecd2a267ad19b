"""Weights that TFLite Micro's DECODE op expands from a look-up table, just before the layer that reads them.

The op takes pairs of constants, with an output for each pair. The first holds an index of a few bits for each weight,
with the highest bit first. The second holds a header and the tables of values.
"""

import struct
from dataclasses import replace

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Op, Tensor
from quantkit.kernels import Array

DECODE = "TFLM_DECODE"
# The kind of decoding and its version; the table's version, its axis and width, and the distance between tables.
_HEADER = struct.Struct("<BB2xBBB9x")
_LOOK_UP = 0
_VERSION = 1
_NO_AXIS = 0xF
_WIDTH_MASK = 0x7


def index_bits(weights: Tensor) -> int:
    """The bits that an index needs to tell these int8 weights apart."""
    return max((len(np.unique(weights.values)) - 1).bit_length(), 1)


def decoding(weights: Tensor, key: str) -> Op:
    """The op that gives these int8 weights, as an activation."""
    bits = index_bits(weights)
    values, indices = np.unique(weights.values.reshape(-1), return_inverse=True)
    packed = np.packbits(np.unpackbits(indices.astype(np.uint8)[:, None], axis=1)[:, -bits:])
    # Micro of 2025 knows no axis, and takes a table for each channel. With no distance between those, all are this one.
    header = _HEADER.pack(_LOOK_UP, _VERSION, _VERSION, _NO_AXIS << 4 | bits, 0)
    table = np.frombuffer(header + values.tobytes().ljust(2**bits, b"\0"), np.uint8)
    build = Builder(key)
    result = replace(weights, key=f"{key}/weights", data=None)
    return replace(build.op("CUSTOM", [packed, table], [result]), custom_code=DECODE)


def has_tables(model: Model) -> bool:
    return any(op.type == DECODE for op in model.ops())


def decoded(model: Model) -> Model:
    """The model itself, or else a twin with plain weights, which any runtime runs."""
    if not has_tables(model):
        return model
    twin = model.copy()
    for subgraph in twin.subgraphs:
        for op in (op for op in subgraph.ops if op.type == DECODE):
            for packed, table, result in zip(op.operands[::2], op.operands[1::2], op.outputs, strict=False):
                result.make_constant(_looked_up(packed, table, result))
        subgraph.ops = [op for op in subgraph.ops if op.type != DECODE]
    return twin


def _looked_up(packed: Tensor, table: Tensor, result: Tensor) -> Array:
    refusal = f"The compressed tensor {result.name or result.key} is damaged, or is not in a look-up table."
    if packed.data is None or table.data is None or table.data.nbytes <= _HEADER.size:
        raise QuantkitError(refusal)
    kind, _, _, parameters, distance = _HEADER.unpack_from(table.data.tobytes())
    if kind != _LOOK_UP:
        raise QuantkitError(refusal)
    bits, axis = parameters & _WIDTH_MASK, parameters >> 4
    try:
        digits = np.unpackbits(packed.data.reshape(-1).view(np.uint8))[: result.size * bits].reshape(result.size, bits)
        indices = (digits @ (1 << np.arange(bits)[::-1])).reshape(result.shape)
        channels = 0 if axis == _NO_AXIS else np.indices(result.shape, sparse=True)[axis]
        return np.frombuffer(table.data.tobytes(), result.dtype, offset=_HEADER.size)[indices + channels * distance]
    except (ValueError, TypeError, IndexError) as error:
        raise QuantkitError(refusal) from error
