"""Numbers as spreadsheets write them, with a decimal point or comma and perhaps marks between thousands."""

import re
from collections.abc import Iterable

_THOUSANDS = {".": "[, \u00a0\u202f'\u2019]", ",": "[. \u00a0\u202f'\u2019]"}
_NUMBER = {
    mark: re.compile(rf"[-+\u2212]?(([1-9]\d?\d?({group}\d\d\d)+|\d+)(\{mark}\d*)?|\{mark}\d+)([eE][-+\u2212]?\d+)?")
    for mark, group in _THOUSANDS.items()
}
NO_VALUE = frozenset({"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-"})
"""What spreadsheets, databases, R and pandas write for a value that is missing."""
_TRUTH = {"true": 1.0, "false": 0.0}


def number(cell: str, mark: str) -> float | None:
    """The cell's value with this decimal mark, or None if it is no number."""
    if not _NUMBER[mark].fullmatch(cell):
        return _TRUTH.get(cell.lower())
    return float(re.sub(_THOUSANDS[mark], "", cell).replace(mark, ".").replace("\u2212", "-"))


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell)) or cell.lower() in _TRUTH


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark of the first number that can be read in only one way. None if there are only ones like 1,234."""
    unsure = False
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark in ".," if number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
            unsure |= bool(marks) and "," in cell
    if unsure:  # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
        return "," if delimiter == ";" else None
    return "."
