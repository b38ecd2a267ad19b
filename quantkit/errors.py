"""The errors that users read."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from quantkit.spelling import spelled


class QuantkitError(Exception):
    """Bad input. The message names the cause and the remedy."""

    def __str__(self) -> str:
        # Each argument is one line. A line break inside one came with a name from a user's file, so it stays text.
        return spelled("\n".join(map(printable, self.args)))


class RuntimeFailure(QuantkitError):
    """A runtime refused a model, crashed on it or hung."""


class InternalError(QuantkitError):
    """quantkit tripped over a model that the runtime accepts."""


class QuantkitWarning(UserWarning):
    """A result exists, but something about it needs attention."""

    kind: str = ""
    """As in the result's `warning_kinds`."""


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Explains a failure to write a temporary file."""
    try:
        yield
    except OSError as error:
        advice = "Free some space, or set TMPDIR elsewhere."
        raise QuantkitError(f"Cannot write scratch files: {error.strerror}. {advice}") from error


def printable(text: object) -> str:
    """The text with control codes, and marks that turn the direction of writing, spelled as Python escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def indented(items: Sequence[str], most: int = 8) -> list[str]:
    """The first few items as lines of an error, and a line that counts the rest."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return [f"  {item}" for item in (*items[:most], *rest)]


def listed(names: Iterable[object], most: int = 8, count: int | None = None) -> str:
    """The first few names with commas between them, and how many more there are. `count` includes any not given."""
    items = [str(name) for name in names]
    shown = items[:most]
    rest = (count or len(items)) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def shortened(name: str, most: int = 90) -> str:
    """Converters join the names of fused ops into hundreds of letters, of which both ends tell the most."""
    return name if len(name) <= most else f"{name[: most // 2]}\N{HORIZONTAL ELLIPSIS}{name[-(most // 2) :]}"


def near_names(wanted: str, known: Iterable[str]) -> str:
    """The three known names that are most like a misspelled one."""
    return listed(difflib.get_close_matches(wanted, sorted(set(known)), n=3, cutoff=0.0))
