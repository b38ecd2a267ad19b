"""Writing to the terminal. Names come from users' files, so they are never markup or control codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click


def printable(text: object, keep: str = "") -> str:
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in str(text))


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str = "") -> None:
    click.echo(_encodable(printable(text)))


def say(text: str) -> None:
    click.echo(printable(text, keep="\n"), err=True)


def show_warning(text: str) -> None:
    click.secho(f"Warning: {printable(text)}", err=True, fg="yellow", bold=True)


def show_json(content: Any) -> None:
    click.echo(json.dumps(content, indent=2))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for position, header in enumerate(headers):
        table.add_column(header, justify="right" if position in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_encodable(printable("" if cell is None else cell))) for cell in row))
    # A pipe has no width to fit, and wrapped cells would defeat grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()) + "\n")
