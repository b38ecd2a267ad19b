"""Ends a model at inner tensors, and leaves the ops after those to the application."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from quantkit.analysis.ends import leads_to_a_layer
from quantkit.errors import QuantkitError, listed, near_names
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor
from quantkit.graph.traversal import closure
from quantkit.ops.table import JOINS, TABLE, moves_values

# A longer name is a converter's path, which nobody would type.
_MAX_NAME = 60


@dataclass(frozen=True)
class CutOff:
    """The end of one signature that `cut_at` left out, and that the application must now compute."""

    signature: str | None
    """None in a file that has no signatures."""
    reads: tuple[str, ...]
    """The new outputs, from which it starts. They are the tensors that were named, and any others that it needs."""
    gave: tuple[str, ...]
    """The float model's outputs that it made."""
    ops: tuple[str, ...]
    """The types of its ops, in running order."""
    first: str
    """The address of its first op. `inspect` lists the float model's ops from there on."""


def cut_at(model: Model, names: Sequence[str]) -> tuple[CutOff, ...]:
    """Cut in place. Each name is a tensor's, or the address of the op that writes it."""
    chosen = [tensor for name in names for tensor in _named(model, name)]
    before = list(model.ops())
    done = []
    for entry in entries_of(model):
        subgraph = model.subgraphs[entry.subgraph]
        written = {tensor for op in subgraph.ops for tensor in op.outputs}
        if ends := [tensor for tensor in dict.fromkeys(chosen) if tensor in written]:
            port_names = dict(zip(subgraph.outputs, (port.name for port in entry.outputs), strict=True))
            fed_back = {subgraph.outputs[position] for position, _ in entry.gives}
            rest = _ops_after(subgraph, ends, fed_back)
            reads, gave = _end_before(model, subgraph, ends, rest)
            names_of = (tuple(port_names.get(tensor, tensor.name) for tensor in side) for side in (reads, gave))
            done.append(
                CutOff(entry.signature, next(names_of), next(names_of), tuple(op.type for op in rest), rest[0].key)
            )
    model.note_removed(before)
    return tuple(done)


def _tensors_called(model: Model, name: str) -> list[Tensor]:
    ops = [op for subgraph in model.entry_subgraphs() for op in subgraph.ops]
    by_address = [tensor for op in ops for tensor in op.outputs if name in (op.key, tensor.key)]
    return by_address or [tensor for op in ops for tensor in op.outputs if tensor.name == name]


def _named(model: Model, name: str) -> list[Tensor]:
    found = _tensors_called(model, name)
    ops = [op for subgraph in model.entry_subgraphs() for op in subgraph.ops]
    writers = [op.key for op in ops if not set(found).isdisjoint(op.outputs)]
    if not found:
        known = [tensor.name for op in ops for tensor in op.outputs]
        raise QuantkitError(
            f"--cut-at names no tensor that a signature's own ops compute: {name}. The nearest are "
            f"{near_names(name, known)}. `quantkit inspect` lists each op's address and name."
        )
    if len(writers) > 1:
        raise QuantkitError(f"Several tensors are called {name}. Give --cut-at one of these: {listed(writers)}.")
    return found


def is_inner_name(model: Model, name: str) -> bool:
    """Whether `cut_at` would take it, and cut something off."""
    found = _tensors_called(model, name)
    return len(found) == 1 and all(found[0] not in subgraph.outputs for subgraph in model.subgraphs)


def _ops_after(subgraph: Subgraph, ends: list[Tensor], fed_back: Collection[Tensor]) -> list[Op]:
    """Those that depend on an end. One that leads to another end stays."""
    edges = Edges(subgraph)
    needed = closure(ends, edges.sources)
    later = closure(ends, edges.results)
    rest = [op for op in subgraph.ops if not later.isdisjoint(op.operands) and needed.isdisjoint(op.outputs)]
    where = listed(tensor.name for tensor in ends)
    if not rest:
        raise QuantkitError(f"No op comes after {where}, so --cut-at would cut nothing off. Name an earlier tensor.")
    for op in rest:
        keeps_state = not op.outputs or any(tensor.is_variable for tensor in op.operands)
        if keeps_state or any(tensor in fed_back for tensor in op.outputs):
            raise QuantkitError(
                f"The model cannot end at {where}, since {op.type} {op.name} after that keeps its state. "
                "Give --cut-at a later tensor."
            )
    return rest


def _end_before(
    model: Model, subgraph: Subgraph, ends: list[Tensor], rest: list[Op]
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the tensors that the rest starts from, and the outputs that it made."""
    gone = set(rest)
    subgraph.ops = [op for op in subgraph.ops if op not in gone]
    edges = Edges(subgraph)

    def varies(tensor: Tensor) -> bool:
        return tensor in edges.producer and not closure([tensor], edges.sources).isdisjoint(subgraph.inputs)

    reads = list(dict.fromkeys([*ends, *filter(varies, (tensor for op in rest for tensor in op.operands))]))
    old = subgraph.outputs
    gave = [tensor for tensor in old if any(tensor in op.outputs for op in rest)]
    added = [tensor for tensor in reads if tensor not in old]
    uses = Counter(tensor.name for tensor in subgraph.tensors())
    for tensor in added:
        tensor.name = tensor.name if tensor.name and uses[tensor.name] == 1 else tensor.key
    place = old.index(gave[0]) if gave else len(old)
    subgraph.outputs = [*old[:place], *added, *(tensor for tensor in old[place:] if tensor not in gave)]
    subgraph.prune(lambda op: bool(op.outputs) and not op.subgraphs and not any(t.is_variable for t in op.operands))
    for signature in (signature for signature in model.signatures if signature.subgraph is subgraph):
        kept = {name: old[position] for name, position in signature.outputs.items() if old[position] not in gave}
        named = kept | {tensor.name: tensor for tensor in added}
        signature.outputs = {name: subgraph.outputs.index(tensor) for name, tensor in named.items()}
    return reads, gave


def cut_before(model: Model, addresses: Collection[str]) -> str:
    """The flags that leave these ops out. They are empty unless all the ops come after the model's last layers."""
    subgraph = model.subgraphs[0]
    edges = Edges(subgraph)
    ops = [op for op in subgraph.ops if op.key in addresses]
    if len(model.entry_subgraphs()) > 1 or not ops or any(leads_to_a_layer(op, edges) for op in ops):
        return ""
    rest = closure(ops, lambda op: (reader for tensor in op.outputs for reader in edges.consumers[tensor]))
    read = (tensor for op in subgraph.ops if op in rest for tensor in op.computed)
    starts = dict.fromkeys(_before_moves(tensor, edges) for tensor in read if edges.producer.get(tensor) not in rest)
    if not all(tensor in edges.producer for tensor in starts):
        return ""
    names = (_how_to_name(tensor, model) for tensor in starts if tensor.is_float)
    return " and ".join(f"`--cut-at {name}`" for name in names)


def _before_moves(tensor: Tensor, edges: Edges) -> Tensor:
    """The tensor that it was only rearranged or picked from. Several of those may have one source."""
    while (op := edges.producer.get(tensor)) and moves_values(op.kind) and op.kind not in JOINS:
        if len(op.computed) != 1 or TABLE[op.kind].weights or op.computed[0] not in edges.producer:
            break
        tensor = op.computed[0]
    return tensor


def _how_to_name(tensor: Tensor, model: Model) -> str:
    is_plain = 0 < len(tensor.name) <= _MAX_NAME and shlex.quote(tensor.name) == tensor.name
    return tensor.name if is_plain and is_inner_name(model, tensor.name) else tensor.key
