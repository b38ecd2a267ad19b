"""Reading and writing constants in their storage forms: sparse, packed and quantized."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit.errors import QuantkitError
from quantkit.graph import codes
from quantkit.graph.model import Quantization, Tensor
from quantkit.kernels import Array, packing


def stored_values(tensor: Tensor) -> Array:
    """The stored numbers, dense and one to an element."""
    if (sparsity := tensor.other_fields.get("sparsity")) is not None:
        try:
            return _dense(tensor, sparsity)
        except (ValueError, TypeError, LookupError, AttributeError) as error:  # No runtime checks these tables.
            raise QuantkitError(f"The sparse tensor {tensor.name} is damaged. Export the model again.") from error
    if tensor.dtype in codes.PACKED_BITS:
        return packing.unpack_bits(tensor.values, codes.PACKED_BITS[tensor.dtype], tensor.size).reshape(tensor.shape)
    return tensor.values


def _dense(tensor: Tensor, sparsity: Any) -> Array:
    levels = [_level(level) for level in sparsity.dimMetadata]
    block_axes = [] if sparsity.blockMap is None else sparsity.blockMap.tolist()
    stored = tensor.values.view(tensor.dtype)
    return packing.densify(stored, tensor.shape, sparsity.traversalOrder.tolist(), block_axes, levels)


def _level(level: Any) -> int | tuple[Array, Array]:
    """One axis of a sparse tensor: its length if it is dense, or else its segments and indices."""
    if level.format == schema.DimensionType.DENSE:
        return int(level.denseSize)
    return level.arraySegments.values, level.arrayIndices.values


def real_values(tensor: Tensor) -> Array:
    """The float32 values that a constant stands for, however it is stored."""
    values = stored_values(tensor).astype(np.float32, copy=False)
    quantization = tensor.quantization
    if quantization is None or tensor.dtype.startswith("float"):
        return values
    if quantization.details is not None:
        block_scales = quantization.detail_tensors["scales"].values.reshape(-1, 1)
        return (values.reshape(len(block_scales), -1) * block_scales).reshape(tensor.shape)
    along = quantization.broadcast_shape(values.ndim)
    zero_points = quantization.zero_points.reshape(along).astype(np.float32)
    return np.asarray((values - zero_points) * quantization.scales.reshape(along))


def stored_bytes(tensor: Tensor) -> int:
    """What a constant takes in the file. A sparse one has indices beside its values."""
    levels = getattr(tensor.other_fields.get("sparsity"), "dimMetadata", None) or ()
    vectors = (
        getattr(vector, "values", None) for level in levels for vector in (level.arraySegments, level.arrayIndices)
    )
    return tensor.values.nbytes + sum(vector.nbytes for vector in vectors if vector is not None)


def storage_key(tensor: Tensor) -> Hashable:
    """Equal for constants that are the same memory, as the tensors of one buffer of the file are."""
    values = tensor.values
    return values.ctypes.data, values.shape, values.strides, values.dtype


def storage(values: Array, bits: int) -> Array:
    """Integers as the file holds them: several to a byte if they have fewer than 8 bits."""
    return packing.pack_bits(values, bits) if bits < 8 else values


def blockwise(weights: Tensor, scales: Array, block_size: int) -> Quantization:
    """The scales of blocks are a tensor of their own. It takes only its key and name from the weights."""
    halves = scales.astype(np.float16)
    table = Tensor(f"{weights.key}/scales", f"{weights.name}/scales", "float16", scales.shape, data=halves)
    details = schema.BlockwiseQuantizationT(zeroPoints=-1, blockSize=block_size)
    return Quantization(np.zeros(0, np.float32), np.zeros(0, np.int64), 0, details, {"scales": table})
