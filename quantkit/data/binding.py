"""Turns a record into samples: calls whose arrays have the shapes and types of the model's inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.data import batches
from quantkit.data.arrays import as_array
from quantkit.data.class_lookup import Classes
from quantkit.data.conforming import Misfit, as_calls, as_one_call, converted, misfit
from quantkit.data.input_order import supplied, unpack
from quantkit.data.label_values import flat_label
from quantkit.data.normalization import Normalization, looks_like_pixels, takes_reals
from quantkit.data.records import Calls, Record
from quantkit.data.signatures import addressed, is_addressed
from quantkit.data.transcripts import transcript_of
from quantkit.errors import Kind, QuantkitError, Warn, listed
from quantkit.kernels import Array
from quantkit.runtime.program import LINKED, Call, Entry, Program, Sample


@dataclass(frozen=True)
class Binder:
    """Binds the records of one source to a model."""

    program: Program
    default_entry: int | None
    """The entry point of the records that name no signature, if there is one."""
    classes: Classes
    normalizations: Mapping[str | None, Normalization]
    """By input name. None stands for the only input that takes real numbers."""
    warn: Warn
    chain: Sequence[int] = ()
    """Entry points that feed each other. A sample for the first that names no signature calls them all."""
    transcribed: bool = False
    """Whether a label is text to be written, and not a class."""

    def bind(self, record: Record) -> list[Sample]:
        """The samples in a record: one, or several if it is a batch for a model that takes one at a time."""
        if isinstance(record.value, Calls):
            return [self._sequence(record.value, self.default_entry, record)]
        number, value = addressed(record.value, self.default_entry, self.program, record.name)
        if isinstance(value, Calls):
            return [self._sequence(value, number, record)]
        if self.chain and (is_addressed(record.value) or number != self.chain[0]):
            return replace(self, chain=()).bind(record)
        record = replace(record, value=value)
        entry = self.program.entries[number]
        try:
            return self._samples(record, number, entry)
        except Misfit:
            # It may be one row of a fixed batch, which `batches.filled` will complete.
            if batches.fixed_batch(entry) > 1 and not (self.program.is_stateful or self.chain[1:]):
                with suppress(Misfit):
                    return self._samples(record, number, batches.one_at_a_time(entry))
            raise

    def _sequence(self, sequence: Calls, default_entry: int | None, record: Record) -> Sample:
        """One sample from the inputs of consecutive calls, each of which may name its own signature."""
        if not sequence.calls:
            raise QuantkitError(f"{record.name} is a sequence with no calls. Leave it out.")
        calls: list[Call] = []
        for item in sequence.calls:
            number, value = addressed(item, default_entry, self.program, record.name)
            entry = self.program.entries[number]
            calls += self._calls(unpack(value, entry, record.name).arrays, number, entry, record.name)
        return self._labelled(calls, _label_of(record, sequence.label), record)

    def _samples(self, record: Record, number: int, entry: Entry) -> list[Sample]:
        arrays, own_label = unpack(record.value, entry, record.name)
        label = _label_of(record, own_label)
        one_label = label is not None and label.size == 1
        count = _batch_size(arrays, entry, record.from_loader)
        # For a model with state, an extra axis is time, unless a loader made it and it has no single label.
        is_time = self.program.is_stateful and (not record.from_loader or (count != 1 and one_label))
        if count is None or is_time:
            return [self._sample(arrays, label, record, number, entry)]
        if label is not None and not one_label and len(label) != count:
            raise QuantkitError(f"{record.name} is a batch of {count} with {len(label)} labels. Give one for each.")
        samples = []
        for row in range(count):
            row_arrays = {position: _row_of(array, row, count) for position, array in arrays.items()}
            row_label = label if label is None or one_label else np.asarray(label[row])
            row_record = replace(record, name=f"{record.name}[{row}]")
            samples.append(self._sample(row_arrays, row_label, row_record, number, entry))
        return samples

    def _sample(
        self, arrays: dict[int, Array], label: Array | None, record: Record, number: int, entry: Entry
    ) -> Sample:
        calls = self._calls(arrays, number, entry, record.name)
        if len(calls) > 1 and not self.program.is_stateful:
            raise QuantkitError(
                f"{record.name} has more axes than the model's inputs. Put samples on the first axis only."
            )
        calls += [Call(later, (LINKED,) * len(self.program.entries[later].inputs)) for later in self.chain[1:]]
        return self._labelled(calls, label, record)

    def _calls(self, arrays: dict[int, Array], number: int, entry: Entry, where: str) -> list[Call]:
        """One call, or one for each step if arrays have a time axis. An array without one goes to every call."""
        inputs = [self._steps(arrays.get(position), position, entry, where) for position in range(len(entry.inputs))]
        lengths = {len(steps) for steps in inputs} - {1}
        if len(lengths) > 1:
            raise QuantkitError(f"The inputs of {where} have different lengths: {listed(sorted(lengths))}.")
        length = max(lengths, default=1)
        return [Call(number, tuple(steps[step % len(steps)] for steps in inputs)) for step in range(length)]

    def _steps(self, array: Array | None, position: int, entry: Entry, where: str) -> list[Array]:
        """What one input gets at each call, checked and normalized."""
        port = entry.inputs[position]
        if array is None:
            return [LINKED]
        normalization = self._normalization(position, entry)
        values = converted(array, port, where, as_real=normalization is not None)
        steps = as_calls(values, port, prefer_steps=self.program.is_stateful)
        if steps is None:
            raise misfit(array, port, where)
        if normalization is None:
            return steps
        if (advice := normalization.advice_for_pixels()) and looks_like_pixels(values):
            self.warn(Kind.SAMPLES, advice)
        return [converted(normalization.of_input(step), port, where) for step in steps]

    def _normalization(self, position: int, entry: Entry) -> Normalization | None:
        if None not in self.normalizations:
            return self.normalizations.get(entry.inputs[position].name)
        real = [other for other in supplied(entry) if takes_reals(entry.inputs[other])]
        if len(real) != 1:
            raise QuantkitError(
                f"A mean and std need one input of real numbers, but the model has {len(real)}. Normalize the arrays "
                "before saving them, or in Python give each input its own Samples."
            )
        return self.normalizations[None] if position in real else None

    def _labelled(self, calls: list[Call], label: Array | None, record: Record) -> Sample:
        """The sample, with the label of its last call in the flat form that metrics take."""
        self._check_linked(calls, record.name)
        photos = (record.photo,) if record.photo else ()
        if self.transcribed:
            text = transcript_of(label, record.name)
            return Sample(tuple(calls), None, record.name, photos=photos, missing_labels=(not text,), transcript=text)
        rows = 1
        if label is not None:
            outputs = self.program.entries[calls[-1].entry].outputs
            class_counts = {port.shape[-1] for port in outputs if port.shape}
            one_for_each_call = len(calls) > 1 and label.shape[:1] == (len(calls),)
            if one_for_each_call and (label.ndim > 1 or len(label) not in class_counts):
                label = np.asarray(label[-1])
            # The classes of a batch, such as [0, 1], can look like a one-hot row.
            batch_sizes = {len(value) for value in calls[-1].inputs if value.ndim > 1}
            if label.ndim == 1 and len(label) in batch_sizes:
                class_counts = set()
            if label.ndim and len(label) in batch_sizes:
                rows = len(label)
            label = flat_label(label, class_counts, self.classes, record.name)
        missing = (
            (True,) * rows if label is None else tuple(bool(np.isnan(row).all()) for row in label.reshape(rows, -1))
        )
        return Sample(tuple(calls), None if all(missing) else label, record.name, photos=photos, missing_labels=missing)

    def _check_linked(self, calls: list[Call], where: str) -> None:
        """State starts from zeros, but an input that another signature feeds has no such start."""
        given: set[str] = set()
        for call in calls:
            entry = self.program.entries[call.entry]
            for position, buffer in entry.from_others.items():
                if call.inputs[position] is LINKED and buffer not in given:
                    raise QuantkitError(
                        f"{where} calls {entry.signature} with no {entry.inputs[position].name}. Give that input, or "
                        "call the signature that gives it first, in the same quantkit.Calls."
                    )
            given.update(buffer for _, buffer in entry.gives)


def is_sequence(record: Record) -> bool:
    """Whether the user wrote it as Calls, which start from the initial state even if there is only one."""
    return isinstance(record.value[1] if is_addressed(record.value) else record.value, Calls)


def _label_of(record: Record, own: Any) -> Array | None:
    """A label that was given apart from the inputs wins over one that came with them."""
    given = own if record.label is None else record.label
    if np.ma.is_masked(given):  # Turning it into a plain array would uncover what the mask hides.
        return np.ma.filled(given.astype(np.float64), np.nan)
    return None if given is None else as_array(given, f"The label of {record.name}")


def _row_of(array: Array, row: int, count: int) -> Array:
    """One sample's part of a batch. An array that has no batch axis is shared by all."""
    return np.asarray(array[row]) if array.shape[:1] == (count,) else array


def _batch_size(arrays: dict[int, Array], entry: Entry, from_loader: bool) -> int | None:
    """How many samples the arrays hold along their first axis, or None if they are one sample."""
    counts = set()
    for position, array in arrays.items():
        port = entry.inputs[position]
        if as_one_call(array, port) is not None:
            has_free_batch = array.ndim == len(port.shape) > 1 and port.shape_signature[0] == -1
            if from_loader and has_free_batch:
                counts.add(len(array))
        elif array.ndim and len(array) and as_calls(np.asarray(array[0]), port) is not None:
            counts.add(len(array))
    return counts.pop() if len(counts) == 1 else None
