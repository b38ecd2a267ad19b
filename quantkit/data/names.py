"""Names of files, classes and columns, as people type them."""

import unicodedata


def folded(name: str) -> str:
    """A name as it is compared: macOS and Linux spell accents differently, and people vary the case."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")  # A file name in an ASCII locale.
    return unicodedata.normalize("NFKC", name).casefold().strip()


def unquoted(line: str) -> str:
    """A line without the spaces and the pair of quotes around it."""
    line = line.strip()
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'" else line
