"""Takes the stored sizes out of the ops that rewrites added, so that the result can be resized as its source can.

Rewrites write their shapes as constants, which keeps the graph simple for planning and fitting. These rules
run last, on a model whose tensors know their `free_axes`.
"""

from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.graph.traversal import walk
from quantkit.passes.substitution import MEDIAPIPE_TRANSPOSE_CONV


@rule("RESHAPE", scope="shape")
def dynamic_reshape(op: Op, build: Rewrite) -> None:
    """A RESHAPE infers one size. If more are free, the others are read from an earlier tensor that has them too."""
    result = op.output
    stored = op.optional(1)
    if stored is None or stored.data is None or stored.size != len(result.shape):
        return
    sizes = stored.data.reshape(-1).tolist()
    if all(sizes[axis] == -1 for axis in result.free_axes):
        return
    *read, inferred = sorted(result.free_axes | {axis for axis, size in enumerate(sizes) if size == -1})
    sizes[inferred] = -1
    if not read:
        build.changed(inputs=[op.input(0), build.constant(sizes)])
        return
    count = read[-1] + 1
    leading = (result.shape[:count], result.free_dimensions[:count])
    for earlier in walk([op.input(0)], build.edges.sources):
        if (earlier.shape[:count], earlier.free_dimensions[:count]) == leading:
            first = build("STRIDED_SLICE", build.shape_of(earlier), [0], [count], [1], shape=[count], dtype="int32")
            shape = build("CONCATENATION", first, sizes[count:], shape=[len(sizes)], dtype="int32")
            build.changed(inputs=[op.input(0), shape])
            return


@rule("TRANSPOSE_CONV", scope="shape")
def dynamic_transposed_convolution(op: Op, build: Rewrite) -> None:
    """MediaPipe's op takes its output's size from its input. So does XNNPACK for ours, but it takes no int16 op."""
    if op.output.dtype != "int16" or all(kind != MEDIAPIPE_TRANSPOSE_CONV for kind, _, _ in op.formerly):
        return
    data = op.input(2)
    factors = [1, op.options["strideH"], op.options["strideW"], 0]
    rest = [size - factor * own for size, factor, own in zip(op.output.shape, factors, data.shape, strict=True)]
    scaled = build("MUL", build.shape_of(data), factors, shape=[4], dtype="int32")
    build.changed(inputs=[build("ADD", scaled, rest, shape=[4], dtype="int32"), *op.inputs[1:]])


DYNAMIC_SHAPE_RULES = (dynamic_reshape, dynamic_transposed_convolution)
