"""CSV and TSV files, of samples or of labels: their rows, their header, and which columns hold values."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit.data.listing import kind_of
from quantkit.data.names import folded
from quantkit.data.numerals import NO_VALUE, decimal_mark, is_number, number
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError, listed
from quantkit.files import check_decoded, lines_of
from quantkit.kernels import Array

Row = tuple[int, list[str]]
"""A line number and its cells."""
TOP_ROWS = 100
"""How many rows the layout is judged by: enough to outnumber titles and notes, and few enough to hold in memory."""
LABEL_HEADINGS = ("label", "labels", "class", "target", "category")
# Each may occur inside the cells of a table that an earlier one separates, as a decimal comma does.
_DELIMITERS = "\t|;, "
_QUOTED = re.compile(r'"[^"]*"')
# An empty line or a comment. A line such as #17,0.5 may be a row with an id.
_NO_CELLS = re.compile(r"\s*|#(?!\S*[\t|;,]).*\s*")
_NOT_FINITE = NO_VALUE | {"inf", "-inf"}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?[AV]|#{3,}")


def delimiter_of(path: Path) -> str:
    """The first delimiter that most rows hold. Titles may hold others, so only the lower half of the top counts."""
    lines = (line for line in lines_of(path, errors="replace") if not _NO_CELLS.fullmatch(line))
    top = [_QUOTED.sub("", line) for line in itertools.islice(lines, TOP_ROWS)]
    rows = top[len(top) // 2 :]
    return next((mark for mark in _DELIMITERS if 2 * sum(mark in row for row in rows) > len(rows)), " ")


def rows_of(path: Path, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without their empty last cells."""
    reader = csv.reader(lines_of(path, errors="replace"), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise QuantkitError(f"Cannot read {path} as a table: {error}. Save it as CSV, and check its quotes.") from error


@dataclass(frozen=True)
class Table:
    """A file of rows, which is read anew each time so that it may be larger than memory."""

    path: Path
    delimiter: str
    header: list[str]
    width: int
    first_line: int
    value_columns: list[int]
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
        names = list(map(folded, self.header))
        matches = names.count(folded(str(wanted)))
        if isinstance(wanted, str) and matches == 1:
            return names.index(folded(wanted))
        if str(wanted).removeprefix("-").isdecimal() and 1 <= abs(int(wanted)) <= self.width:
            return int(wanted) - 1 if int(wanted) > 0 else self.width + int(wanted)
        if not str(wanted).isascii():
            check_decoded(listed(self.header, self.width), self.path)
        raise QuantkitError(
            f"{self.path} has {'more than one' if matches else 'no'} column {wanted}. Its columns "
            f"are {listed(map(self.name, range(self.width)))}. Give a name, a number from 1, or -1 for the last."
        )

    def number(self, line: int, column: int, cell: str) -> float:
        """The value of a cell that has to hold a number."""
        if (value := number(cell, self.decimal or ".")) is None:
            check_decoded(cell, self.path)
            problem = f"Write a number there, like 1{self.decimal or '.'}5, or remove the line"
        elif self.decimal is None and "," in cell:
            problem = "Its comma may mark decimals or thousands: give --decimal ',' or --decimal '.'"
        else:
            return value
        found = repr(cell) if cell else "nothing"
        raise QuantkitError(f"Line {line} of {self.path} has {found} in the column {self.name(column)}. {problem}.")

    def numbers(self, line: int, cells: list[str], columns: Sequence[int]) -> Array:
        if self.decimal == ".":
            with suppress(ValueError):  # Plain numbers are by far the most common, and ten times as quick.
                values = np.array([float(cells[column]) for column in columns])
                if np.isfinite(values).all():
                    return values
        return np.array([self.number(line, column, cells[column]) for column in columns])


def read_table(path: Path, delimiter: str, options: Samples, is_value: Callable[[str], bool] = is_number) -> Table:
    """Most rows have their values in the same columns. The data starts at the first such row, below the header."""
    top = list(itertools.islice(rows_of(path, delimiter), TOP_ROWS))
    pattern = _usual_pattern(top, is_value)
    value_columns = [column for column, has_value in enumerate(pattern) if has_value]
    headings = {folded(name) for name in options.named_columns if isinstance(name, str) and not is_number(name)}
    if not value_columns:  # Where all cells are words, only a known heading tells the header from the data.
        headings.update(LABEL_HEADINGS)

    def is_data(cells: list[str]) -> bool:
        """A row with a stray word among its values is data too, so that the word is reported."""
        if _is_comment(cells, value_columns) or _has_heading(cells, headings):
            return False
        own = [cells[column] for column in value_columns if column < len(cells)]
        words = [cell for cell in own if _is_word(cell) and not is_value(cell)]
        length = len(own) + (options.label_column is not None)  # The label may be missing from its end.
        mostly_values = sum(map(is_value, own)) > len(words) and 2 * length > len(value_columns)
        return mostly_values or not value_columns or any(map(kind_of, own))

    if (start := next((n for n, (_, cells) in enumerate(top) if is_data(cells)), None)) is None:
        raise no_rows(path)
    header = _header_among(top[:start], len(pattern), headings)
    first_line, first = top[start]
    if not header and (_is_pandas_header(first, top[start + 1 :]) if options.header is None else options.header):
        header = first
        first_line += 1
    # The header is wider than the usual row where the last columns are mostly empty.
    is_header_wide = _has_heading(header, headings) or any(len(cells) == len(header) for _, cells in top[start:])
    width = len(header) if is_header_wide else len(pattern)
    table = Table(path, delimiter, header[:width], width, first_line, value_columns)
    values = (cells[column] for _, cells in table.rows(value_columns) for column in value_columns)
    return replace(table, decimal=options.decimal or decimal_mark(values, delimiter))


def no_rows(path: Path) -> QuantkitError:
    """The error for a file that is empty, or holds only a header or words."""
    return QuantkitError(f"{path} has no rows of numbers. Give a CSV or TSV file with one sample on each row.")


def _usual_pattern(top: list[Row], is_value: Callable[[str], bool]) -> tuple[bool, ...]:
    """For each cell of the most common kind of row, whether it holds a value. Rows without values come last."""
    rows = [cells for _, cells in top if not _is_comment(cells, value_columns=())]
    counts = Counter(tuple(is_value(cell) or cell.lower() in _NOT_FINITE for cell in cells) for cells in rows)
    return max(counts, key=lambda pattern: (any(pattern), counts[pattern], sum(pattern), len(pattern)), default=())


def _is_word(cell: str) -> bool:
    """Whether it could be a heading. 400nm could, but (1.2) or 10% is a value that is written wrongly."""
    return any(map(str.isalpha, cell)) and cell.lower() not in _NOT_FINITE


def _has_heading(cells: list[str], headings: set[str]) -> bool:
    return not headings.isdisjoint(map(folded, cells))


def _header_among(above: list[Row], width: int, headings: set[str]) -> list[str]:
    """The row that has one of the headings. Else one that is wide enough: that which names labels, or the fullest."""

    def rank(cells: list[str]) -> tuple[bool, bool, bool, int]:
        names_labels = _has_heading(cells, set(LABEL_HEADINGS))
        return _has_heading(cells, headings), len(cells) == width, names_labels, sum(map(bool, cells))

    # numpy.savetxt writes its header as a comment.
    rows = [cells[1:] if cells[0] == "#" and len(cells) > width else cells for _, cells in above]
    return max(([cells[0].lstrip("# "), *cells[1:]] for cells in rows if len(cells) >= width), key=rank, default=[])


def _is_comment(cells: list[str], value_columns: Sequence[int]) -> bool:
    """Whether a row starts with a # that is not part of a spreadsheet's error, an id such as #17, or a file's name."""
    if not cells[0].startswith("#") or _SPREADSHEET_ERROR.fullmatch(cells[0]):
        return False
    is_id = 0 not in value_columns and cells[0][1:2].isalnum() and any(map(is_number, cells[1:]))
    return not is_id and not (kind_of(cells[0]) and " " not in cells[0])


def _is_pandas_header(first: list[str], below: list[Row]) -> bool:
    """Whether a row is 0, 1, 2 and so on, as pandas heads unnamed columns, above rows that cannot be like it."""
    counted = list(filter(is_number, first))
    # A row of data is often 0 or 0,1 by chance, but seldom starts with the empty cell of pandas' index.
    if len(counted) < (3 if first[0] else 1) or counted != [str(column) for column in range(len(counted))]:
        return False
    values = [cell.removeprefix("-") for _, cells in below for cell in cells if is_number(cell)]
    if counted != first or not all(map(str.isdecimal, values)):
        return True
    return max(map(float, values), default=len(first)) < len(first) - 1
