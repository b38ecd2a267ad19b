"""Lines and cells of text files, as editors and spreadsheets save them."""

import codecs
import csv
import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from quantkit.errors import QuantkitError, listed

Row = tuple[int, list[str]]
"""A line number and its cells."""

LINES_TO_JUDGE_BY = 100
_DELIMITERS = ("\t", ";", "|", ",")


def _decoded(file: BinaryIO) -> io.TextIOWrapper:
    wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    # Numbers read the same in any 8-bit encoding, and a name that is garbled matches nothing and is reported.
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="replace")


def lines_of(source: Path | bytes) -> Iterator[str]:
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file, _decoded(file) as text:
            for line in text:
                yield line.lstrip("\ufeff")
    except OSError as error:
        raise QuantkitError(f"Cannot read {source!s}: {error.strerror or error}. Check the path.") from error


def plain(text: str) -> str:
    """A name as it is compared: macOS and Linux spell accents differently, and people vary the case."""
    text = text.encode(errors="surrogateescape").decode(errors="replace")  # A file name in an ASCII locale.
    return unicodedata.normalize("NFKC", text).casefold().strip()


def unquoted(line: str) -> str:
    line = line.strip()
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'" else line


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def delimiter_of(path: Path, spaces: bool = True) -> str:
    """The first that splits most lines. A comma comes late, since it may also be a decimal mark."""
    filled = (line for line in lines_of(path) if line.strip() and not line.startswith("#"))
    lines = list(itertools.islice(filled, LINES_TO_JUDGE_BY))
    lines = lines[len(lines) // 2 :]  # The top may be a title.
    for delimiter in (*_DELIMITERS, " ") if spaces else _DELIMITERS:
        if 2 * sum(delimiter in line.strip(" \n") for line in lines) > len(lines):
            return delimiter
    return "\t"


def rows_of(path: Path, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without their empty last cells."""
    try:
        yield from _split(lines_of(path), delimiter)
    except csv.Error as error:
        raise QuantkitError(f"Cannot read {path} as a table: {error}. Save it as CSV, and check its quotes.") from error


def column_number(wanted: str | int, header: list[str], width: int, path: Path) -> int:
    """A column, from 0, given by its name or by its number from 1 (or from the end)."""
    names = [plain(name) for name in header]
    if isinstance(wanted, str) and names.count(plain(wanted)) == 1:
        return names.index(plain(wanted))
    if str(wanted).removeprefix("-").isdecimal() and 1 <= abs(number := int(wanted)) <= width:
        return number - 1 if number > 0 else width + number
    raise QuantkitError(
        f"{path} has {'more than one' if plain(str(wanted)) in names else 'no'} column {wanted}. Give "
        + (f"one of the names {listed(header)}, or " if header else "")
        + f"a number from 1 to {width}, or -1 for the last."
    )
