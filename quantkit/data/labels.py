"""Finds each sample's label: by position, by file name, or by the folder that it is in."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data import arrays
from quantkit.data.class_folders import labels_by_folder
from quantkit.data.file_labels import FileLabels
from quantkit.data.listing import File, kind_of
from quantkit.data.reading import Reading
from quantkit.data.records import LABELS, Record, Records, RecordStream
from quantkit.data.table_labels import labels_in_order, read_file_labels
from quantkit.data.transcripts import transcripts_by_file, transcripts_in_order
from quantkit.errors import QuantkitError, listed

_ARRAY_SUFFIXES = (".npy", ".npz")


def label_path(reading: Reading) -> Path | None:
    """The file or folder of labels, or None if there are none or they are Python objects."""
    labels = reading.options.labels
    if not isinstance(labels, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(labels))
    if not os.path.isfile(path) and not os.path.isdir(path):
        raise QuantkitError(f"The labels {path} are not a file or a folder. Check the path.")
    return path


def annotation_path(reading: Reading) -> Path | None:
    """The labels, if they are boxes or masks: a COCO file, or a folder with a file for each photo."""
    path = label_path(reading)
    return path if path and (path.is_dir() or path.suffix.lower() == ".json") else None


def _by_position(reading: Reading, samples: int | None) -> tuple[Any, int]:
    """Something to index by sample, and its length. `samples` is how many there are, if that is known."""
    labels = reading.options.labels
    path = label_path(reading)
    if annotation_path(reading):
        raise QuantkitError(
            f"Boxes and masks, as in {path}, are matched to photo files by name. Give the photos as --data, or give "
            "a CSV or .npy file of labels."
        )
    if path is None:
        labels = labels if isinstance(labels, list | tuple | np.ma.MaskedArray) else arrays.as_array(labels, "labels")
    elif path.suffix.lower() == ".npy":
        labels = arrays.open_npy(path, reading.files)
    elif path.suffix.lower() == ".npz":
        named = arrays.open_npz(path, reading.files)
        if LABELS not in named and len(named) != 1:
            raise QuantkitError(f"{path} holds {listed(named)}. Name the array of labels '{LABELS}'.")
        labels = named.get(LABELS, next(iter(named.values())))
    elif reading.transcribed:
        labels = transcripts_in_order(path, reading.options.label_column)
    else:
        labels = labels_in_order(path, reading, samples)
    shape = getattr(labels, "shape", None)
    if shape == ():
        raise QuantkitError("The labels are a single value. Give one for each sample.")
    return labels, len(labels) if shape is None else shape[0]


def _mismatch(labels: int, samples: object) -> QuantkitError:
    return QuantkitError(f"There are {labels} labels for {samples} samples. Give one for each, in the same order.")


def with_labels(records: Records | RecordStream, reading: Reading) -> Records | RecordStream:
    """Labels by position, for records that are not files."""
    if reading.options.labels is None or (annotation_path(reading) and not reading.annotated):
        return records
    labels, count = _by_position(reading, records.count)
    if records.count not in (None, count):
        raise _mismatch(count, records.count)
    if isinstance(records, Records):
        return replace(records, read=lambda row: replace(records.read(row), label=labels[row]))

    def labelled() -> Iterator[Record]:
        row = -1
        for row, record in enumerate(records.records):
            if row == count:
                raise _mismatch(count, "more")
            yield replace(record, label=labels[row])
        if row + 1 < count:
            raise _mismatch(count, row + 1)

    return replace(records, records=labelled())


def labels_of_files(files: Sequence[File], reading: Reading) -> Callable[[int], Any]:
    """A function from a file's position to its label, which is None if a table does not give it one."""
    if reading.options.labels is None and reading.transcribed:
        return lambda row: None  # Such folders are named after speakers or chapters.
    if reading.options.labels is None:
        return labels_by_folder(files, reading).__getitem__
    if annotation_path(reading) and (kind_of(files[0].name) == "photos" or not reading.annotated):
        return lambda row: None
    table = _by_file_name(files, reading)
    if table is None:
        in_order, count = _by_position(reading, len(files))
        if count != len(files):
            raise _mismatch(count, len(files))
        return in_order.__getitem__
    found = table.find_all(files)
    if all(label is None for label in found):
        raise QuantkitError(f"No sample file has a label in {table.source}, not even {files[0].name}. Add them there.")
    return found.__getitem__


def _by_file_name(files: Sequence[File], reading: Reading) -> FileLabels | None:
    """The labels, if they are a dict by file name or a table that names the files."""
    if isinstance(reading.options.labels, Mapping):
        return FileLabels(reading.options.labels.items(), "the labels")
    path = label_path(reading)
    if path is None or path.suffix.lower() in _ARRAY_SUFFIXES or annotation_path(reading):
        return None
    if reading.transcribed:
        return transcripts_by_file(path, files, reading.options.label_column)
    return read_file_labels(path, files, reading)
