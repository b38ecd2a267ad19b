"""Gives every call site its own copy of what it calls."""

from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Op, Subgraph, reachable
from quantkit.ops.table import CONTROL_FLOW


def _copy_for(site: Op, subgraph: Subgraph, role: str = "") -> Subgraph:
    twin = subgraph.copy(lambda key: f"{site.key}{role}/{key}")
    for op, original in zip(twin.ops, subgraph.ops, strict=True):
        op.formerly = original.identities
    return twin


def inline_composites(model: Model) -> None:
    used_before = set(reachable(model.entry_subgraphs()))
    for subgraph in model.subgraphs:
        pending, subgraph.ops = subgraph.ops[::-1], []
        while pending:
            op = pending.pop()
            if op.kind == "STABLEHLO_COMPOSITE":
                pending += reversed(_decomposition(op))
            else:
                subgraph.ops.append(op)
    unused = used_before - set(reachable(model.entry_subgraphs()))
    kept = set(reachable([subgraph for subgraph in model.subgraphs if subgraph not in unused]))
    model.subgraphs = [subgraph for subgraph in model.subgraphs if subgraph in kept]


def _decomposition(composite: Op) -> list[Op]:
    body = _copy_for(composite, composite.subgraphs["decompositionSubgraphIndex"])
    body.substitute(dict(zip(body.inputs, composite.operands, strict=True)))
    made = {tensor for op in body.ops for tensor in op.outputs}
    build, renamed = Builder(composite.key, body.ops), {}
    for inner, outer in zip(body.outputs, composite.outputs, strict=True):
        if inner in made and inner not in renamed:
            renamed[inner] = outer
        else:
            shape = build("SHAPE", inner, shape=[len(inner.shape)], dtype="int32", outType=2)
            build.op("RESHAPE", [inner, shape], [outer])
    body.substitute(renamed)
    for op in body.ops:
        op.outputs = [renamed.get(tensor, tensor) for tensor in op.outputs]
        op.formerly = (*op.formerly, *composite.identities)
    return body.ops


def unshare_subgraphs(model: Model) -> None:
    taken = set(model.entry_subgraphs())
    for subgraph in model.subgraphs:  # Grows as copies are added.
        for op in subgraph.ops:
            for number, (option, called) in enumerate(op.subgraphs.items() if op.kind in CONTROL_FLOW else ()):
                if called in taken:
                    op.subgraphs[option] = _copy_for(op, called, f".{number}")
                    model.subgraphs.append(op.subgraphs[option])
                taken.add(op.subgraphs[option])
