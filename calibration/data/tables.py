"""The layout of a CSV or TSV file of numbers: where its rows start, and what its columns hold."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.calibration.data import text
from quantkit.calibration.data.numerals import decimal_mark, is_number, number
from quantkit.calibration.data.text import Row
from quantkit.errors import QuantkitError
from quantkit.kernels import Array

_MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "inf", "-inf", "?", "-"})
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?[AV]|#{3,}")


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header: list[str]
    """Empty if the file has none."""
    first_line: int
    width: int
    numeric: list[int]
    """The columns that hold numbers."""
    mark: str = "."

    def rows(self) -> Iterator[Row]:
        for line, cells in text.rows_of(self.path, self.delimiter):
            if line < self.first_line or cells == self.header or _is_comment(cells):
                continue
            if len(cells) > self.width:
                raise QuantkitError(
                    f"Line {line} of {self.path} has {len(cells)} cells, and the others have {self.width}. "
                    "Correct or remove that line."
                )
            yield line, cells + [""] * (self.width - len(cells))

    def name(self, column: int) -> str:
        return self.header[column] if column < len(self.header) and self.header[column] else str(column + 1)

    def numbers(self, row: Row, columns: Sequence[int]) -> Array:
        line, cells = row
        if self.mark == ".":
            try:  # Plain numbers are by far the most common, and ten times as quick.
                values = np.array([float(cells[column]) for column in columns])
                if np.isfinite(values).all():
                    return values
            except ValueError:
                pass
        found = [number(cells[column], self.mark) for column in columns]
        if None in found:
            column = columns[found.index(None)]
            raise QuantkitError(
                f"Line {line} of {self.path} has {repr(cells[column]) if cells[column] else 'nothing'} in the column "
                f"{self.name(column)}. Write a number there, like 1{self.mark}5, or remove the line."
            )
        return np.array(found)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not _SPREADSHEET_ERROR.fullmatch(cells[0])


def read_table(path: Path, known_name: str | int | None = None) -> Table:
    """`known_name` is a name that, where it appears, marks the header."""
    delimiter = text.delimiter_of(path)
    top = list(itertools.islice(text.rows_of(path, delimiter), text.LINES_TO_JUDGE_BY))
    body = [cells for _, cells in top if not _is_comment(cells) and any(map(is_number, cells))]
    if not body:
        raise QuantkitError(f"{path} has no rows of numbers. Give a CSV or TSV file with one sample on each row.")
    width = max(Counter(map(len, body)).items(), key=lambda item: item[::-1])[0]
    body = [cells for cells in body if len(cells) == width]
    numeric = [column for column in range(width) if 2 * sum(_could_be_number(row[column]) for row in body) >= len(body)]
    skipped = int(_is_numbered_header(top))
    start = next((n for n in range(skipped, len(top)) if _is_data(top[n][1], numeric, known_name)), None)
    if start is None:
        raise QuantkitError(f"{path} has a header but no rows of numbers. Put one sample on each row.")
    above = [[cells[0].lstrip("# "), *cells[1:]] for _, cells in top[:start] if len(cells) >= width]
    above = [cells[1:] if delimiter == " " and not cells[0] else cells for cells in above]
    header = next((cells for cells in above if _names(cells, known_name)), None)
    header = header or max(above, key=lambda cells: (len(cells) == width, sum(map(bool, cells))), default=[])
    if _names(header, known_name) or any(len(cells) == len(header) for _, cells in top[start:]):
        width = max(width, len(header))  # The last columns may be mostly empty.
    header = header[:width]
    table = Table(path, delimiter, header, top[start][0], width, numeric)
    mark = decimal_mark((cells[column] for _, cells in table.rows() for column in numeric), delimiter)
    if mark is None:
        line, cell = next((line, cell) for line, cells in table.rows() for cell in cells if "," in cell)
        raise QuantkitError(
            f"Line {line} of {path} has {cell}, where the comma may mark decimals or thousands. Save the file with "
            "decimal points and no thousands separators."
        )
    return Table(path, delimiter, header, table.first_line, width, numeric, mark)


def _could_be_number(cell: str) -> bool:
    return is_number(cell) or (bool(cell) and cell.lower() in _MISSING)


def _names(cells: list[str], name: str | int | None) -> bool:
    return isinstance(name, str) and not is_number(name) and text.plain(name) in map(text.plain, cells)


def _is_data(cells: list[str], numeric: list[int], known_name: str | int | None) -> bool:
    """A row with a stray word among its numbers is data, so that the word is reported."""
    if _is_comment(cells) or _names(cells, known_name):
        return False
    values = [cells[column] for column in numeric if column < len(cells)]
    words = sum(not is_number(cell) and cell.lower() not in _MISSING for cell in values)
    numbers = sum(map(is_number, values))
    return numbers > words and 2 * len(values) > len(numeric)


def _is_numbered_header(top: list[Row]) -> bool:
    """Whether a first row of 0, 1, 2 and so on is unlike the rows below it."""
    first, below = top[0][1], [cell for _, cells in top[1:] for cell in cells if is_number(cell)]
    if not counts_columns(first):
        return False
    whole = [float(cell) for cell in below if cell.removeprefix("-").isdecimal()]
    return not all(map(is_number, first)) or len(whole) < len(below) or max(whole, default=len(first)) < len(first) - 1


def counts_columns(cells: list[str]) -> bool:
    """pandas heads unnamed columns 0, 1, 2 and so on, and its index with nothing."""
    names = [cell for cell in cells if is_number(cell)]
    return len(names) > (2 if cells[0] else 0) and names == [str(column) for column in range(len(names))]
