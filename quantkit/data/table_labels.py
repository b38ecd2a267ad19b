"""Labels in a table: beside file names, or one row for each sample."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.class_lookup import Classes
from quantkit.data.file_labels import FileLabels, stem_of
from quantkit.data.label_values import is_missing
from quantkit.data.listing import File, kind_of
from quantkit.data.names import folded
from quantkit.data.numerals import is_number
from quantkit.data.reading import Reading
from quantkit.data.tables import LABEL_HEADINGS, Row, Table, delimiter_of, read_table, rows_of
from quantkit.errors import QuantkitError, listed
from quantkit.files import check_decoded, lines_of
from quantkit.kernels import Array


def read_file_labels(path: Path, files: Sequence[File], reading: Reading) -> FileLabels | None:
    """The labels of a table that names files. None if it has a single column, which can only go by position."""
    delimiter = delimiter_of(path)
    rows = [cells for _, cells in rows_of(path, delimiter) if len(cells) > 1]
    stems = {stem_of(file.name) for file in files}
    if (file_column := _file_column(rows, stems)) is None:
        if delimiter in "\t " and not any(kind_of(cells[0]) for cells in rows):
            return None
        raise QuantkitError(f"{path} names none of the sample files, such as {files[0].name}. Give its own labels.")
    classes = reading.classes()

    def is_value(cell: str) -> bool:
        return bool(kind_of(cell)) or is_number(cell) or stem_of(cell) in stems

    table = read_table(path, delimiter, reading.options.for_labels(), is_value)
    named = []
    for line, cells in table.rows([0]):
        check_decoded(cells[file_column], path)
        if is_value(cells[file_column]):
            named.append((line, cells))
    column = _label_column(table, named, reading, beside=file_column)
    labelled = [(line, cells) for line, cells in named if not is_missing(cells[column], classes)]
    labels = column_labels(table, column, [(line, cells[column]) for line, cells in labelled], classes)
    return FileLabels(zip((cells[file_column] for _, cells in labelled), labels, strict=True), str(path))


def _file_column(rows: list[list[str]], stems: set[str]) -> int | None:
    """The column that names the most files. One with suffixes wins, since a label such as 7 may match 7.jpg."""

    def rank(column: int) -> tuple[bool, int]:
        cells = [row[column] for row in rows if column < len(row)]
        return any(map(kind_of, cells[len(cells) // 2 :])), len(stems.intersection(map(stem_of, cells)))

    best = max(range(max(map(len, rows), default=0)), key=rank, default=None)
    return best if best is not None and rank(best)[1] else None


def _label_column(table: Table, rows: list[Row], reading: Reading, beside: int | None) -> int:
    """The column that was asked for, or the one with a usual heading, or else the only one that is left."""
    if reading.options.label_column is not None:
        return table.column(reading.options.label_column)
    # Without a column of files, y may be a coordinate.
    headings = LABEL_HEADINGS if beside is None else (*LABEL_HEADINGS, "y")
    filled = [n for n in range(table.width) if 2 * sum(bool(cells[n]) for _, cells in rows) >= len(rows)]
    others = [n for n in filled if n != beside and (not table.header or table.header[n])]
    candidates = [n for n in range(table.width) if n != beside and folded(table.name(n)) in headings] or others
    if len(candidates) != 1:
        names = listed(map(table.name, others)) or "none"
        raise QuantkitError(f"Which column of {table.path} holds the labels ({names})? Give --label-column.")
    return candidates[0]


def labels_in_order(path: Path, reading: Reading, count: int | None) -> list[Any]:
    """One label on each row: a number, a name, or several numbers. `count` is the number of samples, if known."""
    classes = reading.classes()
    delimiter = delimiter_of(path).replace(" ", "\t")  # A class name may hold spaces.
    is_list = all(len(cells) == 1 for _, cells in rows_of(path, delimiter))

    def is_value(cell: str) -> bool:
        """The header of a table of one-hot rows is made of class names, so only in a list do they count as values."""
        return is_number(cell) or (is_list and classes.knows(cell))

    table = read_table(path, delimiter, reading.options.for_labels(), is_value)
    rows = list(table.rows(table.value_columns))
    if count and len(rows) < count:
        rows = _with_empty_rows(table, dict(rows), count, classes) or rows
    is_named = reading.options.label_column is not None or any(folded(name) in LABEL_HEADINGS for name in table.header)
    has_row_numbers = table.width == 2 and table.header[:1] == [""]
    if len(table.value_columns) == table.width > 1 and not is_named and not has_row_numbers:
        return [_numbers(table, line, cells, classes) for line, cells in rows]
    column = _label_column(table, rows, reading, beside=None)
    return column_labels(table, column, [(line, cells[column]) for line, cells in rows], classes)


def column_labels(table: Table, column: int, cells: list[tuple[int, str]], classes: Classes) -> list[Any]:
    """A column's cells, each given with its line, as labels of one type: names, whole numbers or real ones.

    A label that is missing is NaN.
    """
    given = {line: cell for line, cell in cells if not is_missing(cell, classes)}
    if not given:
        raise QuantkitError(f"The column {table.name(column)} of {table.path} has no labels. Fill it in.")
    labels: list[Any] = list(given.values())
    words = [cell for cell in labels if not is_number(cell)]
    for word in words:
        check_decoded(word, table.path)
    if 2 * len(words) < len(given) and not any(map(classes.knows, set(words))):
        numbers = [table.number(line, column, cell) for line, cell in given.items()]
        labels = list(map(int, numbers)) if all(value.is_integer() for value in numbers) else numbers
        if classes.by_number:
            labels = _as_names(labels, classes, table.path)
    by_line = dict(zip(given, labels, strict=True))
    return [by_line.get(line, np.nan) for line, _ in cells]


def _as_names(numbers: list[Any], classes: Classes, path: Path) -> list[Any]:
    """Where class names are numbers, a column of numbers holds those names, unless more of it fits the indices."""
    as_names = sum(value in classes.by_number for value in numbers)
    if as_names < sum(value in classes.names for value in numbers) or 2 * as_names <= len(numbers):
        return [classes.names.get(value, value) for value in numbers]
    if strays := [value for value in numbers if value not in classes.by_number]:
        raise QuantkitError(
            f"{path} has the class {strays[0]}, which is not among the class names. Correct it, or give other "
            "--class-names."
        )
    return [classes.names[classes.by_number[value]] for value in numbers]


def _numbers(table: Table, line: int, cells: list[str], classes: Classes) -> Array:
    """A row of several values, with NaN for those that are missing."""
    values = np.full(len(cells), np.nan)
    given = [column for column, cell in enumerate(cells) if not is_missing(cell, classes)]
    values[given] = table.numbers(line, cells, given)
    return values


def _with_empty_rows(table: Table, rows: dict[int, list[str]], count: int, classes: Classes) -> list[Row]:
    """The rows, with an empty one for each line between them that holds no label. Empty unless that makes `count`.

    An empty line is otherwise mere spacing. At the end of the file it always is, since editors add those.
    """
    has_header = not all(is_missing(cell, classes) for cell in table.header)
    last = max(line for line, text in enumerate(lines_of(table.path, errors="replace"), 1) if text.strip())
    lines = range(1 + has_header, last + 1)
    skipped = [cells for line, cells in rows_of(table.path, table.delimiter) if line in lines and line not in rows]
    # A row that was skipped may still have its id, but a title or a comment is no sample's row.
    has_words = any(not is_number(cell) and not is_missing(cell, classes) for cells in skipped for cell in cells)
    if len(lines) != count or has_words:
        return []
    return [(line, rows.get(line, [""] * table.width)) for line in lines]
