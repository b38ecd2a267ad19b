"""Matches a record's arrays to a model's inputs, and checks their shapes and values."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.calibration.errors import QuantkitError, listed
from quantkit.calibration.running.program import Entry, Port
from quantkit.calibration.samples.arrays import LABELS
from quantkit.calibration.samples.sample import Calls, Record, Sample
from quantkit.kernels import Array

_MOST_INPUTS_TO_PERMUTE = 6


def bind(record: Record, entry: Entry, number: int, stateful: bool) -> Iterator[Sample]:
    """The samples in a record: one, or several if it is a batch for a model that takes one at a time."""
    value, label = record.value, record.label
    if isinstance(value, Calls):
        if not value.calls:
            raise QuantkitError(f"{record.name} is a sequence with no calls. Leave it out.")
        steps = [
            call for item in value.calls for call in _calls(_by_position(item, entry, record)[0], entry, record, True)
        ]
        yield Sample(number, tuple(steps), _class_indices(value.label, record), record.name)
        return
    arrays, found = _by_position(value, entry, record)
    labels = _class_indices(found if label is None else label, record)
    steps = _calls(arrays, entry, record, stateful)
    if stateful or len(steps) == 1:
        yield Sample(
            number, tuple(steps), None if labels is None else labels[-1:] if steps[1:] else labels, record.name
        )
        return
    if labels is not None and len(labels) != len(steps):
        raise QuantkitError(f"{record.name} is a batch of {len(steps)} with {len(labels)} labels. Give one for each.")
    for row, call in enumerate(steps):
        yield Sample(number, (call,), None if labels is None else labels[row : row + 1], f"{record.name}[{row}]")


def as_array(value: Any, name: str) -> Array:
    if hasattr(value, "detach"):  # A PyTorch tensor may track gradients or live on another device.
        value = value.detach().cpu()
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise QuantkitError(f"{name} is not an array of numbers: {error}") from error


def _supplied(entry: Entry) -> list[int]:
    """The inputs that samples must give. One that is fed back starts at zero unless it is given."""
    fed = {target for _, target in entry.feedback}
    return [position for position in range(len(entry.inputs)) if position not in fed]


def _by_position(value: Any, entry: Entry, record: Record) -> tuple[dict[int, Array], Any]:
    """The arrays by input position, and the label if one came with them."""
    needed = _supplied(entry)
    if isinstance(value, Mapping):
        return _by_name(value, entry, record)
    if not isinstance(value, list | tuple) or (len(needed) == 1 and value and all(map(np.isscalar, value))):
        value = [value]
    if len(value) == 2 and isinstance(value[0], Mapping | list | tuple) and len(entry.inputs) != 2:
        return _by_position(value[0], entry, record)[0], value[1]
    if len(value) == 2 and isinstance(value[0], Mapping):
        return _by_name(value[0], entry, record)[0], value[1]
    arrays, label = [as_array(item, record.name) for item in value], None
    if len(arrays) == len(entry.inputs):
        needed = list(range(len(arrays)))
    elif len(arrays) == len(needed) + 1:
        label = arrays.pop()
    elif len(arrays) != len(needed):
        raise QuantkitError(
            f"{record.name} has {len(arrays)} array(s), but the model has the inputs {_names(entry.inputs)}. "
            "Give one array for each, by name: a .npz file, a dict, or --data INPUT=PATH."
        )
    return dict(zip(_order_of(arrays, needed, entry, record), arrays, strict=True)), label


def _order_of(arrays: list[Array], positions: list[int], entry: Entry, record: Record) -> Sequence[int]:
    """Unnamed arrays go in the model's order, unless only another order fits or two orders are as likely."""

    def fits(order: Sequence[int]) -> bool:
        return all(_shaped(array, entry.inputs[p], False) is not None for array, p in zip(arrays, order, strict=True))

    # Converters list a signature's inputs alphabetically, and the graph's in an order of their own.
    alphabetical = sorted(positions, key=lambda position: entry.inputs[position].name)
    if fits(positions):
        if entry.signature is not None and alphabetical != positions and fits(alphabetical):
            raise QuantkitError(
                f"{record.name} is a list whose arrays fit the inputs {_names(entry.inputs)} in more than one "
                "order. Give a dict by input name."
            )
        return positions
    orders = list(filter(fits, itertools.permutations(positions))) if len(positions) <= _MOST_INPUTS_TO_PERMUTE else []
    return orders[0] if len(orders) == 1 else positions


