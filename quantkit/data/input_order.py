"""Decides which array of a record is for which input, and which is the label."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantkit.data.arrays import as_array
from quantkit.data.conforming import as_calls
from quantkit.data.records import LABEL_KEYS, LABELS
from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array
from quantkit.runtime.program import Entry

# Every order of unnamed arrays is tried for each sample. Six inputs have 720 orders, and seven have 5,040.
_MAX_INPUTS_TO_PERMUTE = 6


class Unpacked(NamedTuple):
    """The contents of a record."""

    arrays: dict[int, Array]
    """By the position of their input."""
    label: Any


def supplied(entry: Entry) -> list[int]:
    """The inputs that samples must give. A linked one may be left out, unless the signature has no other."""
    linked = {target for target, _ in entry.takes}
    return [position for position in range(len(entry.inputs)) if position not in linked] or list(entry.from_others)


def unpack(value: Any, entry: Entry, where: str) -> Unpacked:
    """`value` is an array, a list of arrays or a dict by input name, perhaps with a label."""
    if isinstance(value, Mapping):
        return _by_name(value, entry, where)
    positions = supplied(entry)
    if not isinstance(value, list | tuple) or (len(positions) == 1 and value and _only_numbers(value)):
        value = [value]
    if len(value) == 2 and _holds_inputs(value[0]):
        inputs, label = value
        return Unpacked(unpack(inputs, entry, where).arrays, label)
    arrays = [as_array(item, where) for item in value]
    label = None
    if len(arrays) == len(entry.inputs):
        positions = list(range(len(arrays)))
    elif len(arrays) == len(positions) + 1:
        label = arrays.pop()
    elif len(arrays) != len(positions):
        raise QuantkitError(
            f"{where} has {len(arrays)} array(s), but the model has the inputs {_described(entry)}. "
            "Give one array for each, by name: a .npz file, a dict, or --data INPUT=PATH."
        )
    order = _order_of(arrays, positions, entry, where)
    return Unpacked(dict(zip(order, arrays, strict=True)), label)


def _only_numbers(value: Sequence[Any]) -> bool:
    """Whether a list is one array written out, rather than a list of arrays or an (input, label) pair."""
    if all(map(np.isscalar, value)):
        return True
    return all(isinstance(item, list) and _only_numbers(item) for item in value)


def _holds_inputs(value: Any) -> bool:
    """Whether it is a dict or a list of arrays, rather than one array."""
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and not _only_numbers(value))


def _order_of(arrays: list[Array], positions: list[int], entry: Entry, where: str) -> Sequence[int]:
    """Unnamed arrays go in the model's order, unless only another order fits or two orders are as likely."""

    def fits(order: Sequence[int]) -> bool:
        ports = [entry.inputs[position] for position in order]
        return all(as_calls(array, port) is not None for array, port in zip(arrays, ports, strict=True))

    if fits(positions):
        # Converters list a signature's inputs alphabetically, and the graph's in an order of their own.
        alphabetical = sorted(positions, key=lambda position: entry.inputs[position].name)
        if entry.signature is not None and alphabetical != positions and fits(alphabetical):
            raise QuantkitError(
                f"{where} is a list whose arrays fit the inputs {_described(entry)} in more than one order. "
                "Give a dict by input name."
            )
        return positions
    if len(positions) > _MAX_INPUTS_TO_PERMUTE:
        return positions
    fitting = list(filter(fits, itertools.permutations(positions)))
    return fitting[0] if len(fitting) == 1 else positions


def _by_name(value: Mapping[Any, Any], entry: Entry, where: str) -> Unpacked:
    """An input is known by its signature's name for it, and by its tensor's name."""
    names = [port.name for port in entry.inputs]
    positions = {port.tensor_name: position for position, port in enumerate(entry.inputs)}
    positions |= {name: position for position, name in enumerate(names)}
    label_key = next((key for key in LABEL_KEYS if key in value and key not in positions), None)
    given = {name: array for name, array in value.items() if name != label_key}
    needed = supplied(entry) if given or len(entry.takes) < len(entry.inputs) else []
    if len(given) == len(needed) == 1 and next(iter(given)) not in positions:
        positions = dict.fromkeys(given, needed[0])  # The only array is for the only input, whatever its name.
    elif len(set(names)) < len(names):
        raise QuantkitError(f"The model's inputs ({listed(names)}) repeat a name. Give lists of arrays, from Python.")
    arrays = {positions[name]: as_array(array, where) for name, array in given.items() if name in positions}
    if len(arrays) < len(given) or not arrays.keys() >= set(needed):
        raise QuantkitError(
            f"{where} has arrays named {listed(given) or 'nothing'}, but the model's inputs are "
            f"{_described(entry)}. Name each array after its input, and any class indices '{LABELS}'."
        )
    return Unpacked(arrays, value[label_key] if label_key else None)


def _described(entry: Entry) -> str:
    return listed(f"{port.name} {list(port.shape_signature)}" for port in entry.inputs)
