"""Average pools, written as ops whose output has a scale of its own.

An integer pool must keep its input's scale, though an average spans far less.
"""

import math

import numpy as np

from quantkit.graph import codes
from quantkit.graph.channelwise import depthwise, is_image
from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, on_floats, rule
from quantkit.kernels import Array

# A depthwise layer stores a weight for each element of the window and each channel. Beyond 7 by 7, one layer for the
# rows and one for the columns take far fewer.
MAX_WINDOW = 49


@rule("AVERAGE_POOL_2D", scope="", when=on_floats)
def global_pool(op: Op, build: Rewrite) -> None:
    """A pool over the whole map is a MEAN."""
    data = op.input(0)
    if data.dimensions[1:3] != window_of(op) or op.output.shape[1:3] != (1, 1) or op.activation:
        return
    if op.output.free_axes.isdisjoint((1, 2)):
        build.op("MEAN", [data, [1, 2]], op.outputs, keepDims=True)
    else:  # On a larger input it gives a map, where a MEAN would still give one value.
        pool_as_depthwise(op, build)


def window_of(pool: Op) -> tuple[int, int]:
    return pool.options["filterHeight"], pool.options["filterWidth"]


def pool_as_depthwise(op: Op, build: Rewrite) -> None:
    """Depthwise layers of equal weights, or none if they would not be the same at every input size.

    A pool leaves padding out of its mean and a convolution does not. With SAME padding, some size always needs some.
    """
    data = op.input(0)
    if op.options["padding"] != codes.VALID or not is_image(data):
        return
    height, width = window_of(op)
    channels = data.shape[-1]

    def averaging(*window: int) -> Array:
        return np.full((1, *window, channels), 1 / math.prod(window))

    stride_w = op.options["strideW"]
    if height * width > MAX_WINDOW and min(height, width) > 1:
        shape = (*data.shape[:2], *op.output.shape[2:])
        signature = data.shape_signature and (*data.dimensions[:2], *op.output.dimensions[2:])
        rows = op.output.derive("rows", shape=shape, shape_signature=signature, free_axes=data.free_axes)
        build.add(depthwise(f"{op.key}/rows", data, rows, averaging(1, width), 0, strideW=stride_w))
        data, width, stride_w = rows, 1, 1
    options = {"strideH": op.options["strideH"], "strideW": stride_w, "fusedActivationFunction": op.activation}
    build.add(depthwise(op.key, data, op.output, averaging(height, width), 0, **options))
