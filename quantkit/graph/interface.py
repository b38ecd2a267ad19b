"""How a model is called: its entry points and its state, as the runner needs them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from quantkit.calibration.runtime.program import Entry, Port
from quantkit.errors import QuantkitError, listed
from quantkit.graph.model import Model, Subgraph, Tensor

Feedback = Mapping[str, str]
"""From an output's name to the input that takes it on the next call."""


def entries_of(model: Model, feedback: Feedback | None = None) -> tuple[Entry, ...]:
    entries = []
    for subgraph in model.entry_subgraphs():
        signature = next((s for s in model.signatures if s.subgraph is subgraph), None)
        inputs = _ports(subgraph.inputs, signature.inputs if signature else {})
        outputs = _ports(subgraph.outputs, signature.outputs if signature else {})
        entries.append(Entry(signature.name if signature else None, model.subgraphs.index(subgraph), inputs, outputs))
    for source, target in (feedback or {}).items():
        entries = _with_feedback(entries, source, target)
    return tuple(entries)


def _ports(tensors: list[Tensor], named: dict[str, int]) -> tuple[Port, ...]:
    names = {position: name for name, position in named.items()}
    return tuple(
        Port(
            names.get(position, tensor.name),
            tensor.dtype,
            tensor.shape,
            tensor.shape_signature or tensor.shape,
            *((affine.scale, affine.zero_point) if (affine := tensor.affine) else (0.0, 0)),
            tensor_name=tensor.name,
        )
        for position, tensor in enumerate(tensors)
    )


def position_of(name: str, ports: tuple[Port, ...]) -> int | None:
    for names in ([port.name for port in ports], [port.tensor_name for port in ports]):
        if name in names:
            return names.index(name)
    return None


def _with_feedback(entries: list[Entry], source: str, target: str) -> list[Entry]:
    updated = []
    for entry in entries:
        output, input_ = position_of(source, entry.outputs), position_of(target, entry.inputs)
        if output is not None and input_ is not None:
            shapes = [
                [size for size in port.shape if size != 1] for port in (entry.outputs[output], entry.inputs[input_])
            ]
            if shapes[0] != shapes[1]:
                raise QuantkitError(f"Cannot feed {source} back to {target}: their shapes differ. Check the names.")
            entry = replace(entry, feedback=(*entry.feedback, (output, input_)))
        updated.append(entry)
    if updated == entries:
        outputs, inputs = (listed(p.name for e in entries for p in getattr(e, side)) for side in ("outputs", "inputs"))
        raise QuantkitError(f"Cannot feed {source} back to {target}. The outputs are {outputs}; the inputs {inputs}.")
    return updated


def state_of(model: Model) -> Literal["none", "tensors", "variables"]:
    if any(op.kind == "ASSIGN_VARIABLE" for op in model.ops()):
        return "variables"
    return "tensors" if holds_state(model.subgraphs) else "none"


def holds_state(subgraphs: list[Subgraph]) -> bool:
    return any(tensor.is_variable for subgraph in subgraphs for op in subgraph.ops for tensor in op.operands)
