"""Refuses a model that holds ops its target cannot load. The tables decide, so no runtime need be installed."""

from collections.abc import Iterable

from quantkit.errors import QuantkitError, listed
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import Model, Op, reachable
from quantkit.ops.forms import stored_format, support_of
from quantkit.ops.layers import layer_of
from quantkit.ops.releases import highest_version
from quantkit.ops.table import DEQUANTIZED, FLOAT16, TABLE
from quantkit.targets.catalog import alternatives
from quantkit.targets.target import Target


def refuse_missing_ops(model: Model, target: Target, final: bool = True) -> None:
    """Unless the model is final, the ops that quantizing may still replace or remove are let through."""
    if target.one_signature and len(model.entry_subgraphs()) > 1:
        raise QuantkitError(
            f"{target.name} runs only a model's first signature, and this one has "
            f"{listed(s.name for s in model.signatures)}. Export each as a model of its own."
        )
    ops = [op for subgraph in reachable(model.entry_subgraphs()) for op in subgraph.ops]
    if not final:
        ops = [op for op in ops if op.kind not in ("FAKE_QUANT", "DEQUANTIZE", "QUANTIZE") and not layer_of(op)]
    lacking = {op: reason for op in ops if (reason := _why_missing(op, target))}
    if lacking:
        causes = listed(f"\n  {op.type} {op.name}: {reason}" for op, reason in lacking.items())
        others = [other.name for other in alternatives() if not _lacks_any(lacking, other)]
        raise QuantkitError(
            f"{target.name} cannot run this model: {causes}\n"
            f"Take those ops out of the model, or use --target {' or '.join(others)}."
        )


def _lacks_any(ops: Iterable[Op], target: Target) -> bool:
    return any(_why_missing(op, target) for op in ops)


def _why_missing(op: Op, target: Target) -> str:
    if target.ops is None and target.release is None:
        return ""
    if op.kind == "CUSTOM":  # An application may register its own, but not TensorFlow's on a microcontroller.
        return "it needs TensorFlow's kernels" if target.ops and op.type.startswith("Flex") else ""
    highest = highest_version(op.kind, target.release) if target.release else op.version
    if not highest or (target.ops is not None and op.kind not in target.ops):
        return "the runtime has no such op"
    if op.version > highest:
        return f"it needs version {op.version} of the op, and the runtime has up to {highest}"
    if op.kind == "DEQUANTIZE" and not _expands(op, target.runtime):
        return f"the runtime cannot expand its {op.input(0).dtype} input. Give the float model"
    layer = layer_of(op) if op.kind in TABLE else None
    form = layer and stored_format(layer.weights)
    if layer and form and op.output.is_float and target.runtime not in support_of(layer, "dynamic", form).runtimes:
        return "its weights came quantized, in a form that the runtime does not run in float. Give the float model"
    return ""


def _expands(op: Op, runtime: str) -> bool:
    source = op.input(0)
    if source.dtype == "float16":
        return runtime in FLOAT16.runtimes
    forms = DEQUANTIZED[PACKED_BITS.get(source.dtype, 8)]
    return runtime in (forms.tensor if source.affine else forms.channel).runtimes
