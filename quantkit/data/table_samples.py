"""Samples from the rows of a table."""

import itertools
import logging
import math
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.input_order import supplied
from quantkit.data.numerals import is_number
from quantkit.data.reading import Reading
from quantkit.data.records import Record, Records
from quantkit.data.table_labels import column_labels
from quantkit.data.tables import TOP_ROWS, Table, delimiter_of, no_rows, read_table
from quantkit.errors import Kind, QuantkitError, concerning, listed, writing_scratch
from quantkit.kernels import Array
from quantkit.runtime.program import Port

_log = logging.getLogger(__name__)
_Shaper = Callable[[Array], Any]
"""Makes a record's value from the rows of one sample."""
TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE)
# With fewer rows than this to compare with, an ordinary row too often stands out or adds up by chance.
_MIN_ROWS = 4
# A first row stands out if it lies this many times the others' range from their median, in every column.
_MIN_HEADER_DISTANCE = 2
# A longer run of rows with such a word is a category, as in a table that is sorted by rating.
_MAX_TOTALS = 3
# Spreadsheets round a total as they do its terms, so the two agree only to about this share.
_SUM_TOLERANCE = 1e-4


def read_rows(path: Path, reading: Reading) -> Records:
    """A record for each row, or for each window of rows if the input has a time axis."""
    # With a file of labels, the label column is that file's.
    options = reading.options if reading.options.labels is None else replace(reading.options, label_column=None)
    table = read_table(path, delimiter_of(path), options)
    if not table.value_columns:  # The error names any columns whose cells are nearly numbers.
        table = read_table(path, table.delimiter, options, lambda cell: any(map(str.isdigit, cell)))
        raise _misfit(table, [], table.value_columns, reading.port) if table.value_columns else no_rows(path)
    label_column = None if options.label_column is None else table.column(options.label_column)
    columns, window, shaper = _layout(table, label_column, reading)
    _log.info("%s: reading the columns %s from line %d.", path.name, listed(map(table.name, columns)), table.first_line)
    values, labels = _values_of(table, columns, label_column, reading)
    count, left = divmod(len(values), window)
    if not count:
        raise QuantkitError(f"{path} has {left} rows, but one sample takes {window}. Give a longer recording.")
    if left:
        text = f"The last {left} row(s) do not fill a window of {window} and were left out." + concerning([path.name])
        reading.warn(Kind.LEFT_OUT, text)
    if not table.header and options.header is None and looks_like_header(values[:TOP_ROWS]):
        reading.warn(
            Kind.SAMPLES,
            "The table's first row was used as a sample, but looks like a header. Give --header to leave it out, or "
            f"--no-header if it is a sample.{concerning([path.name])}",
        )

    def read(sample: int) -> Record:
        start = sample * window
        end = start + window
        name = f"{path.name} row {start + 1}" + (f" to {end}" if window > 1 else "")
        return Record(shaper(np.array(values[start:end])), labels[end - 1] if labels else None, name)

    return Records(count, read)


def _values_of(table: Table, columns: list[int], label_column: int | None, reading: Reading) -> tuple[Array, list[Any]]:
    """The values and the labels. Every row is checked now, and waits on disk so that memory sets no limit."""
    spill = reading.files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    unused_columns = set(range(table.width)) - {*columns, label_column}
    labels: list[tuple[int, str]] = []
    named_totals: list[int] = []
    with writing_scratch():
        for row, (line, cells) in enumerate(table.rows(columns)):
            spill.write(table.numbers(line, cells, columns).tobytes())
            if any(TOTAL.fullmatch(cells[column]) for column in unused_columns):
                named_totals.append(row)
            if label_column is not None:
                labels.append((line, cells[label_column]))
        spill.flush()
    if not spill.tell():
        raise no_rows(table.path)
    values = np.memmap(spill, np.float64, "r").reshape(-1, len(columns))
    if totals := closing_totals(values, named_totals):
        text = f"The last {totals} row(s) are totals of the others, and were left out." + concerning([table.path.name])
        reading.warn(Kind.LEFT_OUT, text)
        values = values[:-totals]
    if label_column is None:
        return values, []
    return values, column_labels(table, label_column, labels[: len(values)], reading.classes())


