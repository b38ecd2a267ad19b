"""Lines and cells of text files, as editors and spreadsheets save them."""

import csv
import io
import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from quantkit.errors import QuantkitError

Row = tuple[int, list[str]]
"""A line number and its cells."""

_DELIMITERS = "\t|;,"  # A comma comes last, since it may also be a decimal mark.
_LINES_TO_JUDGE_BY = 1000  # Enough to get past a long block of comments.


def lines_of(source: Path | bytes) -> Iterator[str]:
    """The lines of a file in UTF-8, UTF-16 or UTF-32, or of such a file's content."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            # Numbers read the same in any 8-bit encoding, and a name that is garbled matches nothing and is reported.
            for line in io.TextIOWrapper(file, encoding, errors="replace"):
                yield line.lstrip("\ufeff")  # Files that were joined keep their byte-order marks.
    except OSError as error:
        raise QuantkitError(f"Cannot read {source!s}: {error.strerror or error}. Check the path.") from error


def plain(text: str) -> str:
    """A name as it is compared: macOS and Linux spell accents differently, and people vary the case."""
    text = text.encode(errors="surrogateescape").decode(errors="replace")  # A file name in an ASCII locale.
    return unicodedata.normalize("NFKC", text).casefold().strip()


def unquoted(line: str) -> str:
    """A line without the spaces and the pair of quotes around it."""
    line = line.strip()
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'" else line


def delimiter_of(path: Path, spaces: bool) -> str:
    """What separates a table's cells. With `spaces`, a file that has no other delimiter is split at spaces."""
    lines = list(itertools.islice(filter(str.strip, lines_of(path)), _LINES_TO_JUDGE_BY))
    lines = [line for line in lines if not line.startswith("#")] or lines or [""]
    # The sniffer gives up on rows of unequal length, so it is shown one typical line from below any titles.
    lower_half = sorted(lines[len(lines) // 2 :], key=lambda line: sum(mark in line for mark in _DELIMITERS))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff(lower_half[(len(lower_half) - 1) // 2][:4096], _DELIMITERS).delimiter
    except csv.Error:
        return " " if spaces else "\t"


def rows_of(path: Path, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without their empty last cells."""
    lines = map(str.strip, lines_of(path)) if delimiter == " " else lines_of(path)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise QuantkitError(f"Cannot read {path} as a table: {error}. Save it as CSV, and check its quotes.") from error
