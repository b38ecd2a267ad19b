"""Pairs the entry points, inputs and outputs of two models, which other tools may have renamed or reordered."""

from dataclasses import dataclass, replace

from quantkit.calibration.errors import QuantkitError, listed
from quantkit.calibration.running.program import Port, Program


@dataclass(frozen=True)
class Aligned:
    program: Program
    """The other model, with entries that take the reference's samples as they are."""
    output_order: tuple[tuple[int, ...], ...]
    """For each entry, where each of the reference's outputs is."""


def align(reference: Program, other: Program) -> Aligned:
    by_signature = {entry.signature: entry for entry in other.entries}
    if all(entry.signature in by_signature for entry in reference.entries):
        partners = [by_signature[entry.signature] for entry in reference.entries]
    elif len(reference.entries) == len(other.entries) == 1:
        partners = list(other.entries)
    else:
        first, second = (listed(entry.signature for entry in program.entries) for program in (reference, other))
        raise QuantkitError(f"The models have different signatures: {first} against {second}. Check the two paths.")
    entries, orders = [], []
    for entry, partner in zip(reference.entries, partners, strict=True):
        inputs, outputs = (
            _order(entry.inputs, partner.inputs, "inputs"),
            _order(entry.outputs, partner.outputs, "outputs"),
        )
        for port, place in zip(entry.inputs, inputs, strict=True):
            _check_shapes(port, partner.inputs[place])
        feedback = tuple((outputs[source], inputs[target]) for source, target in entry.feedback)
        sources = tuple(inputs.index(place) for place in range(len(inputs)))
        entries.append(replace(partner, feedback=feedback, input_sources=sources))
        orders.append(outputs)
    return Aligned(replace(other, entries=tuple(entries)), tuple(orders))


def _order(wanted: tuple[Port, ...], given: tuple[Port, ...], side: str) -> tuple[int, ...]:
    if len(wanted) != len(given):
        raise QuantkitError(f"One model has {len(wanted)} {side} and the other {len(given)}. Check the two paths.")
    for attribute in ("name", "tensor_name", "shape"):
        ours, theirs = ([getattr(port, attribute) for port in ports] for ports in (wanted, given))
        if len(set(ours)) == len(ours) and set(ours) == set(theirs):
            return tuple(map(theirs.index, ours))
    return tuple(range(len(wanted)))


def _check_shapes(ours: Port, theirs: Port) -> None:
    pairs = zip(ours.shape_signature, theirs.shape_signature, strict=False)
    if len(ours.shape) != len(theirs.shape) or any(a != b and -1 not in (a, b) for a, b in pairs):
        raise QuantkitError(
            f"The input {ours.name} is {list(ours.shape_signature)} in one model and {list(theirs.shape_signature)} "
            "in the other. Check the two paths."
        )
