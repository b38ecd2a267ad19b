"""Records from Python objects: arrays, dicts, lists, data sets and loaders."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.data import arrays
from quantkit.data.records import Calls, Record, Records, RecordStream
from quantkit.errors import QuantkitError

_ENDLESS_CARDINALITY = -1  # tf.data.INFINITE_CARDINALITY


def is_array(data: Any) -> bool:
    """Whether it is an array of any library. A Hugging Face dict of data sets has a shape too, which is a dict."""
    return hasattr(data, "shape") and hasattr(data, "__getitem__") and not isinstance(data.shape, Mapping)


def _rows(data: Any) -> Any:
    """Something to index by row. Indexing a pandas frame would give columns."""
    if hasattr(data, "to_numpy"):
        return data.to_numpy()
    return data if is_array(data) else _ListRows(data)


@dataclass(frozen=True)
class _ListRows:
    """A list of samples, which may differ in shape."""

    items: Sequence[Any]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.items),)

    def __getitem__(self, row: int) -> Any:
        return self.items[row]


def read_object(data: Any) -> Records | RecordStream:
    """Records that can be read in any order if the object allows it, and otherwise a stream."""
    if isinstance(data, Mapping):
        return arrays.named_rows_of({name: _rows(part) for name, part in data.items()}, "data")
    if is_array(data):
        return arrays.rows_of(_rows(data), "data")
    if isinstance(data, Calls):
        data = [data]
    if isinstance(data, tuple) and len(data) == 2 and all(map(is_array, data)):
        inputs, labels = map(_rows, data)
        # Two arrays of one rank are two samples rather than inputs and labels.
        if len(inputs.shape) > len(labels.shape) > 0 and inputs.shape[0] == labels.shape[0]:
            return Records(len(inputs), lambda row: Record(inputs[row], labels[row], f"data[{row}]"))
    count = _length(data)
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise QuantkitError(f"Cannot take samples from {type(data).__name__}. Give a path, arrays or an iterable.")
    if count is not None and (isinstance(data, Sequence) or not isinstance(data, Iterable)):
        return Records(count, lambda row: Record(data[row], name=f"data[{row}]"))
    # A tf.data.Dataset and a PyTorch DataLoader, known by their attributes so that neither is imported.
    is_dataset = hasattr(data, "element_spec") and hasattr(data, "cardinality")
    from_loader = is_dataset or getattr(data, "batch_sampler", None) is not None
    records = (Record(value, name=f"data[{row}]", from_loader=from_loader) for row, value in enumerate(data))
    endless = is_dataset and int(data.cardinality()) == _ENDLESS_CARDINALITY
    return RecordStream(records, count, endless)


def _length(data: Any) -> int | None:
    """None if it has none. Loaders over iterable data sets have the method, but raise."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
