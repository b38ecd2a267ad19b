"""XNNPACK takes dense layers with 4-bit weights, but no such convolution. A 1 by 1 convolution is a dense layer."""

from dataclasses import replace

from quantkit.errors import Kind, Notice, listed
from quantkit.graph.build import options_table
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import UNSTAMPED, Model, Op
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops.layers import Layer, is_grouped, layer_of, stored_format
from quantkit.ops.table import CONVOLUTIONS


def _is_left_out(op: Op) -> bool:
    """Whether XNNPACK refuses it for its narrow weights alone. It takes no int16 op, whatever its weights are."""
    layer = layer_of(op) if op.kind in CONVOLUTIONS else None
    return layer is not None and layer.weights.dtype in PACKED_BITS and layer.data.dtype != "int16"


def _is_pointwise(op: Op) -> bool:
    if op.kind != "CONV_2D" or is_grouped(op):
        return False
    return (*op.input(1).shape[1:3], op.options["strideH"], op.options["strideW"]) == (1, 1, 1, 1)


def is_slow_when_narrow(layer: Layer, precision: str) -> bool:
    """Weight-only weights are expanded at load, so XNNPACK takes their layer as a float one."""
    return precision in ("int8", "dynamic") and layer.op.kind in CONVOLUTIONS and not _is_pointwise(layer.op)


@rule("CONV_2D", when=_is_left_out)
def pointwise_as_dense(op: Op, build: Rewrite) -> None:
    data, weights = op.input(0), op.input(1)
    if not _is_pointwise(op) or not stored_format(weights):
        return
    matrix = build.shared.setdefault(weights, replace(weights, shape=(weights.shape[0], weights.shape[3])))
    build.changed(
        kind="FULLY_CONNECTED",
        inputs=[data, matrix, *op.inputs[2:]],
        options={
            "fusedActivationFunction": op.activation,
            "keepNumDims": True,
            "asymmetricQuantizeInputs": data.is_float,
        },
        options_table=options_table("FULLY_CONNECTED"),
        version=UNSTAMPED,
    )


def slow_convolution_warnings(model: Model) -> list[Notice]:
    slow = [op.name for op in model.ops() if _is_left_out(op)]
    if not slow:
        return []
    text = (
        f"XNNPACK takes no 4-bit convolution larger than 1 by 1, so the slower builtin kernels run {len(slow)}: "
        f"{listed(slow, 3)}. In 8 bits they would be several times as fast, and the file larger."
    )
    return [Notice(Kind.TARGET, text)]
