"""Gives every call site its own copy of what it calls."""

from collections.abc import Callable

from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Op, Subgraph, Tensor, reachable
from quantkit.ops.table import CONTROL_FLOW

COMPOSITE = "STABLEHLO_COMPOSITE"
DECOMPOSITION = "decompositionSubgraphIndex"


def composite_name(op: Op) -> str:
    """Such as odml.rms_norm. It is empty for any other op."""
    return (op.options.get("name") or b"").decode(errors="replace") if op.kind == COMPOSITE else ""


def _copy_for(site: Op, subgraph: Subgraph, role: str = "") -> Subgraph:
    """A copy whose keys start with the call site's. Its ops still answer to their addresses in the source."""
    twin = subgraph.copy(lambda key: f"{site.key}{role}/{key}")
    for op, original in zip(twin.ops, subgraph.ops, strict=True):
        op.formerly = original.identities
    return twin


def inline_composites(model: Model, keep: Callable[[Op], bool] = lambda _: False) -> None:
    """Replace each composite by the ops of its decomposition.

    A composite that is kept gets a decomposition of its own, with the keys that inlining would give. So statistics
    and rules mean the same either way.
    """
    called = set(reachable(model.entry_subgraphs()))
    for subgraph in model.subgraphs:  # The list grows as decompositions are copied.
        pending = subgraph.ops[::-1]
        subgraph.ops = []
        while pending:
            op = pending.pop()
            if op.kind == COMPOSITE and not keep(op):
                pending += reversed(_inlined(op))
                continue
            if op.kind == COMPOSITE:
                op.subgraphs[DECOMPOSITION] = _own_decomposition(op)
                model.subgraphs.append(op.subgraphs[DECOMPOSITION])
                called.add(op.subgraphs[DECOMPOSITION])
            subgraph.ops.append(op)
    _drop_uncalled(model, called)


def _drop_uncalled(model: Model, candidates: set[Subgraph]) -> None:
    """Subgraphs that the source itself never called are not candidates, and stay with all that they call."""
    unused = candidates - set(reachable(model.entry_subgraphs()))
    kept = set(reachable([subgraph for subgraph in model.subgraphs if subgraph not in unused]))
    model.subgraphs = [subgraph for subgraph in model.subgraphs if subgraph in kept]


def _own_decomposition(composite: Op) -> Subgraph:
    body = _copy_for(composite, composite.subgraphs[DECOMPOSITION])
    for op in body.ops:
        op.formerly = (*op.formerly, *composite.identities)
    return body


def _inlined(composite: Op) -> list[Op]:
    """The ops of the decomposition, reading the composite's operands and writing its outputs."""
    body = _own_decomposition(composite)
    body.substitute(dict(zip(body.inputs, composite.operands, strict=True)))
    computed = {tensor for op in body.ops for tensor in op.outputs}
    build = Builder(composite.key)
    renamed: dict[Tensor, Tensor] = {}
    for inner, outer in zip(body.outputs, composite.outputs, strict=True):
        if inner in computed and inner not in renamed:
            renamed[inner] = outer
        else:
            # An operand that is passed through, or a result that is given twice, needs an op that copies it.
            build.op("RESHAPE", [inner, build.shape_of(inner)], [outer])
    for op in build.ops:
        op.formerly = composite.identities
    body.ops += build.ops
    body.substitute(renamed)
    for op in body.ops:
        op.outputs = [renamed.get(tensor, tensor) for tensor in op.outputs]
    return body.ops


def unshare_subgraphs(model: Model) -> None:
    """Copy the bodies and branches that several loops or conditionals call."""
    taken = set(model.entry_subgraphs())
    for subgraph in model.subgraphs:  # The list grows as copies are added.
        for op in subgraph.ops:
            if op.kind not in CONTROL_FLOW:
                continue
            for number, (option, called) in enumerate(op.subgraphs.items()):
                if called in taken:
                    op.subgraphs[option] = _copy_for(op, called, f".{number}")
                    model.subgraphs.append(op.subgraphs[option])
                taken.add(op.subgraphs[option])