def _by_name(value: Mapping[Any, Any], entry: Entry, record: Record) -> tuple[dict[int, Array], Any]:
    names = [port.name for port in entry.inputs]
    known = {port.tensor_name: position for position, port in enumerate(entry.inputs)}
    known |= {name: position for position, name in enumerate(names)}
    given = {name: array for name, array in value.items() if name != LABELS or LABELS in known}
    needed = _supplied(entry)
    if len(given) == len(needed) == 1 and next(iter(given)) not in known:
        known = dict.fromkeys(given, needed[0])
    elif len(set(names)) < len(names):
        raise QuantkitError(f"The model's inputs ({listed(names)}) repeat a name. Give lists of arrays, from Python.")
    arrays = {known[name]: as_array(array, record.name) for name, array in given.items() if name in known}
    if len(arrays) < len(given) or not arrays.keys() >= set(needed):
        raise QuantkitError(
            f"{record.name} has arrays named {listed(given) or 'nothing'}, but the model's inputs are "
            f"{_names(entry.inputs)}. Name each array after its input, and any class indices '{LABELS}'."
        )
    return arrays, None if LABELS in given else value.get(LABELS)


def _names(ports: Sequence[Port]) -> str:
    return listed(f"{port.name} {list(port.shape_signature)}" for port in ports)


def _fitted(array: Array, port: Port) -> Array | None:
    """The array as one call's input, with any axes of length 1 that it left out."""
    wanted = port.shape_signature
    for shape in (array.shape, (1, *array.shape), (1, *array.shape, 1), (*array.shape, 1)):
        if len(shape) == len(wanted) and all(size in (got, -1) for got, size in zip(shape, wanted, strict=True)):
            return array.reshape(shape)
    if _squeezed(array.shape) == _squeezed(port.shape):
        return array.reshape(port.shape)
    return None


def _shaped(array: Array, port: Port, prefer_steps: bool) -> list[Array] | None:
    """The array as the input of one call or, along its first axis, of several."""
    whole = _fitted(array, port)
    stepped = array.ndim > 0 and len(array) > 1 and _fitted(np.asarray(array[0]), port) is not None
    if stepped and (whole is None or (prefer_steps and len(whole) != port.shape[0])):
        return [step for row in array if (step := _fitted(np.asarray(row), port)) is not None]
    return None if whole is None else [whole]


def _calls(arrays: dict[int, Array], entry: Entry, record: Record, stateful: bool) -> list[tuple[Array, ...]]:
    columns = []
    for position, port in enumerate(entry.inputs):
        array = arrays.get(position)
        steps = _shaped(_checked(array, port, record), port, stateful) if array is not None else None
        if array is not None and steps is None:
            raise QuantkitError(
                f"{record.name} has the shape {list(array.shape)}, but the input {port.name} takes "
                f"{list(port.shape_signature)}. Put samples on the first axis, each in the input's shape"
                + (
                    ", with the channels moved."
                    if sorted(_squeezed(array.shape)) == sorted(_squeezed(port.shape))
                    else "."
                )
            )
        columns.append(steps or [np.zeros(port.shape, np.float32 if port.scale else port.dtype)])
    lengths = {len(steps) for steps in columns} - {1}
    if len(lengths) > 1:
        raise QuantkitError(f"The inputs of {record.name} have different lengths: {listed(sorted(lengths))}.")
    return [tuple(steps[step % len(steps)] for steps in columns) for step in range(max(lengths, default=1))]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _checked(array: Array, port: Port, record: Record) -> Array:
    where = f"{record.name} (input {port.name})"
    if port.dtype == "string":
        return np.char.encode(array) if array.dtype.kind == "U" else array
    if array.dtype.kind not in "biuf" and array.dtype != port.dtype:
        raise QuantkitError(f"{where} holds {array.dtype.name} values. Give numbers.")
    if not array.size:
        raise QuantkitError(f"{where} is empty. Leave that sample out.")
    real = port.dtype.startswith("float") or (port.scale and array.dtype != port.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        # A generator may refill one buffer while earlier samples still wait for a worker.
        converted = array.astype("float32" if real and port.scale else port.dtype, copy=array.flags.writeable)
    if real:
        # -inf is how attention masks are written.
        if not converted.max() < np.inf:
            found = "NaN" if np.isnan(converted).any() else "infinity"
            raise QuantkitError(f"{where} holds {found}. Remove that sample or fix its preprocessing.")
    elif not np.array_equal(converted, array):
        raise QuantkitError(f"{where} holds values that {port.dtype} cannot. Give whole numbers in that type's range.")
    return converted


def _class_indices(label: Any, record: Record) -> Array | None:
    if label is None:
        return None
    labels = as_array(label, f"The label of {record.name}")
    if labels.dtype.kind not in "biuf" or not labels.size or not np.isfinite(labels).all():
        raise QuantkitError(f"The label of {record.name} is {label!r}. Give class indices.")
    return labels.reshape(-1)
