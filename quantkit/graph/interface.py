"""How a model is called: its entry points and its state, as the runner needs them."""

from dataclasses import replace
from typing import Literal

from quantkit.graph.links import with_links
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.runtime.program import Entry, Port


def entries_of(model: Model) -> tuple[Entry, ...]:
    """One for each subgraph that an application can call."""
    entries = []
    for subgraph in model.entry_subgraphs():
        signature = next((s for s in model.signatures if s.subgraph is subgraph), None)
        inputs = _ports(subgraph.inputs, signature.inputs if signature else {})
        outputs = _ports(subgraph.outputs, signature.outputs if signature else {})
        entries.append(Entry(signature.name if signature else None, model.subgraphs.index(subgraph), inputs, outputs))
    return with_links(entries, model.links)


def _ports(tensors: list[Tensor], positions: dict[str, int]) -> tuple[Port, ...]:
    """`positions` holds the signature's names. A port that has none there goes by its tensor's."""
    names = {position: name for name, position in positions.items()}
    return tuple(_port(names.get(position, tensor.name), tensor) for position, tensor in enumerate(tensors))


def _port(name: str, tensor: Tensor) -> Port:
    port = Port(name, tensor.dtype, tensor.shape, tensor.dimensions, tensor_name=tensor.name)
    affine = tensor.affine
    return replace(port, scale=affine.scale, zero_point=affine.zero_point) if affine else port


def state_of(model: Model) -> Literal["none", "tensors", "variables"]:
    """What survives a call: nothing, the state tensors of fused recurrent ops, or resource variables."""
    if any(op.kind == "ASSIGN_VARIABLE" for op in model.ops()):
        return "variables"
    return "tensors" if holds_state(model.subgraphs) else "none"


def holds_state(subgraphs: list[Subgraph]) -> bool:
    """Whether any of them has a fused recurrent op's state tensor."""
    return any(tensor.is_variable for subgraph in subgraphs for op in subgraph.ops for tensor in op.operands)
