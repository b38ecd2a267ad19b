"""Lays a table out in the width that there is. rich's tables would cut a name where its layer's number is."""

import itertools
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells

from quantkit.graph.names import short_name

_GAP = "  "
_INDENT = "    "
# A name needs this many letters for its layer's kind and number.
_LEAST_NAME = 22
# Sentences in a narrower column are hard to read.
_LEAST_PROSE = 24


@dataclass
class _Column:
    header: str
    cells: list[str]
    is_numeric: bool
    is_name: bool
    width: int = 0

    def __post_init__(self) -> None:
        self.width = max(map(cell_len, [self.header, *self.cells]))

    def comfortable_width(self) -> int:
        """The header may wrap, and so may sentences."""
        widest = max(map(cell_len, self.cells), default=0)
        if self.is_name:
            widest = min(widest, _LEAST_NAME)
        elif not self.is_numeric:
            widest = min(widest, max(_LEAST_PROSE, _longest_word(self.cells)))
        return max(widest, _longest_word([self.header]))

    def least_width(self) -> int:
        """Anything narrower splits a word, or parts a figure from its unit."""
        return self.width if self.is_name or self.is_numeric else _longest_word([self.header, *self.cells])

    def lines(self, text: str) -> list[str]:
        """The text, wrapped and padded."""
        lines = [text]
        if cell_len(text) > self.width:
            wrapped = textwrap.wrap(text, self.width, break_long_words=False, break_on_hyphens=False)
            lines = [piece for line in wrapped for piece in chop_cells(line, self.width)]
        pads = [" " * (self.width - cell_len(line)) for line in lines]
        return [pad + line if self.is_numeric else line + pad for line, pad in zip(lines, pads, strict=True)]


def _longest_word(texts: Sequence[str]) -> int:
    return max((cell_len(word) for text in set(texts) for word in text.split()), default=0)


def table_lines(
    headers: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int], name: int | None, room: int | None
) -> tuple[list[str], list[str]]:
    """The lines of the headers, and those of the rows. With no limit of `room`, every cell stays whole.

    In too little room, empty columns go, text wraps, and the names in the column `name` are shortened. If that would
    leave too little of them, each goes on a line of its own under its row.
    """
    columns = [
        _Column(header, [row[place] for row in rows], place in numeric, place == name)
        for place, header in enumerate(headers)
    ]
    below = [""] * len(rows)
    if room is not None and _total([column.width for column in columns]) > room:
        columns = [column for column in columns if any(column.cells)] or columns
        is_crowded = _total([column.comfortable_width() for column in columns]) > room
        if is_crowded and (names := next((column for column in columns[1:] if column.is_name), None)):
            columns.remove(names)
            below = names.cells
        _narrow(columns, [column.comfortable_width() for column in columns], room)
        _narrow(columns, [column.least_width() for column in columns], room)
        _narrow(columns, [1] * len(columns), room)
    body: list[str] = []
    for place, under in enumerate(below):
        cells = [short_name(c.cells[place], c.width) if c.is_name else c.cells[place] for c in columns]
        body += _row_lines(columns, cells)
        if under and room:
            width = max(room - len(_INDENT), 1)
            body += [_INDENT + piece for piece in chop_cells(short_name(under, width), width)]
    return list(_row_lines(columns, [column.header for column in columns])), body


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _narrow(columns: Sequence[_Column], floors: Sequence[int], room: int) -> None:
    """Take from the widest columns until the table fits, or each is at its floor."""
    for column in columns:
        column.width = min(column.width, room)
    for _ in range(_total([column.width for column in columns]) - room):
        if yielding := [column for column, floor in zip(columns, floors, strict=True) if column.width > floor]:
            max(yielding, key=lambda column: column.width).width -= 1


def _row_lines(columns: Sequence[_Column], cells: Sequence[str]) -> Iterator[str]:
    for pieces in itertools.zip_longest(*(column.lines(cell) for column, cell in zip(columns, cells, strict=True))):
        yield _GAP.join(piece or " " * column.width for column, piece in zip(columns, pieces, strict=True)).rstrip()
