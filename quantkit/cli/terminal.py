"""Writing to the terminal. Names come from users' files, so they are never markup or control codes."""

import json
import logging
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from quantkit.errors import printable
from quantkit.graph.names import ELLIPSIS
from quantkit.progress import bars_cleared
from quantkit.results.comparison import Comparison
from quantkit.results.model import Inspection, QuantizedModel

_Result = TypeVar("_Result", Comparison, Inspection, QuantizedModel)


def _encodable(text: str) -> str:
    """The text with an escape for each character that stdout's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    if not ELLIPSIS.encode(encoding, "ignore"):
        text = text.replace(ELLIPSIS, "~")  # Its escape would push a table out of line.
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str = "") -> None:
    """Print one line of a result on stdout."""
    click.echo(_encodable(printable(text)))


def say(*lines: str) -> None:
    """Print the lines of a message on stderr."""
    click.echo("\n".join(map(printable, lines)), err=True)


def show_warning(text: str) -> None:
    click.secho(f"Warning: {printable(text)}", err=True, fg="yellow", bold=True)


def show_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2))


def show_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = (), name: int | None = None
) -> None:
    """Print a table and an empty line, within the terminal's width.

    The columns whose positions are in `numeric` are aligned to the right. That at `name` has the names of ops or
    tensors, which may be shortened.
    """
    from quantkit.cli.columns import table_lines

    cells = [["" if cell is None else _encodable(printable(cell)) for cell in row] for row in rows]
    # A pipe has no width to fit, and wrapped or shortened cells would defeat grep.
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    head, body = table_lines(headers, cells, numeric, name, room)
    click.secho("\n".join(head), bold=True)
    click.echo(_encodable("".join(f"{line}\n" for line in body)))


class _LogPrinter(logging.Handler):
    """Prints each record as one line: the seconds since the start, the module and the message."""

    def emit(self, record: logging.LogRecord) -> None:
        seconds = record.relativeCreated / 1000
        module = record.name.removeprefix("quantkit.")
        with bars_cleared():
            say(f"[{seconds:6.1f} s] {module}: {record.getMessage()}")


@contextmanager
def showing_log() -> Iterator[None]:
    """Print on stderr what quantkit's own loggers say at the level INFO and above."""
    logger = logging.getLogger("quantkit")
    usual_level = logger.level
    printer = _LogPrinter()
    logger.addHandler(printer)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(usual_level)


def each_member(result: _Result) -> Iterator[_Result]:
    """The result for each model of a bundle, after a line with its name. Any other result comes alone."""
    if not result.members:
        yield result
    for name, member in result.members.items():
        show(f"== {name} ==")
        yield member
        show()