def _layout(table: Table, label_column: int | None, reading: Reading) -> tuple[list[int], int, _Shaper]:
    """The columns to read, how many rows make a sample, and how."""
    options = reading.options
    names = [reading.entry.inputs[position].name for position in supplied(reading.entry)]
    if reading.input is None and len(names) > 1 and set(names) <= set(table.header):
        return list(map(table.header.index, names)), 1, lambda rows: dict(zip(names, rows[0], strict=True))
    text_columns: list[int] = []
    if options.columns is not None:
        columns = list(map(table.column, options.columns))
    else:
        unwanted = {label_column, *map(table.column, options.drop_columns or ())}
        if table.header and not table.header[0]:
            unwanted.add(0)  # The row numbers that pandas and R write.
        columns = [column for column in table.value_columns if column not in unwanted]
        others = [column for column in range(table.width) if column not in unwanted and column not in columns]
        text_columns = [column for column in others if not table.header or table.header[column]]
    port = reading.port
    fit = _fit(len(columns), port)
    # Where whole rows would fill the input, their numbers alone may make a window of several rows by chance.
    if fit is None or (fit[0] > 1 and len(columns) + len(text_columns) == math.prod(port.shape)):
        raise _misfit(table, columns, text_columns, port)
    if text_columns:
        where = concerning([f"{table.name(column)} in {table.path.name}" for column in text_columns])
        reading.warn(Kind.LEFT_OUT, f"{len(text_columns)} column(s) hold no plain numbers and were left out.{where}")
    return columns, *fit


def _misfit(table: Table, columns: list[int], text_columns: list[int], port: Port) -> QuantkitError:
    """The error quotes a cell of each column of text. That may be a number with a unit: 10% could mean 10 or 0.1."""
    found = f"{len(columns)} column(s) of numbers ({listed(map(table.name, columns)) or 'none'})"
    remedy = "Choose its columns with --columns or --drop-columns, and name a column of labels with --label-column."
    if text_columns:
        found += f" and {len(text_columns)} of text ({listed(_example(table, column) for column in text_columns)})"
        remedy += " Write numbers without units or brackets, such as 0.1 or -1.2."
    return QuantkitError(
        f"{table.path} has {found}, but the input {port.name} takes {list(port.shape_signature)}. {remedy}"
    )


def _example(table: Table, column: int) -> str:
    """A column's name with its first cell that is no number."""
    cells = (row[column] for _, row in table.rows(table.value_columns))
    return f"{table.name(column)} has {next(itertools.filterfalse(is_number, cells), '')!r}"


def _fit(count: int, port: Port) -> tuple[int, _Shaper] | None:
    """How many rows of `count` values fill the input, and how. None if they cannot."""
    sizes = [size for size in port.shape if size != 1]
    if count == math.prod(sizes):  # A row is a whole sample.
        return 1, lambda rows: rows.reshape(port.shape)
    if sizes[1:] == [count] or (count == 1 and len(sizes) == 1):  # A row is a time step.
        return sizes[0], lambda rows: rows.reshape(port.shape)
    if len(sizes) == 2 and count == sizes[0]:  # The same, with time as the last axis.
        return sizes[1], lambda rows: rows.T.reshape(port.shape)
    if len(port.shape) > 2 and count == math.prod(port.shape[1:]):  # A row is one of a fixed batch.
        return port.shape[0], lambda rows: rows.reshape(port.shape)
    free = port.shape_signature[1:] or port.shape_signature
    if count and free.count(-1) == 1 and count % math.prod(size for size in free if size != -1) == 0:
        return 1, lambda rows: rows.reshape(free)
    return None


def closing_totals(values: Array, named_totals: list[int]) -> int:
    """How many of the last rows are totals: the only rows that are so named, or one that adds up the others."""
    if 0 < len(named_totals) <= _MAX_TOTALS and named_totals[0] == len(values) - len(named_totals) > 0:
        return len(named_totals)
    last = values[-1]
    adds_up = np.count_nonzero(last) > 1 and np.allclose(last, values[:-1].sum(axis=0), rtol=_SUM_TOLERANCE, atol=0)
    return int(len(values) > _MIN_ROWS and adds_up)


def looks_like_header(top: Array) -> bool:
    """Whether the first of these rows is unlike the rest in the way that years, wavelengths or channel numbers are."""
    first, below = top[0], top[1:]
    if len(below) >= _MIN_ROWS:
        distances = np.abs(first - np.median(below, axis=0))
        if (distances > _MIN_HEADER_DISTANCE * np.ptp(below, axis=0)).all():
            return True
    steps = np.diff(top, axis=1)
    is_even = [row.size > 1 and row[0] > 0 and np.allclose(row, row[0]) for row in steps]
    counts_from_zero = np.array_equal(first, np.arange(len(first)))
    return bool(is_even[0] and (counts_from_zero or not any(is_even[1:])))
