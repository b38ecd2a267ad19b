"""Pairs the entry points, inputs and outputs of two models, which other tools may have renamed or reordered."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array
from quantkit.runtime.program import Call, Entry, Port, Program, Sample
from quantkit.runtime.runner import Outputs

_Test = Callable[[Port, Port], bool]


@dataclass(frozen=True)
class Aligned:
    """Another model, arranged to be run beside the reference."""

    program: Program
    """The other model, with entries that take the reference's samples as they are."""
    output_order: tuple[tuple[int, ...], ...]
    """For each entry, where each of the reference's outputs is."""
    guessed: tuple[str, ...] = ()
    """The reference's ports that nothing but their order could pair."""

    def outputs_like(self, sample: Sample, expected: Outputs, actual: Outputs) -> Outputs:
        """The other model's outputs in the reference's order, and with its axes of length 1."""
        return [
            [
                _shaped_like(value, got[place])
                for value, place in zip(wanted, self.output_order[call.entry], strict=True)
            ]
            for call, wanted, got in zip(sample.calls, expected, actual, strict=True)
        ]


def _shaped_like(wanted: Array, got: Array) -> Array:
    if got.shape == wanted.shape:
        return got
    return got.reshape(wanted.shape) if _long_axes(got.shape) == _long_axes(wanted.shape) else got


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def align(reference: Program, other: Program) -> Aligned:
    """Raises QuantkitError if the two cannot be versions of one model."""
    entries = []
    orders = []
    guessed = []
    for entry, partner in zip(reference.entries, _partners(reference, other), strict=True):
        inputs, unsure_inputs = _order(entry.inputs, partner.inputs, "inputs")
        outputs, unsure_outputs = _order(entry.outputs, partner.outputs, "outputs")
        for port, place in zip(entry.inputs, inputs, strict=True):
            _check_input(port, partner.inputs[place])
        linked = replace(
            partner,
            gives=tuple((outputs[source], buffer) for source, buffer in entry.gives),
            takes=tuple((inputs[target], buffer) for target, buffer in entry.takes),
            withheld=tuple(outputs[place] for place in entry.withheld),
        )
        sources = tuple(inputs.index(place) for place in range(len(inputs)))
        logits = None if entry.logits is None else outputs[entry.logits]
        entries.append(replace(linked, input_sources=sources, logits=logits))
        orders.append(outputs)
        guessed += unsure_inputs + unsure_outputs
    return Aligned(replace(other, entries=tuple(entries)), tuple(orders), tuple(guessed))


def _partners(reference: Program, other: Program) -> list[Entry]:
    """The other model's entry point for each of the reference's."""
    by_signature = {entry.signature: entry for entry in other.entries}
    if all(entry.signature in by_signature for entry in reference.entries):
        return [by_signature[entry.signature] for entry in reference.entries]
    if len(reference.entries) == len(other.entries) == 1:
        return list(other.entries)
    first, second = (listed(entry.signature or "none" for entry in program.entries) for program in (reference, other))
    raise QuantkitError(f"The models have different signatures: {first} against {second}. Check the two paths.")


def _same_shape(ours: Port, theirs: Port) -> bool:
    return _long_axes(ours.shape) == _long_axes(theirs.shape) and holds_reals(ours) == holds_reals(theirs)


def holds_reals(port: Port) -> bool:
    """Whether it is float, or integers with a scale."""
    return bool(port.scale) or port.dtype.startswith("float")


def _suffixed(ours: Port, theirs: Port) -> bool:
    """Quantizers name a new port after the old one, as in scores_int8."""
    return _same_shape(ours, theirs) and theirs.tensor_name.rpartition("_")[0] == ours.tensor_name != ""


# Ways to tell that two ports are the same, from the surest to the weakest.
_TESTS: tuple[_Test, ...] = (
    lambda ours, theirs: ours.name == theirs.name and _same_shape(ours, theirs),
    lambda ours, theirs: ours.tensor_name == theirs.tensor_name and _same_shape(ours, theirs),
    _suffixed,
    _same_shape,
    lambda ours, theirs: ours.name == theirs.name,
)


def _order(wanted: tuple[Port, ...], given: tuple[Port, ...], side: str) -> tuple[tuple[int, ...], list[str]]:
    """Where each wanted port is among the given ones, and the names of those for which that is a guess."""
    if len(wanted) != len(given):
        raise QuantkitError(f"One model has {len(wanted)} {side} and the other {len(given)}. Check the two paths.")
    if [(port.name, port.shape) for port in wanted] == [(port.name, port.shape) for port in given]:
        return tuple(range(len(wanted))), []
    found: dict[int, int] = {}
    free = list(range(len(given)))
    for test in _TESTS:
        left = [ours for ours in range(len(wanted)) if ours not in found]
        fits = {ours: [theirs for theirs in free if test(wanted[ours], given[theirs])] for ours in left}
        for ours, places in fits.items():
            # A test settles a pair only if neither port passes it with any other.
            if len(places) == 1 and sum(places[0] in others for others in fits.values()) == 1:
                found[ours] = places[0]
                free.remove(places[0])
    # What no test settled is paired in order, by shape where that is possible.
    left = [ours for ours in range(len(wanted)) if ours not in found]
    for ours in left:
        found[ours] = next((theirs for theirs in free if _same_shape(wanted[ours], given[theirs])), free[0])
        free.remove(found[ours])
    guessed = [wanted[ours].name for ours in left] if len(left) > 1 else []
    return tuple(found[ours] for ours in range(len(wanted))), guessed


def _check_input(ours: Port, theirs: Port) -> None:
    pairs = zip(ours.shape_signature, theirs.shape_signature, strict=False)
    if len(ours.shape) != len(theirs.shape) or any(a != b and -1 not in (a, b) for a, b in pairs):
        raise QuantkitError(
            f"The input {ours.name} is {list(ours.shape_signature)} in one model and {list(theirs.shape_signature)} "
            "in the other. Check the two paths."
        )
    if ours.dtype.startswith("float") and not theirs.dtype.startswith("float") and not theirs.scale:
        raise QuantkitError(
            f"The input {ours.name} is {ours.dtype} in one model and {theirs.dtype} with no scale in the other, so "
            "they cannot take the same samples. Check the two paths."
        )


def with_real_values(sample: Sample, entries: tuple[Entry, ...]) -> Sample:
    """A sample may hold the reference's stored integers, which mean something else to another model."""
    if not any(port.scale for entry in entries for port in entry.inputs):
        return sample

    def real(value: Array, port: Port) -> Array:
        stored = port.scale and value.dtype.kind != "f"
        return (value.astype(np.float32) - port.zero_point) * np.float32(port.scale) if stored else value

    calls = (Call(entry, tuple(map(real, inputs, entries[entry].inputs))) for entry, inputs in sample.calls)
    return replace(sample, calls=tuple(calls))
