"""The layout of a CSV or TSV file, of samples or of labels: its header, its rows and which columns hold values."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.classes import Classes
from quantkit.data.label_values import NO_VALUE, is_missing
from quantkit.data.listing import kind_of
from quantkit.data.numerals import decimal_mark, is_dressed_number, is_number, number
from quantkit.data.options import Samples
from quantkit.data.text import Row, delimiter_of, plain, rows_of
from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array

TOP_ROWS = 100
"""How many rows the layout is judged by: enough to outnumber titles and notes, and few enough to hold in memory."""
LABEL_HEADS = ("label", "labels", "class", "target", "category", "y")
"""The usual names of a column of labels. The last may also be a coordinate."""
_MISSING = NO_VALUE | {"inf", "-inf"}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?[AV]|#{3,}")


@dataclass(frozen=True)
class Table:
    """A file of rows, which is read anew each time so that it may be larger than memory."""

    path: Path
    delimiter: str
    header: list[str]
    width: int
    first_line: int
    valued: list[int]
    """The columns that hold values rather than free text."""
    decimal: str | None = None
    """The decimal mark, or None if the file leaves it unclear."""

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        """The rows of data, all of one width. `columns` are those that will be read as values."""
        for line, cells in rows_of(self.path, self.delimiter):
            if line < self.first_line or cells == self.header or _is_comment(cells, columns):
                continue
            if len(cells) > self.width:
                raise QuantkitError(
                    f"Line {line} of {self.path} has {len(cells)} cells, and the others have {self.width}. "
                    "Correct that line, or quote a cell that has a comma."
                )
            yield line, cells + [""] * (self.width - len(cells))

    def name(self, column: int) -> str:
        """What messages call a column: its heading, or else its number from 1."""
        return self.header[column] if column < len(self.header) and self.header[column] else str(column + 1)

    def column(self, wanted: str | int) -> int:
        """A column, from 0, given by its name or by its number from 1 (or from the end)."""
        names = list(map(plain, self.header))
        if isinstance(wanted, str) and names.count(plain(wanted)) == 1:
            return names.index(plain(wanted))
        if str(wanted).removeprefix("-").isdecimal() and 1 <= abs(int(wanted)) <= self.width:
            return int(wanted) - 1 if int(wanted) > 0 else self.width + int(wanted)
        raise QuantkitError(
            f"{self.path} has {'more than one' if plain(str(wanted)) in names else 'no'} column {wanted}. Its columns "
            f"are {listed(map(self.name, range(self.width)))}. Give a name, a number from 1, or -1 for the last."
        )

    def number(self, line: int, column: int, cell: str) -> float:
        """The value of a cell that has to hold a number."""
        if (value := number(cell, self.decimal or ".")) is None:
            problem = f"Write a number there, like 1{self.decimal or '.'}5, or remove the line"
        elif self.decimal is None and "," in cell:
            problem = "Its comma may mark decimals or thousands: give --decimal ',' or --decimal '.'"
        else:
            return value
        found = repr(cell) if cell else "nothing"
        raise QuantkitError(f"Line {line} of {self.path} has {found} in the column {self.name(column)}. {problem}.")

    def numbers(self, line: int, cells: list[str], columns: Sequence[int]) -> Array:
        """The values of these columns in one row."""
        if self.decimal == ".":
            with suppress(ValueError):  # Plain numbers are by far the most common, and ten times as quick.
                values = np.array([float(cells[column]) for column in columns])
                if np.isfinite(values).all():
                    return values
        return np.array([self.number(line, column, cells[column]) for column in columns])

    def labels(self, column: int, cells: list[tuple[int, str]], classes: Classes) -> list[Any]:
        """A column's cells, each given with its line, as labels of one type: names, whole numbers or real ones.

        A label that is missing is NaN.
        """
        given = [(line, cell) for line, cell in cells if not is_missing(cell, classes)]
        if not given:
            raise QuantkitError(f"The column {self.name(column)} of {self.path} has no labels. Fill it in.")
        labels: list[Any] = [cell for _, cell in given]
        words = [cell for cell in labels if not is_number(cell)]
        if 2 * len(words) < len(given) and not any(map(classes.knows, set(words))):
            numbers = [self.number(line, column, cell) for line, cell in given]
            labels = list(map(int, numbers)) if all(value.is_integer() for value in numbers) else numbers
            if classes.by_number:
                labels = self._as_names(labels, classes)
        by_line = dict(zip((line for line, _ in given), labels, strict=True))
        return [by_line.get(line, np.nan) for line, _ in cells]

    def _as_names(self, numbers: list[Any], classes: Classes) -> list[Any]:
        """Where class names are numbers, a column of numbers holds those names, unless more of it fits the indices."""
        as_names = sum(value in classes.by_number for value in numbers)
        if as_names < sum(value in classes.names for value in numbers) or 2 * as_names <= len(numbers):
            return [classes.names.get(value, value) for value in numbers]
        if strays := [value for value in numbers if value not in classes.by_number]:
            raise QuantkitError(
                f"{self.path} has the class {strays[0]}, which is not among the class names. Correct it, or give "
                "other --class-names."
            )
        return [classes.names[classes.by_number[value]] for value in numbers]


def read_table(path: Path, options: Samples, is_value: Callable[[str], bool] = is_number, spaces: bool = True) -> Table:
    """Most rows have their values in the same columns. The data starts at the first such row, below the header."""
    delimiter = delimiter_of(path, spaces)
    top = list(itertools.islice(rows_of(path, delimiter), TOP_ROWS))
    body = [cells for _, cells in top if not _is_comment(cells, valued=())]
    patterns = Counter(tuple(is_value(cell) or cell.lower() in _MISSING for cell in cells) for cells in body)
    pattern = max(patterns, key=lambda one: (any(one), patterns[one], sum(one), len(one)), default=())
    valued = [column for column, has_value in enumerate(pattern) if has_value]
    asked = {plain(name) for name in options.named_columns if isinstance(name, str) and not is_number(name)}
    if not valued:  # Among rows of words, only its name can mark the header.
        asked.update(LABEL_HEADS[:-1])

    def is_data(cells: list[str]) -> bool:
        """A row with a stray word among its values is data, so that the word is reported."""
        own = [cells[column] for column in valued if column < len(cells)]
        words = sum(_is_word(cell) and not is_value(cell) for cell in own)
        length = len(own) + (options.label_column is not None)  # The label may be missing from its end.
        fits = not valued or (sum(map(is_value, own)) > words and 2 * length > len(valued))
        return fits and not _is_comment(cells, valued) and asked.isdisjoint(map(plain, cells))

    if (start := next((n for n, (_, cells) in enumerate(top) if is_data(cells)), None)) is None:
        raise no_rows(path)
    header = _header_among(top[:start], len(pattern), asked)
    first_line, first = top[start]
    if not header and (_is_pandas_header(first, top[start + 1 :]) if options.header is None else options.header):
        header = first
        first_line += 1
    # The last columns may be mostly empty.
    as_wide = not asked.isdisjoint(map(plain, header)) or any(len(cells) == len(header) for _, cells in top[start:])
    width = len(header) if header and as_wide else len(pattern)
    table = Table(path, delimiter, header[:width], width, first_line, valued)
    values = (cells[column] for _, cells in table.rows(valued) for column in valued)
    return replace(table, decimal=options.decimal or decimal_mark(values, delimiter))


def _is_word(cell: str) -> bool:
    """Whether it could be part of a header. 400nm could, but (1.2) or 10% is a value that is written wrongly."""
    is_amount = is_dressed_number(cell) and not any(map(str.isalpha, cell))
    return bool(cell) and cell.lower() not in _MISSING and not is_amount


def dressed_columns(table: Table, columns: Iterable[int]) -> dict[int, str]:
    """Those of the columns that hold numbers with signs, units or brackets, each with such a cell."""
    top = [cells for _, cells in itertools.islice(table.rows(table.valued), TOP_ROWS)]
    found = {}
    for column in columns:
        dressed = [cells[column] for cells in top if is_dressed_number(cells[column])]
        if dressed and 2 * (len(dressed) + sum(is_number(cells[column]) for cells in top)) >= len(top):
            found[column] = dressed[0]
    return found


def no_rows(path: Path) -> QuantkitError:
    """The error for a file that is empty, or holds only a header or words."""
    return QuantkitError(f"{path} has no rows of numbers. Give a CSV or TSV file with one sample on each row.")


def _header_among(above: list[Row], width: int, asked: set[str]) -> list[str]:
    """The row that has a name which the user asked for, or else the fullest one that is wide enough."""

    def merit(cells: list[str]) -> tuple[bool, bool, int]:
        return not asked.isdisjoint(map(plain, cells)), len(cells) == width, sum(map(bool, cells))

    # numpy.savetxt writes its header as a comment.
    rows = [cells[1:] if cells[0] == "#" and len(cells) > width else cells for _, cells in above]
    return max(([cells[0].lstrip("# "), *cells[1:]] for cells in rows if len(cells) >= width), key=merit, default=[])


def _is_comment(cells: list[str], valued: Sequence[int]) -> bool:
    """Whether a row starts with a # that is neither a spreadsheet's error nor part of an id, as in #17."""
    if not cells[0].startswith("#") or _SPREADSHEET_ERROR.fullmatch(cells[0]):
        return False
    is_id = 0 not in valued and cells[0][1:2].isalnum() and any(map(is_number, cells[1:]))
    return not is_id and not (kind_of(cells[0]) and " " not in cells[0])


def _is_pandas_header(first: list[str], below: list[Row]) -> bool:
    """Whether a row is 0, 1, 2 and so on, as pandas heads unnamed columns, above rows that cannot be like it."""
    counted = list(filter(is_number, first))
    if len(counted) < (3 if first[0] else 1) or counted != [str(column) for column in range(len(counted))]:
        return False
    values = [cell.removeprefix("-") for _, cells in below for cell in cells if is_number(cell)]
    if counted != first or not all(map(str.isdecimal, values)):
        return True
    return max(map(float, values), default=len(first)) < len(first) - 1
