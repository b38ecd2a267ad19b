"""How a model is called: its entry points and its state, as the runner needs them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from quantkit.errors import QuantkitError, listed
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.runtime.program import Entry, Port

Feedback = Mapping[str, str]
"""From an output's name to the input that takes it on the next call."""


def entries_of(model: Model, feedback: Feedback | None = None) -> tuple[Entry, ...]:
    """One for each subgraph that an application can call."""
    entries = []
    for subgraph in model.entry_subgraphs():
        signature = next((s for s in model.signatures if s.subgraph is subgraph), None)
        inputs = _ports(subgraph.inputs, signature.inputs if signature else {})
        outputs = _ports(subgraph.outputs, signature.outputs if signature else {})
        entries.append(Entry(signature.name if signature else None, model.subgraphs.index(subgraph), inputs, outputs))
    for source, target in (feedback or {}).items():
        entries = _with_feedback(entries, source, target)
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


def _with_feedback(entries: list[Entry], source: str, target: str) -> list[Entry]:
    """Add the pair to every entry point that has both ports."""
    updated = []
    for entry in entries:
        output = position_of(source, entry.outputs)
        input_ = position_of(target, entry.inputs)
        if output is not None and input_ is not None:
            if _squeezed(entry.outputs[output]) != _squeezed(entry.inputs[input_]):
                raise QuantkitError(f"Cannot feed {source} back to {target}: their shapes differ. Check the names.")
            entry = replace(entry, feedback=(*entry.feedback, (output, input_)))
        updated.append(entry)
    if updated == entries:
        outputs = listed(port.name for entry in entries for port in entry.outputs)
        inputs = listed(port.name for entry in entries for port in entry.inputs)
        raise QuantkitError(f"Cannot feed {source} back to {target}. The outputs are {outputs}; the inputs {inputs}.")
    return updated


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
