"""How a model is called: its entry points and its state, as the runner needs them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from quantkit.errors import QuantkitError, listed
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.runtime.program import Entry, Port


def entries_of(model: Model) -> tuple[Entry, ...]:
    """One for each subgraph that an application can call."""
    entries = []
    for subgraph in model.entry_subgraphs():
        signature = next((s for s in model.signatures if s.subgraph is subgraph), None)
        inputs = _ports(subgraph.inputs, signature.inputs if signature else {})
        outputs = _ports(subgraph.outputs, signature.outputs if signature else {})
        entry = Entry(signature.name if signature else None, model.subgraphs.index(subgraph), inputs, outputs)
        pairs = (_linked_ports(entry, *link) for link in model.links.items())
        entries.append(replace(entry, feedback=tuple(filter(None, pairs))))
    return tuple(entries)


def _ports(tensors: list[Tensor], positions: dict[str, int]) -> tuple[Port, ...]:
    """`positions` holds the signature's names. A port that has none there goes by its tensor's."""
    names = {position: name for name, position in positions.items()}
    return tuple(_port(names.get(position, tensor.name), tensor) for position, tensor in enumerate(tensors))


def _port(name: str, tensor: Tensor) -> Port:
    port = Port(name, tensor.dtype, tensor.shape, tensor.dimensions, tensor_name=tensor.name)
    affine = tensor.affine
    return replace(port, scale=affine.scale, zero_point=affine.zero_point) if affine else port


def position_of(name: str, ports: tuple[Port, ...]) -> int | None:
    """Users may give the signature's name or the tensor's. The signature's wins."""
    for names in ([port.name for port in ports], [port.tensor_name for port in ports]):
        if name in names:
            return names.index(name)
    return None


def _linked_ports(entry: Entry, source: str, target: str) -> tuple[int, int] | None:
    """The positions of an output and an input, if the entry point has both."""
    output = position_of(source, entry.outputs)
    input_ = position_of(target, entry.inputs)
    return None if output is None or input_ is None else (output, input_)


def check_links(model: Model, links: Mapping[str, str]) -> None:
    """Refuse a link that no entry point has both ports of, or whose ports cannot share a buffer."""
    entries = entries_of(model)
    for source, target in links.items():
        pairs = ((entry, _linked_ports(entry, source, target)) for entry in entries)
        ports = [(entry.outputs[pair[0]], entry.inputs[pair[1]]) for entry, pair in pairs if pair]
        refusal = f"Cannot feed {source} back to {target}"
        if not ports:
            outputs = listed(port.name for entry in entries for port in entry.outputs)
            inputs = listed(port.name for entry in entries for port in entry.inputs)
            raise QuantkitError(f"{refusal}. The outputs are {outputs}; the inputs {inputs}.")
        if any(_squeezed(output) != _squeezed(input_) for output, input_ in ports):
            raise QuantkitError(f"{refusal}: their shapes differ. Check the names.")


def _squeezed(port: Port) -> list[int]:
    return [size for size in port.shape if size != 1]


def state_of(model: Model) -> Literal["none", "tensors", "variables"]:
    """What survives a call: nothing, the state tensors of fused recurrent ops, or resource variables."""
    if any(op.kind == "ASSIGN_VARIABLE" for op in model.ops()):
        return "variables"
    return "tensors" if holds_state(model.subgraphs) else "none"


def holds_state(subgraphs: list[Subgraph]) -> bool:
    """Whether any of them has a fused recurrent op's state tensor."""
    return any(tensor.is_variable for subgraph in subgraphs for op in subgraph.ops for tensor in op.operands)
