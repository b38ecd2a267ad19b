"""Single samples for a model whose batch size is fixed at more than one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantkit.errors import Kind, QuantkitError, Warn
from quantkit.runtime.program import Call, Entry, Sample


def fixed_batch(entry: Entry) -> int:
    """The first axis that all inputs share, or 1."""
    sizes = {port.shape_signature[0] if len(port.shape) > 1 else 1 for port in entry.inputs}
    return max(1, sizes.pop()) if len(sizes) == 1 else 1


def one_at_a_time(entry: Entry) -> Entry:
    """The entry point as it would be with a batch of one, for binding a single sample."""
    inputs = []
    for port in entry.inputs:
        inputs.append(replace(port, shape=(1, *port.shape[1:]), shape_signature=(1, *port.shape_signature[1:])))
    return replace(entry, inputs=tuple(inputs))


def rows_wanted(sample: Sample, entries: Sequence[Entry]) -> int:
    """How many samples like this one make a call."""
    size = fixed_batch(entries[sample.entry])
    is_one_row = size > 1 and len(sample.calls) == 1 and len(sample.calls[0].inputs[0]) == 1
    return size if is_one_row else 1


def filled(samples: Iterable[Sample], entries: Sequence[Entry], warn: Warn) -> Iterator[Sample]:
    """The samples, with single ones stacked into batches. Those left over at the end are dropped with a warning."""
    waiting: dict[int, list[Sample]] = defaultdict(list)
    gave_any = False
    for sample in samples:
        if (size := rows_wanted(sample, entries)) > 1:
            waiting[sample.entry].append(sample)
            if len(waiting[sample.entry]) < size:
                continue
            sample = _stacked(waiting.pop(sample.entry))
        gave_any = True
        yield sample
    for number, left in waiting.items():
        size = fixed_batch(entries[number])
        if not gave_any:
            raise QuantkitError(
                f"The model takes batches of {size}, and there are only {len(left)} samples. Give more."
            )
        warn(Kind.LEFT_OUT, f"The last {len(left)} sample(s) do not fill a batch of {size} and were left out.")


def _stacked(rows: list[Sample]) -> Sample:
    """One batch. A row without a label gets NaN, if any other row has one."""
    by_input = zip(*(row.calls[0].inputs for row in rows), strict=True)
    try:
        inputs = tuple(np.concatenate(arrays) for arrays in by_input)
    except ValueError as error:
        raise QuantkitError(f"The samples from {rows[0].name} on differ in shape. Pad them to fill a batch.") from error
    if any(row.transcript for row in rows):
        raise QuantkitError("Transcripts are scored one at a time. Export the model with a batch of 1.")
    label = None
    if sizes := [row.label.size for row in rows if row.label is not None]:
        label = np.concatenate([np.full(sizes[0], np.nan) if row.label is None else row.label for row in rows])
    return Sample(
        (Call(rows[0].entry, inputs),),
        label,
        f"{rows[0].name} to {rows[-1].name}",
        photos=tuple(photo for row in rows for photo in row.photos),
        missing_labels=tuple(row.label is None for row in rows),
    )
