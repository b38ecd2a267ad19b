"""Numbers as spreadsheets write them, with a decimal point or comma and perhaps marks between thousands."""

import re
from collections.abc import Iterable

_THOUSANDS = {".": "[, \u00a0\u202f'\u2019]", ",": "[. \u00a0\u202f'\u2019]"}
_NUMBER = {
    mark: re.compile(rf"[-+\u2212]?(([1-9]\d?\d?({group}\d\d\d)+|\d+)(\{mark}\d*)?|\{mark}\d+)([eE][-+\u2212]?\d+)?")
    for mark, group in _THOUSANDS.items()
}
# Such as 10%, $5, 3 kg, 20 °C, or an accountant's (1.2) and 1.2- for a negative amount.
_DRESSED = re.compile(
    r"[-+\u2212(<>~]{0,2}([A-Z]{0,2}[^\w\s#.,+-]|[A-Z]{3} )?\s?"  # Signs, and a currency.
    r"(?P<digits>[-\u2212]?[\d.,][\d.,'\s]{0,30}(?<=\d))"
    r"(\D{0,6}|\s?[^\d\s]{1,5}[23])"  # A unit, perhaps squared.
)
_TRUTH = {"true": 1.0, "false": 0.0}


def number(cell: str, mark: str) -> float | None:
    """The cell's value with this decimal mark, or None if it is no number."""
    if not _NUMBER[mark].fullmatch(cell):
        return _TRUTH.get(cell.lower())
    return float(re.sub(_THOUSANDS[mark], "", cell).replace(mark, ".").replace("\u2212", "-"))


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell)) or cell.lower() in _TRUTH


def is_dressed_number(cell: str) -> bool:
    """Whether the cell would be a number but for a sign, a unit or brackets."""
    match = _DRESSED.fullmatch(cell)
    return bool(match and not is_number(cell) and is_number(match["digits"]))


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
