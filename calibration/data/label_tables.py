"""Labels in a text file: beside file names, or one row for each sample."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from quantkit.calibration.data import text
from quantkit.calibration.data.classes import Classes
from quantkit.calibration.data.listing import File, kind_of
from quantkit.calibration.data.numerals import decimal_mark, is_number, number
from quantkit.calibration.data.tables import read_table
from quantkit.errors import QuantkitError, listed

_USUAL_HEADS = ("label", "labels", "class", "target", "category", "y")
_Key = tuple[str, ...]


def _key(name: str) -> _Key:
    return tuple(part for part in text.plain(name).replace("\\", "/").split("/") if part not in ("", ".", "..")) or (
        "",
    )


def _without_suffix(key: _Key) -> _Key:
    return (*key[:-1], os.path.splitext(key[-1])[0]) if kind_of(key[-1]) else key


class FileLabels:
    """Finds a file's label by as much of its path as was written, with or without the suffix."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]], source: str) -> None:
        self.source = source
        self._whole: dict[_Key, list[Any]] = defaultdict(list)
        self._endings: dict[_Key, list[Any]] = defaultdict(list)
        for name, label in pairs:
            key = _key(str(name))
            self._whole[key].append(label)
            for start in range(1, len(key)):
                self._endings[key[start:]].append(label)

    def find(self, file: File) -> Any:
        full = _key(os.path.abspath(file.path))
        endings = (key[start:] for key in (full, _without_suffix(full)) for start in range(len(key)))
        found = next(filter(None, map(self._whole.get, endings)), None)
        found = found or self._endings.get(_key(file.name)) or self._endings.get(_without_suffix(_key(file.name)))
        if found and len(different := set(map(str, found))) > 1:
            raise QuantkitError(
                f"{file.name} has the labels {listed(sorted(different))} in {self.source}. Keep one row for it, and "
                "write the folder too where file names repeat."
            )
        return found[0] if found else None


def read_file_labels(
    path: Path, files: Sequence[File], wanted: str | int | None, classes: Classes
) -> FileLabels | None:
    """None if the file has a single column, which can only go by position."""
    delimiter = text.delimiter_of(path)
    rows = list(text.rows_of(path, delimiter))
    stems = {_without_suffix(_key(file.name))[-1] for file in files}
    column = _file_column(rows, stems)
    if column is None:
        if delimiter in ("\t", " ") and not any(len(cells) > 1 and kind_of(cells[0]) for _, cells in rows):
            return None
        raise QuantkitError(f"{path} names none of the sample files, such as {files[0].name}. Give its own labels.")

    def names_a_file(cells: list[str]) -> bool:
        return column < len(cells) and (bool(kind_of(cells[column])) or _key(cells[column])[-1] in stems)

    start = next(n for n, (_, cells) in enumerate(rows) if names_a_file(cells))
    body = [cells for _, cells in rows[start:] if names_a_file(cells) and not cells[0].startswith("# ")]
    width = max(Counter(map(len, body)).items(), key=lambda item: item[::-1])[0]
    header = next((cells for _, cells in rows[:start][::-1] if len(cells) >= width), [])
    for line, cells in rows[start:]:
        if names_a_file(cells) and len(cells) > max(width, len(header)):
            raise QuantkitError(
                f"Line {line} of {path} has more cells than the others. Quote a label that has a comma."
            )
    chosen = _label_column(path, header, width, column, wanted)
    body = [cells for cells in body if chosen < len(cells) and cells[chosen]]
    labels = _typed([cells[chosen] for cells in body], delimiter, path, classes)
    return FileLabels(zip((cells[column] for cells in body), labels, strict=True), str(path))


def _file_column(rows: list[text.Row], stems: set[str]) -> int | None:
    """The column that names the most files. One with suffixes wins, since a label such as 7 may match 7.jpg."""
    named: dict[int, set[str]] = defaultdict(set)
    with_suffixes = {
        column for _, cells in rows[len(rows) // 2 :] for column, cell in enumerate(cells) if kind_of(cell)
    }
    for _, cells in rows:
        for column in with_suffixes or range(len(cells)):
            if len(cells) > max(1, column) and (stem := _without_suffix(_key(cells[column]))[-1]) in stems:
                named[column].add(stem)
    return max(sorted(named), key=lambda column: len(named[column]), default=None)


def _label_column(path: Path, header: list[str], width: int, file_column: int, wanted: str | int | None) -> int:
    if wanted is not None:
        return text.column_number(wanted, header, width, path)
    others = [column for column in range(width) if column != file_column and (not header or header[column])]
    usual = [column for column in others if header and text.plain(header[column]) in _USUAL_HEADS]
    if len(usual or others) != 1:
        names = listed(header[column] if header else column + 1 for column in others)
        raise QuantkitError(f"Which column of {path} holds the labels ({names or 'none'})? Give --label-column.")
    return (usual or others)[0]


def _typed(cells: list[str], delimiter: str, path: Path, classes: Classes) -> list[Any]:
    """Whole numbers, real numbers or names: all of one type."""
    if 2 * sum(map(is_number, cells)) <= len(cells) or any(
        classes.find(cell) is not None for cell in set(cells) if not is_number(cell)
    ):
        return list(cells)
    mark = decimal_mark(cells, delimiter)
    numbers = [value for cell in cells if mark and (value := number(cell, mark)) is not None]
    if len(numbers) < len(cells):
        odd = next(cell for cell in cells if (number(cell, mark) is None if mark else "," in cell))
        raise QuantkitError(f"The label {odd} in {path} is not a plain number like the others. Write it like 2 or 1.5.")
    return list(map(int, numbers)) if all(value.is_integer() for value in numbers) else numbers


def labels_in_order(path: Path, wanted: str | int | None, classes: Classes) -> list[Any]:
    """One label on each row: a number, a name, or several numbers."""
    delimiter = text.delimiter_of(path, spaces=False)
    rows = [cells for _, cells in text.rows_of(path, delimiter)]
    if all(len(cells) == 1 for cells in rows):
        names = [cells[0] for cells in rows if not cells[0].startswith("#")]
        is_header = names[1:] and not is_number(names[0]) and all(map(is_number, names[1:]))
        if is_header or (names and text.plain(names[0]) in (*_USUAL_HEADS, text.plain(str(wanted)))):
            names = names[1:]
        return _typed(names, delimiter, path, classes)
    table = read_table(path, wanted)
    if wanted is None and table.header and not table.header[0] and table.width == 2:
        wanted = 2  # Beside the row numbers that pandas writes.
    wanted = wanted or next((name for name in table.header if text.plain(name) in _USUAL_HEADS[:-1]), None)
    if wanted is not None:
        column = text.column_number(wanted, table.header, table.width, path)
        return _typed([cells[column] for _, cells in table.rows()], table.delimiter, path, classes)
    if len(table.numeric) < table.width:
        raise QuantkitError(f"Which column of {path} holds the labels? Give --label-column.")
    return [table.numbers(row, table.numeric) for row in table.rows()]
