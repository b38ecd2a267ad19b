"""Builds the tensors and reshapes that a target's rules put among integer ops."""

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.constants import storage
from quantkit.graph.model import Tensor
from quantkit.kernels import Array


def stored_like(build: Builder, tensor: Tensor, values: Array, widen: bool = False) -> Tensor:
    """Stored integers with the type and scales of another tensor. `widen` unpacks narrow ones to int8."""
    constant = build.like(tensor, values.shape)
    if widen and constant.dtype in codes.PACKED_BITS:
        constant.dtype = "int8"
    constant.data = storage(np.ascontiguousarray(values), codes.PACKED_BITS.get(constant.dtype, 8))
    return constant


def reshaped(build: Builder, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    return build.op("RESHAPE", [tensor, np.array(shape, np.int32)], [build.like(tensor, shape)]).output


def finish_as(build: Builder, last: Tensor, result: Tensor) -> None:
    """Write the replaced op's own output tensor, which its readers hold."""
    if build.ops and last.shape == result.shape:
        build.ops[-1].outputs = [result]
    else:
        build.op("RESHAPE", [last, np.array(result.shape, np.int32)], [result])
