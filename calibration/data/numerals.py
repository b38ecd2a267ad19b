"""Numbers as spreadsheets write them."""

import re
from collections.abc import Iterable

_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:\{group}\d{{3}})+(?:\{mark}\d*)?") for mark, group in (".,", ",.")
}
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(?!\d))")
_TRUTH = {"true": "1", "false": "0"}


def _tidied(cell: str) -> str:
    return _TRUTH.get(cell.lower()) or _SPACED_THOUSANDS.sub("", cell).replace("\u2212", "-")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_tidied(cell)))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """What the first number that can be read in only one way uses. None if there are only ones like 1,234."""
    unsure = False
    for cell in cells:
        if ("," in cell or "." in cell) and is_number(cell):
            marks = [mark for mark in ".," if number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
            unsure |= bool(marks) and "," in cell
    return "." if not unsure else "," if delimiter == ";" else None


def number(cell: str, mark: str) -> float | None:
    cell = _tidied(cell)
    group = "," if mark == "." else "."
    if not _NUMBER.fullmatch(cell) or (group in cell and not _GROUPED[mark].fullmatch(cell)):
        return None
    try:
        return float(cell.replace(group, "").replace(mark, "."))
    except ValueError:
        return None
