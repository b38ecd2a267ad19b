"""Matches a record's arrays to a model's inputs, and checks their shapes and values."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.calibration.data.arrays import as_array
from quantkit.calibration.data.classes import Classes, flat_label
from quantkit.calibration.data.normalization import Normalization, looks_like_pixels, takes_reals
from quantkit.calibration.data.records import LABEL_KEYS, LABELS, Record
from quantkit.calibration.runtime.program import Entry, Port
from quantkit.calibration.runtime.sample import Call, Sample
from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array

_MOST_INPUTS_TO_PERMUTE = 6


class Misfit(QuantkitError):
    """An array has another shape than its input."""


@dataclass(frozen=True)
class Target:
    """The entry point that records are for, and what is left to do to their values."""

    number: int
    entry: Entry
    stateful: bool
    classes: Classes
    normalizations: Mapping[str | None, Normalization]
    """By input name; None stands for the only input that takes real numbers."""
    warn: Callable[[str], None]


def bind(record: Record, target: Target) -> list[Sample]:
    """The samples in a record: one, or several if it is a batch for a model that takes one at a time."""
    arrays, found = _by_position(record.value, target.entry, record)
    given = found if record.label is None else record.label
    label = None if given is None else as_array(given, f"The label of {record.name}")
    if target.stateful and not record.from_loader:
        return [_sample(arrays, label, record, target)]
    count = _batch_size(arrays, target.entry, record.from_loader)
    one_label = label is not None and label.size == 1
    if count is None or (target.stateful and count > 1 and one_label):
        return [_sample(arrays, label, record, target)]
    if label is not None and not one_label and len(label) != count:
        raise QuantkitError(f"{record.name} is a batch of {count} with {len(label)} labels. Give one for each.")
    return [
        _sample(
            {
                position: np.asarray(array[row]) if _has_rows(array, count) else array
                for position, array in arrays.items()
            },
            label if label is None or one_label else np.asarray(label[row]),
            replace(record, name=f"{record.name}[{row}]"),
            target,
        )
        for row in range(count)
    ]


def _has_rows(array: Array, count: int) -> bool:
    return array.shape[:1] == (count,)


def _batch_size(arrays: dict[int, Array], entry: Entry, from_loader: bool) -> int | None:
    """How many samples the arrays hold along their first axis, or None if they are one sample."""
    counts = set()
    for position, array in arrays.items():
        port = entry.inputs[position]
        if _fitted(array, port) is not None:
            if from_loader and array.ndim == len(port.shape) > 1 and port.shape_signature[0] == -1:
                counts.add(len(array))
        elif array.ndim and len(array) and _shaped(np.asarray(array[0]), port, False) is not None:
            counts.add(len(array))
    return counts.pop() if len(counts) == 1 else None


def bind_sequence(steps: Sequence[tuple[Target, Any]], label: Any, record: Record) -> Sample:
    """One sample from the inputs of consecutive calls, each with the entry point that it is for."""
    if not steps:
        raise QuantkitError(f"{record.name} is a sequence with no calls. Leave it out.")
    calls: list[Call] = []
    for target, value in steps:
        arrays, _ = _by_position(value, target.entry, record)
        calls += _calls(arrays, record, target)
    last_target = steps[-1][0]
    return _labelled(
        calls, None if label is None else as_array(label, f"The label of {record.name}"), record, last_target
    )


def _sample(arrays: dict[int, Array], label: Array | None, record: Record, target: Target) -> Sample:
    steps = _calls(arrays, record, target)
    if len(steps) > 1 and not target.stateful:
        raise QuantkitError(f"{record.name} has more axes than the model's inputs. Put samples on the first axis only.")
    return _labelled(steps, label, record, target)


def _labelled(steps: list[Call], label: Array | None, record: Record, target: Target) -> Sample:
    if label is not None:
        widths = {port.shape[-1] for port in target.entry.outputs if port.shape}
        if len(steps) > 1 and _has_rows(label, len(steps)) and (label.ndim > 1 or len(label) not in widths):
            label = np.asarray(label[-1])
        # The classes of a batch, such as [0, 1], can look like a one-hot row.
        is_batch = label.ndim == 1 and any(value.ndim > 1 and len(value) == len(label) for value in steps[-1].inputs)
        label = flat_label(label, () if is_batch else widths, target.classes, record.name)
    return Sample(tuple(steps), label, record.name, photos=(record.photo,) if record.photo else ())


def supplied(entry: Entry) -> list[int]:
    """The inputs that samples must give. One that is fed back starts at zero unless it is given."""
    fed = {target for _, target in entry.feedback}
    return [position for position in range(len(entry.inputs)) if position not in fed]


def _by_position(value: Any, entry: Entry, record: Record) -> tuple[dict[int, Array], Any]:
    """The arrays by input position, and the label if one came with them."""
    needed = supplied(entry)
    if isinstance(value, Mapping):
        return _by_name(value, entry, record)
    if not isinstance(value, list | tuple) or (len(needed) == 1 and value and _only_numbers(value)):
        value = [value]
    if len(value) == 2 and _is_inputs(value[0]):
        return _by_position(value[0], entry, record)[0], value[1]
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


def _only_numbers(value: Sequence[Any]) -> bool:
    """Whether a list is one array written out, rather than a list of arrays or an (input, label) pair."""
    if all(map(np.isscalar, value)):
        return True
    return all(isinstance(item, list) and _only_numbers(item) for item in value)


def _is_inputs(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and not _only_numbers(value))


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
    label_key = next((key for key in LABEL_KEYS if key in value and key not in known), None)
    given = {name: array for name, array in value.items() if name != label_key}
    needed = supplied(entry)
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
    return arrays, value[label_key] if label_key else None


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
    if stepped and (whole is None or (prefer_steps and whole.ndim > 1 and len(whole) != port.shape[0])):
        return [step for row in array if (step := _fitted(np.asarray(row), port)) is not None]
    return None if whole is None else [whole]


def _calls(arrays: dict[int, Array], record: Record, target: Target) -> list[Call]:
    columns = []
    for position, port in enumerate(target.entry.inputs):
        if position not in arrays:
            columns.append([np.zeros(port.shape, np.float32 if port.scale else port.dtype)])
            continue
        array, normalization = arrays[position], _normalization(position, target)
        steps = _shaped(_checked(array, port, record, normalization is not None), port, target.stateful)
        if steps is None:
            moved = sorted(_squeezed(array.shape)) == sorted(_squeezed(port.shape))
            raise Misfit(
                f"{record.name} has the shape {list(array.shape)}, but the input {port.name} takes "
                f"{list(port.shape_signature)}. Put samples on the first axis, each in the input's shape"
                + (", with the channels moved." if moved else ".")
            )
        if normalization:
            if (advice := normalization.advice_for_pixels()) and looks_like_pixels(array):
                target.warn(advice)
            steps = [_checked(normalization.of_input(step), port, record) for step in steps]
        columns.append(steps)
    lengths = {len(steps) for steps in columns} - {1}
    if len(lengths) > 1:
        raise QuantkitError(f"The inputs of {record.name} have different lengths: {listed(sorted(lengths))}.")
    return [
        Call(target.number, tuple(steps[step % len(steps)] for steps in columns))
        for step in range(max(lengths, default=1))
    ]


def _normalization(position: int, target: Target) -> Normalization | None:
    port = target.entry.inputs[position]
    if None not in target.normalizations:
        return target.normalizations.get(port.name)
    real = [n for n in supplied(target.entry) if takes_reals(target.entry.inputs[n])]
    if len(real) != 1:
        raise QuantkitError(
            f"A mean and std need one input of real numbers, but the model has {len(real)}. Normalize the arrays "
            "before saving them, or in Python give each input its own Samples."
        )
    return target.normalizations[None] if position in real else None


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _checked(array: Array, port: Port, record: Record, as_real: bool = False) -> Array:
    where = f"{record.name} (input {port.name})"
    if port.dtype == "string":
        if array.dtype.kind == "O":  # TensorFlow's strings.
            array = np.array(array.tolist())
        return np.char.encode(array) if array.dtype.kind == "U" else array
    if array.dtype.kind not in "biuf" and array.dtype != port.dtype:
        raise QuantkitError(f"{where} holds {array.dtype.name} values. Give numbers.")
    if not array.size:
        raise QuantkitError(f"{where} is empty. Leave that sample out.")
    real = as_real or port.dtype.startswith("float") or (port.scale and array.dtype != port.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        # A generator may refill one buffer while earlier samples still wait for a worker.
        converted = array.astype("float32" if as_real or (real and port.scale) else port.dtype, order="C")
    if real:
        # -inf is how attention masks are written.
        if not converted.max() < np.inf:
            found = "NaN" if np.isnan(converted).any() else "infinity"
            raise QuantkitError(f"{where} holds {found}. Remove that sample or fix its preprocessing.")
    elif not np.array_equal(converted, array):
        raise QuantkitError(f"{where} holds values that {port.dtype} cannot. Give whole numbers in that type's range.")
    return converted
