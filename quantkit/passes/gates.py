"""Activations of the form x * gate(x), written as a product.

That serves two ends. The parts have integer kernels where the whole op has none. And only the gate needs the true
values of x, so the product's other operand can carry a factor for each channel.
"""

from collections.abc import Callable
from dataclasses import replace

from quantkit.graph import codes
from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule

# The a and b of gate = sigmoid(a x + b x^3). The second pair is the tanh form of GELU, and the first is within 0.00015
# of the exact one (Page, 1977, "Approximations to the cumulative normal function").
_GELU_EXACT = (1.5976, 0.070566)
_GELU_APPROXIMATE = (1.5957691, 0.0713548)
# Beyond this the gate is within 0.00002 of 0 or 1. Clamping there keeps x^3 within what 8 bits can carry.
_GELU_REACH = 4.0


@rule("GELU", "HARD_SWISH")
def gate_as_product(op: Op, build: Rewrite) -> None:
    build.add(*as_product(op))


def as_product(op: Op) -> list[Op]:
    """The ops that replace a GELU or HARD_SWISH; none for any other op. The last keeps its key and its output."""
    if op.kind not in _PRODUCTS or not op.output.is_float or op.input(0).data is not None:
        return []
    build = Builder(f"{op.key}/product")

    def step(kind: str, *operands: Tensor | float, clamp: int = codes.NO_ACTIVATION) -> Tensor:
        result = op.output.derive(f"product{len(build.ops)}")
        options = {"fusedActivationFunction": clamp} if kind != "LOGISTIC" else {}
        return build.op(kind, operands, [result], **options).output

    _PRODUCTS[op.kind](op, step)
    last = build.ops.pop()
    build.ops.append(new_op(op.key, last.kind, last.inputs, op.outputs))
    return [replace(part, formerly=op.identities) for part in build.ops]


def _gelu(op: Op, step: Callable[..., Tensor]) -> None:
    data = op.input(0)
    a, b = _GELU_APPROXIMATE if op.options.get("approximate") else _GELU_EXACT
    linear = a * _GELU_REACH
    cubic = b * _GELU_REACH**3
    unit = step("MUL", data, 1 / _GELU_REACH, clamp=codes.RELU_N1_TO_1)
    bracket = step("ADD", step("MUL", unit, unit), linear / cubic)
    logit = step("MUL", step("MUL", unit, bracket), cubic)
    step("MUL", data, step("LOGISTIC", logit))


def _hard_swish(op: Op, step: Callable[..., Tensor]) -> None:
    data = op.input(0)
    step("MUL", step("MUL", data, step("ADD", data, 3.0, clamp=codes.RELU6)), 1 / 6)


_PRODUCTS = {"GELU": _gelu, "HARD_SWISH": _hard_swish}
