"""Samples from the rows of a table."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.calibration.data.arrays import StoredArray
from quantkit.calibration.data.binding import supplied
from quantkit.calibration.data.reading import Reading
from quantkit.calibration.data.records import Record, Records
from quantkit.calibration.data.tables import Table, counts_columns, read_table
from quantkit.calibration.data.text import column_number
from quantkit.calibration.runtime.program import Port
from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array

_Shaper = Callable[[Array], Any]
"""Makes a record's value from the rows of one sample."""


def read_rows(path: Path, reading: Reading) -> Records:
    options = reading.options
    # With a file of labels, the label column is that file's.
    wanted = options.label_column if options.labels is None else None
    table = read_table(path, wanted)
    if not table.header and counts_columns(next(table.rows())[1]):
        reading.warn(
            f"The first row of {path.name}, 0, 1, 2 and so on, was used as a sample. Remove it if it is a header."
        )
    label_column = None if wanted is None else column_number(wanted, table.header, table.width, path)
    columns, window, shaper = _layout(table, label_column, reading)
    values, labels = _parsed(table, columns, label_column, reading)
    if left := values.shape[0] % window:
        if left == values.shape[0]:
            raise QuantkitError(f"{path} has {left} rows, but one sample takes {window}. Give a longer recording.")
        reading.warn(f"The last {left} row(s) of {path.name} do not fill a window of {window} and were left out.")

    def read(sample: int) -> Record:
        rows = range(sample * window, (sample + 1) * window)
        name = f"{path.name} row {rows[0] + 1}" + (f" to {rows[-1] + 1}" if window > 1 else "")
        return Record(shaper(np.stack([values[row] for row in rows])), labels[rows[-1]] if labels else None, name)

    return Records(values.shape[0] // window, read)


def _parsed(
    table: Table, columns: list[int], label_column: int | None, reading: Reading
) -> tuple[StoredArray, list[Any]]:
    """Every row is checked now, and waits on disk so that the table may be larger than memory."""
    spill = reading.files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    labels: list[Any] = []
    count = 0
    try:
        for row in table.rows():
            spill.write(table.numbers(row, columns).tobytes())
            count += 1
            if label_column in table.numeric:
                labels.append(float(table.numbers(row, [label_column])[0]))
            elif label_column is not None:
                if not row[1][label_column]:
                    raise QuantkitError(f"Line {row[0]} of {table.path} has no label. Add it, or remove the line.")
                labels.append(row[1][label_column])
        spill.seek(0)
    except OSError as error:
        raise QuantkitError(f"Cannot write to the temporary folder: {error.strerror}. Free some space.") from error
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        labels = list(map(int, labels))
    return StoredArray(spill, (count, len(columns)), np.dtype(np.float64), str(table.path)), labels


def _layout(table: Table, label_column: int | None, reading: Reading) -> tuple[list[int], int, _Shaper]:
    """The columns to read, how many rows make a sample, and how."""
    names = [reading.entry.inputs[position].name for position in supplied(reading.entry)]
    if reading.input is None and len(names) > 1 and set(names) <= set(table.header):
        return list(map(table.header.index, names)), 1, lambda rows: dict(zip(names, rows[0], strict=True))
    columns = [column for column in table.numeric if column != label_column]
    if table.header and not table.header[0] and columns[:1] == [0]:
        columns.pop(0)  # The row numbers that pandas and R write.
    port = reading.port
    if (fit := _fit(len(columns), port)) is None:
        raise QuantkitError(
            f"{table.path} has {len(columns)} column(s) of numbers ({listed(map(table.name, columns))}), but the "
            f"input {port.name} takes {list(port.shape_signature)}. Keep one column for each value, and name a "
            "column of labels with --label-column."
        )
    words = [column for column in range(table.width) if column not in table.numeric and column != label_column]
    if named := [table.name(column) for column in words if not table.header or table.header[column]]:
        reading.warn(f"The column(s) {listed(named)} of {table.path.name} hold no numbers and were left out.")
    return columns, *fit


def _fit(count: int, port: Port) -> tuple[int, _Shaper] | None:
    """A row is a whole sample, or one time step of it."""
    sizes = [size for size in port.shape if size != 1]
    if count == math.prod(sizes):
        return 1, lambda rows: rows.reshape(port.shape)
    if len(sizes) == 2 and count in sizes:
        if count == sizes[1]:
            return sizes[0], lambda rows: rows.reshape(port.shape)
        return sizes[1], lambda rows: rows.T.reshape(port.shape)
    if count == 1 and len(sizes) == 1:
        return sizes[0], lambda rows: rows.reshape(port.shape)
    if len(port.shape) > 2 and count == math.prod(port.shape[1:]):
        return port.shape[0], lambda rows: rows.reshape(port.shape)
    free = port.shape_signature[1:] or port.shape_signature
    if count and free.count(-1) == 1 and count % math.prod(size for size in free if size != -1) == 0:
        return 1, lambda rows: rows.reshape(free)
    return None
