"""Builds the quantized model from the float model and a plan."""

from contextlib import closing

from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.model import UNSTAMPED, Edges, Model, Op, Subgraph, Tensor
from quantkit.graph.pages import Spill
from quantkit.graph.rewriting import RewriteRule, apply_rules
from quantkit.ops import recurrent
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CASTS, CLAMPS, TABLE
from quantkit.ops.versions import stamp_versions
from quantkit.plan.plan import Choice, Plan
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.rewrite.casts import Casts, retype
from quantkit.rewrite.quirks import kernel_rules
from quantkit.rewrite.recurrent_weights import quantize_lstm, quantize_lstm_weights, quantize_svdf
from quantkit.rewrite.weights import Rounded, WeightStore

# It lets delegates compute in float16, which describes the float16 weights of the source file.
_FLOAT16_HINT = "reduced_precision_support"
# A clamp rounds its bounds to the nearest step, so it cuts nothing from a range that passes them by half a step.
_CLAMP_SLACK_STEPS = 0.51


def rewrite(float_model: Model, plan: Plan) -> Model:
    """A new model, in which ops and activations keep their keys."""
    model = float_model.copy()
    rounded: Rounded = {}
    is_decoder = bool(model.buffers or model.decoders)
    rules = kernel_rules(plan.runtime, lambda op: _is_integer(plan.choices.get(op.key)), is_decoder)
    with closing(Spill()) as spill:
        for subgraph in model.subgraphs:
            _Rewriter(subgraph, plan, rounded, spill).run(rules)
    if any(choice.precision not in ("float", "float16") for choice in plan.choices.values()):
        model.metadata = [entry for entry in model.metadata if entry[0] != _FLOAT16_HINT]
    stamp_versions(model, {key for key, choice in plan.choices.items() if _is_integer(choice) or choice.weights})
    return model


def _is_integer(choice: Choice | None) -> bool:
    return choice is not None and choice.precision in INTEGER_SCHEMES


class _Rewriter:
    """Converts one subgraph in place."""

    def __init__(self, subgraph: Subgraph, plan: Plan, rounded: Rounded, spill: Spill) -> None:
        self._subgraph = subgraph
        self._plan = plan
        self._edges = Edges(subgraph)
        self._floats = {tensor for tensor in subgraph.tensors() if tensor.is_float}
        self._casts = Casts(plan.runtime)
        self._weights = WeightStore(self._casts.ops, rounded, spill)

    def run(self, rules: list[RewriteRule]) -> None:
        subgraph = self._subgraph
        self._write(subgraph.inputs)
        for op in subgraph.ops:
            self._rewrite_op(op)
        originals = subgraph.outputs
        subgraph.outputs = [self._read(subgraph.key, position, tensor) for position, tensor in enumerate(originals)]
        subgraph.ops = self._casts.ops
        apply_rules(subgraph, rules)
        self._rename_outputs(originals)
        subgraph.prune(lambda op: op.kind in CASTS)

    def _rewrite_op(self, op: Op) -> None:
        if op.kind in SHAPE_READERS:
            op.inputs = [self._casts.as_written(op.input(0))]
        else:
            op.inputs = [tensor and self._read(op.key, position, tensor) for position, tensor in enumerate(op.inputs)]
        if self._vanishes(op) or self._clamps_nothing(op):
            self._casts.alias(op.output, op.input(0))
            return
        self._write(op.outputs)
        if choice := self._plan.choices.get(op.key):
            self._convert(op, choice)
        self._casts.ops.append(op)

    def _rename_outputs(self, originals: list[Tensor]) -> None:
        """Applications find outputs by name, so a cast that becomes an output takes the name of the one that was."""
        subgraph = self._subgraph
        named_already = {*subgraph.inputs, *originals}
        for original, final in dict(zip(originals, subgraph.outputs, strict=True)).items():
            if final not in named_already and original not in subgraph.inputs:
                final.name = original.name
                original.name = f"{original.name}/{original.dtype}"

    def _read(self, owner: str, position: int, tensor: Tensor) -> Tensor:
        """The tensor in the form that the plan gives this port."""
        if tensor not in self._floats:
            return self._casts.as_written(tensor)
        return self._casts.get(tensor, self._plan.read.get((owner, position)))

    def _write(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.key in self._plan.written:
                retype(tensor, self._plan.written[tensor.key])

    def _vanishes(self, op: Op) -> bool:
        """The source's own casts say only what the plan now says, and are made again wherever they are needed."""
        planned = (op.key, 0) in self._plan.read or any(t.key in self._plan.written for t in op.outputs)
        return planned and op.kind in (*CASTS, "FAKE_QUANT")

    def _clamps_nothing(self, op: Op) -> bool:
        """Whether it is a RELU or the like whose input's type already saturates at its bounds."""
        affine = op.input(0).affine if op.kind in CLAMPS else None
        if affine is None or affine != self._plan.written.get(op.output.key) or op.output in self._edges.outputs:
            return False
        allowed = TABLE[op.kind].visible[affine.dtype]
        slack = _CLAMP_SLACK_STEPS * affine.scale
        return allowed.low - slack <= affine.range.low and affine.range.high <= allowed.high + slack

    def _convert(self, op: Op, choice: Choice) -> None:
        layer = layer_of(op, self._edges)
        if layer and (choice.weights or choice.precision in ("weight-only", "float16")):
            op.version = UNSTAMPED  # Every version of a layer is known, so the lowest that is right can be chosen.
        if op.kind == recurrent.LSTM and _is_integer(choice):
            quantize_lstm(op, self._plan.written)
        elif op.kind == recurrent.SVDF and _is_integer(choice):
            quantize_svdf(op, self._plan.written)
        elif layer and choice.weights:
            self._weights.quantize_layer(layer, choice)
        elif op.kind == recurrent.LSTM and choice.precision == "dynamic":
            quantize_lstm_weights(op)
        elif choice.precision in ("weight-only", "float16"):
            self._weights.narrow_constants(op, layer, choice)
