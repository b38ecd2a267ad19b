"""Labels that are the text which a model should write: in a table beside file names, or one on each line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.file_labels import FileLabels, stem_of
from quantkit.data.listing import File, kind_of
from quantkit.data.names import folded, unquoted
from quantkit.data.tables import LABEL_HEADINGS, TOP_ROWS, Row, rows_of
from quantkit.errors import QuantkitError, listed
from quantkit.files import check_decoded, lines_of

_HEADINGS = ("text", "transcript", "transcription", "sentence", *LABEL_HEADINGS)
# A sentence may hold any of these, so the one that counts is that which sets the files' names apart.
_DELIMITERS = "\t|;,"


def transcript_of(label: Any, where: str) -> str | None:
    """An empty one, like NaN, is no label."""
    value = np.asarray(label).reshape(-1)[0] if np.size(label) == 1 else label
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return str(value).strip() or None
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
        return None
    raise QuantkitError(f"The label of {where} is not text. Give what the model should write.")


def transcripts_in_order(path: Path, column: str | int | None) -> list[str]:
    """A text file has one on each line. A table has a heading over them."""
    delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
    if delimiter is None:
        return [line.strip() for line in "".join(lines_of(path)).rstrip().split("\n")]
    rows = list(_rows(path, delimiter))
    header = rows[0][1] if rows else []
    place = _text_column(path, header, column, range(len(header)))
    return [_cell(path, row, place, len(header)) for row in rows[_is_header(header, column) :]]


def transcripts_by_file(path: Path, files: Sequence[File], column: str | int | None) -> FileLabels:
    stems = {stem_of(file.name) for file in files}

    def count(rows: list[Row], place: int) -> int:
        return len(stems.intersection(stem_of(cells[place]) for _, cells in rows if place < len(cells) > 1))

    # Kaldi's and LibriSpeech's lists have a name, a space, and then the words.
    spaced = [(line, text.split(maxsplit=1)) for line, text in enumerate(lines_of(path, errors="replace"), 1)]
    tables = [_rows(path, delimiter) for delimiter in _DELIMITERS] + [[row for row in spaced if row[1]]]
    layouts = [(rows, place) for rows in tables for place in range(_width(rows))]
    rows, names = max(layouts, key=lambda layout: count(*layout), default=([], 0))
    if not count(rows, names):
        raise QuantkitError(f"{path} names none of the sample files, such as {files[0].name}. Give its own labels.")
    named = [row for row in rows if names < len(row[1]) and not row[1][0].startswith("# ")]
    first = next(n for n, (_, cells) in enumerate(named) if kind_of(cells[names]) or stem_of(cells[names]) in stems)
    header = next((cells for _, cells in named[:first] if _is_header(cells, column)), named[0][1] if first else [])
    width = len(header) or min(len(cells) for _, cells in named if len(cells) > 1)
    others = [place for place in range(width) if place != names and (not header or header[place])]
    place = _text_column(path, header or [""] * width, column, others)
    pairs = [(row[1][names], _cell(path, row, place, width)) for row in named[first:]]
    for name, _ in pairs:
        check_decoded(name, path)
    return FileLabels(pairs, str(path))


def _rows(path: Path, delimiter: str) -> list[Row]:
    """Only commas and semicolons come with quoting. Elsewhere a quote at a sentence's start is part of it."""
    if delimiter in ",;":
        return list(rows_of(path, delimiter))
    lines = enumerate(lines_of(path, errors="replace"), 1)
    return [(line, [unquoted(cell) for cell in text.rstrip().split(delimiter)]) for line, text in lines if text.strip()]


def _width(rows: list[Row]) -> int:
    return max((len(cells) for _, cells in rows[:TOP_ROWS]), default=0)


def _is_header(cells: list[str], column: str | int | None) -> bool:
    return not {*_HEADINGS, folded(str(column))}.isdisjoint(map(folded, cells))


def _text_column(path: Path, header: list[str], column: str | int | None, others: Sequence[int]) -> int:
    names = list(map(folded, header))
    if column is None:
        found = [names.index(heading) for heading in _HEADINGS if heading in names][:1] or others
    elif str(column).removeprefix("-").isdecimal():
        found = [place for place in range(len(names)) if int(column) in (place + 1, place - len(names))]
    else:
        found = [place for place, name in enumerate(names) if name == folded(str(column))]
    if len(found) != 1:
        choices = listed(header[place] or place + 1 for place in others) or "none"
        raise QuantkitError(f"Which column of {path} holds the text ({choices})? Give that as --label-column.")
    return found[0]


def _cell(path: Path, row: Row, place: int, width: int) -> str:
    line, cells = row
    if len(cells) > width:
        raise QuantkitError(
            f"Line {line} of {path} has {len(cells)} cells, and the others have {width}. Put quotes around a text "
            "that has a comma."
        )
    text = cells[place] if place < len(cells) else ""
    check_decoded(text, path)
    return text
