"""Refuses a model that holds ops its target cannot load. The tables decide, so no runtime need be installed."""

from collections.abc import Iterable

from quantkit.errors import QuantkitError, indented, listed
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.functions import FUNCTION
from quantkit.graph.model import Edges, Model, Op, reachable
from quantkit.ops.layers import layer_of, stored_format, support_of
from quantkit.ops.table import CASTS, DEQUANTIZED, FLOAT16
from quantkit.passes.ending import cut_before
from quantkit.targets.catalog import alternatives
from quantkit.targets.target import Target


def refuse_missing_ops(model: Model, target: Target, source: Model | None = None) -> None:
    """Raise an error that names each such op, and the targets that have them all.

    A model that is not yet quantized comes with its `source`. The ops that quantizing may still replace or remove are
    then let through.
    """
    if target.one_signature and len(model.entry_subgraphs()) > 1:
        names = listed(signature.name for signature in model.signatures)
        raise QuantkitError(
            f"{target.name} runs only a model's first signature, and this one has {names}. "
            "Export each as a model of its own."
        )
    ops = [op for subgraph in reachable(model.entry_subgraphs()) for op in subgraph.ops]
    if source:
        ops = [op for op in ops if op.kind not in ("FAKE_QUANT", FUNCTION, *CASTS) and not layer_of(op)]
    edges = Edges(*model.subgraphs)
    missing = _missing(ops, target, edges)
    if missing:
        causes = [f"{op.type} {op.name}: {reason}" for op, reason in missing.items()]
        others = [f"--target {other.name}" for other in alternatives() if not _missing(missing, other, edges)]
        flags = cut_before(source, {at for op in missing for _, _, at in op.identities}) if source else ""
        remedy = f"Leave them to the application with {flags}" if flags else "Take those ops out of the model"
        raise QuantkitError(
            f"{target.name} cannot run this model:", *indented(causes), f"{remedy}, or use {' or '.join(others)}."
        )


def can_load(model: Model, target: Target) -> bool:
    """By the tables, which is safer than trying: Micro hangs on some of what it cannot run."""
    ops = (op for subgraph in reachable(model.entry_subgraphs()) for op in subgraph.ops)
    return not _missing(ops, target, Edges(*model.subgraphs))


def _missing(ops: Iterable[Op], target: Target, edges: Edges) -> dict[Op, str]:
    """The ops that the target cannot load, each with the reason."""
    has_every_op = target.ops is None and target.release is None and not target.max_versions
    if has_every_op:
        return {}
    reasons = {
        op: _kernel_refusal(op, target)
        or target.loading_limits(op, edges)
        or _stored_weights_refusal(op, target.runtime)
        for op in ops
    }
    return {op: reason for op, reason in reasons.items() if reason}


def _kernel_refusal(op: Op, target: Target) -> str:
    if op.kind == "CUSTOM":
        # An application may register kernels of its own, but TensorFlow's do not fit a microcontroller.
        return "it needs TensorFlow's kernels" if target.ops and op.type.startswith("Flex") else ""
    highest = target.highest_version(op.kind)
    is_listed = target.ops is None or any(op.kind in kinds for kinds in (target.ops, *target.compiled_away.values()))
    if not highest or not is_listed:
        return "the target has no such op"
    if op.version > highest:
        return f"it needs version {op.version} of the op, and the target has up to {highest}"
    return ""


def _stored_weights_refusal(op: Op, runtime: str) -> str:
    """The planner writes only forms that run, but the source file may have brought others."""
    if op.kind == "DEQUANTIZE" and not _can_expand(op, runtime):
        return f"the runtime cannot expand its {op.input(0).dtype} input. Give the float model"
    layer = layer_of(op)
    form = stored_format(layer.weights) if layer else None
    if layer and form and op.output.is_float and runtime not in support_of(layer, "dynamic", form).runtimes:
        return "its weights came quantized, in a form that the runtime does not run in float. Give the float model"
    return ""


def _can_expand(dequantize: Op, runtime: str) -> bool:
    source = dequantize.input(0)
    if source.dtype == "float16":
        return runtime in FLOAT16.runtimes
    forms = DEQUANTIZED[PACKED_BITS.get(source.dtype, 8)]
    support = forms.tensor if source.affine else forms.channel
    return runtime in support.runtimes
